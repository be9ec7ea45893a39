//! Carrying out a shuffle, one part of the image at a time.

use super::{Order, Part, Plan, Sorted, rows, symbols, text};
use crate::error::{ErrorKind, Result};

/// A part of the image that is not copied in place.
#[derive(Clone, Copy)]
pub(crate) enum Rebuilt {
    Text,
    Table(Sorted),
    /// `kallsyms_seqs_of_names`: symbol indices in name order.
    SymbolOrder,
}

pub(crate) struct Shuffle<'a> {
    plan: &'a Plan,
    order: &'a Order,
}

impl<'a> Shuffle<'a> {
    pub fn new(plan: &'a Plan, order: &'a Order) -> Result<Self> {
        if (order.checksum, order.sequence.len()) != (plan.checksum, plan.units().len()) {
            return Err(ErrorKind::ForeignLayout.into());
        }
        Ok(Self { plan, order })
    }

    pub fn rebuild(&self, what: Rebuilt, part: Part) -> Result<()> {
        match what {
            Rebuilt::Text => text::scatter(self.plan, self.order, part),
            Rebuilt::Table(table) => rows::gather(self.plan, self.order, table, part),
            Rebuilt::SymbolOrder => symbols::renumber(self.plan, self.order, part),
        }
    }

    /// What can be done only once every part is in place.
    pub fn finish(&self, image: &mut [u8]) -> Result<()> {
        symbols::mark_names(&self.plan.places, image)
    }
}
