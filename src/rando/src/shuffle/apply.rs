//! Carrying out a shuffle, one part of the image at a time.

use std::ops::Range;

use super::{Order, Part, Plan, Site, Sorted, rows, symbols, text};
use crate::bytes::{add_u32, word};
use crate::error::{ErrorKind, Result};
use crate::table::within;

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
        if order.sequence.len() != plan.units().len() {
            return Err(ErrorKind::ForeignLayout.into());
        }
        Ok(Self { plan, order })
    }

    /// Patches the sites at `offsets` in `window`, whose first byte is offset `start`.
    pub fn patch(&self, window: &mut [u8], start: usize, offsets: Range<usize>) {
        let moves = self.order.moves.as_slice();
        for site in within(self.plan.sites(), Site::offset, offsets) {
            let [gains, loses] = site.units().map(|unit| unit as usize);
            let change = moves[gains].wrapping_sub(moves[loses]);
            add_u32(
                window,
                site.offset().wrapping_sub(word(start)) as usize,
                change,
            );
        }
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
