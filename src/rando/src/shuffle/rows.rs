//! Putting the rows of each table that is kept in address order into the new order.
//!
//! A unit has a few rows, and no branch predicts how many. So a block of one size is gathered for
//! each, and the next unit's rows overwrite what was too much.

use super::{Order, Part, Places, Plan, Rows, SymbolEncoding};
use crate::bytes::word;
use crate::error::Result;
use crate::watch::{Step, timed};

/// A table that the kernel searches by address.
#[derive(Clone, Copy)]
pub(crate) enum Sorted {
    Exceptions,
    OrcAddresses,
    OrcRules,
    Mcount,
    SymbolAddresses,
    SymbolNames,
}

impl Sorted {
    pub const ALL: [Self; 6] = [
        Self::Exceptions,
        Self::OrcAddresses,
        Self::OrcRules,
        Self::Mcount,
        Self::SymbolAddresses,
        Self::SymbolNames,
    ];

    pub fn start(self, places: &Places) -> u32 {
        match self {
            Self::Exceptions => places.exceptions,
            Self::OrcAddresses => places.orc_addresses,
            Self::OrcRules => places.orc_rules,
            Self::Mcount => places.mcount,
            Self::SymbolAddresses => places.symbol_addresses,
            Self::SymbolNames => places.symbol_names,
        }
    }

    pub fn rows(self) -> Rows {
        match self {
            Self::Exceptions => Rows::Exceptions,
            Self::OrcAddresses | Self::OrcRules => Rows::Orc,
            Self::Mcount => Rows::Mcount,
            Self::SymbolAddresses => Rows::Symbols,
            Self::SymbolNames => Rows::NameBytes,
        }
    }

    pub const fn row_size(self) -> usize {
        match self {
            Self::Exceptions => 12,
            Self::OrcAddresses | Self::SymbolAddresses => 4,
            Self::OrcRules => 6,
            Self::Mcount => 8,
            Self::SymbolNames => 1,
        }
    }
}

pub(super) fn gather(plan: &Plan, order: &Order, table: Sorted, part: Part) -> Result<()> {
    let (length, new) = (part.window.len(), part.window);
    let old = &mut part.scratch.of_at_least(length)?[..length];
    (part.read_patched)(old, part.start)?;
    let runs = Runs {
        order,
        bounds: plan.bounds(table.rows()),
        row_size: word(table.row_size()),
    };
    // A self-relative field also loses the distance that its own row moves.
    timed(part.watcher, Step::Tables, || match table {
        // The fix-up code may be in any unit, so its move came in as a site.
        Sorted::Exceptions => runs.write::<0, _>(old, new, |code, row| {
            [code.wrapping_sub(row), row.wrapping_neg(), 0]
        }),
        Sorted::OrcAddresses => runs.write::<64, _>(old, new, |code, row| [code.wrapping_sub(row)]),
        Sorted::OrcRules => runs.write::<96, _>(old, new, |_, _| []),
        // Every text address has the same upper half.
        Sorted::Mcount => runs.write::<16, _>(old, new, |code, _| [code, 0]),
        Sorted::SymbolAddresses => {
            let [by_code, by_row] = match plan.symbol_encoding {
                SymbolEncoding::UpFromBase => [1, 0],
                SymbolEncoding::DownFromBase => [u32::MAX, 0],
                SymbolEncoding::FromRow => [1, 1],
            };
            runs.write::<16, _>(old, new, |code, row| {
                [code.wrapping_mul(by_code).wrapping_sub(row * by_row)]
            })
        }
        Sorted::SymbolNames => runs.write::<48, _>(old, new, |_, _| []),
    });
    Ok(())
}

/// Where each unit's run of rows is in a table, and where it is to go.
#[derive(Clone, Copy)]
struct Runs<'a> {
    order: &'a Order,
    bounds: &'a [u32],
    row_size: u32,
}

impl Runs<'_> {
    /// Lays the runs end to end in the new order. Most units' rows fit in `BLOCK` bytes. `change` is
    /// told how far a run's code and its rows move, and gives what to add to each word of a row.
    #[inline(never)]
    fn write<const BLOCK: usize, const WORDS: usize>(
        self,
        old: &[u8],
        new: &mut [u8],
        change: impl Fn(u32, u32) -> [u32; WORDS],
    ) {
        // Slices of one known length spare the loop its checks.
        let count = self.order.sequence.len();
        let (starts, ends) = (&self.bounds[..count], &self.bounds[1..][..count]);
        let (moves, mut at) = (&self.order.moves[1..][..count], 0_u32);
        for unit in self.order.sequence.iter().map(|&unit| unit as usize) {
            let from = starts[unit] * self.row_size;
            let length = ends[unit] * self.row_size - from;
            let (change, to) = (change(moves[unit], at.wrapping_sub(from)), at as usize);
            at += length;
            let (from, length) = (from as usize, length as usize);
            if length <= BLOCK
                && let Some(old) = old.get(from..from + BLOCK)
                && let Some(new) = new.get_mut(to..to + BLOCK)
            {
                copy_adding(old, new, change);
            } else if length > 0 {
                copy_exactly(&old[from..from + length], &mut new[to..to + length], change);
            }
        }
    }
}

/// Inlined, it would be merged with the copy of a block, whose fixed size is the whole gain.
#[inline(never)]
fn copy_exactly<const WORDS: usize>(old: &[u8], new: &mut [u8], change: [u32; WORDS]) {
    copy_adding(old, new, change);
}

#[inline(always)]
fn copy_adding<const WORDS: usize>(old: &[u8], new: &mut [u8], change: [u32; WORDS]) {
    if WORDS == 0 {
        return new.copy_from_slice(old);
    }
    let words = new.as_chunks_mut().0.iter_mut().zip(old.as_chunks().0);
    for (index, (new, &old)) in words.enumerate() {
        *new = u32::from_le_bytes(old)
            .wrapping_add(change[index % WORDS])
            .to_le_bytes();
    }
}
