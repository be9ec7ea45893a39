//! Putting the rows of each table that is kept in address order into the new order.
//!
//! A unit has a few rows, and no branch predicts how many. So a block of one size is gathered for
//! each, and the next unit's rows overwrite what was too much.

use safe_arch::{add_i32_m128i, load_unaligned_m128i, m128i, store_unaligned_m128i};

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
    part.old.read(old)?;
    let bounds = plan.bounds(table.rows());
    let owners = matches!(table, Sorted::Exceptions).then(|| owners(plan, order, bounds));
    let runs = Runs {
        sequence: owners.as_ref().unwrap_or(&order.sequence),
        moves: &order.moves,
        bounds,
    };
    // A self-relative field also loses the distance that its own row moves.
    timed(part.watcher, Step::Tables, || match table {
        // The fix-up code may be in any unit, so its move came in as a site.
        Sorted::Exceptions => {
            runs.write::<{ Sorted::Exceptions.row_size() }, 0, _>(old, new, |code, row| {
                [code.wrapping_sub(row), row.wrapping_neg(), 0]
            })
        }
        Sorted::OrcAddresses => {
            runs.write::<{ Sorted::OrcAddresses.row_size() }, 64, _>(old, new, |code, row| {
                [code.wrapping_sub(row)]
            })
        }
        Sorted::OrcRules => {
            runs.write::<{ Sorted::OrcRules.row_size() }, 96, _>(old, new, |_, _| [])
        }
        // Every text address has the same upper half.
        Sorted::Mcount => {
            runs.write::<{ Sorted::Mcount.row_size() }, 16, _>(old, new, |code, _| [code, 0])
        }
        Sorted::SymbolAddresses => {
            let [by_code, by_row] = match plan.symbol_encoding {
                SymbolEncoding::UpFromBase => [1, 0],
                SymbolEncoding::DownFromBase => [u32::MAX, 0],
                SymbolEncoding::FromRow => [1, 1],
            };
            runs.write::<{ Sorted::SymbolAddresses.row_size() }, 16, _>(old, new, |code, row| {
                [code.wrapping_mul(by_code).wrapping_sub(row * by_row)]
            })
        }
        Sorted::SymbolNames => {
            runs.write::<{ Sorted::SymbolNames.row_size() }, 48, _>(old, new, |_, _| [])
        }
    });
    Ok(())
}

/// The units that have rows, in the new order. For a table of few rows, that beats visiting them all.
fn owners(plan: &Plan, order: &Order, bounds: &[u32]) -> Vec<u32> {
    let (mut owners, mut next) = (Vec::new(), 0);
    while let Some(&row) = bounds.get(next) {
        next += bounds[next..].partition_point(|&first| first <= row);
        if next < bounds.len() {
            let start = plan.units()[next - 1].start.wrapping_add(order.moves[next]);
            owners.push((start as usize) << u32::BITS | (next - 1));
        }
    }
    owners.sort_unstable();
    owners.into_iter().map(word).collect()
}

/// Where each unit's run of rows is in a table, and where it is to go.
#[derive(Clone, Copy)]
struct Runs<'a> {
    /// In the new order, every unit that has rows.
    sequence: &'a [u32],
    moves: &'a [u32],
    bounds: &'a [u32],
}

impl Runs<'_> {
    /// Lays the runs end to end in the new order. Most units' rows fit in `BLOCK` bytes. `change` is
    /// told how far a run's code and its rows move, and gives what to add to each word of a row.
    #[inline(never)]
    fn write<const ROW: usize, const BLOCK: usize, const WORDS: usize>(
        self,
        old: &[u8],
        new: &mut [u8],
        change: impl Fn(u32, u32) -> [u32; WORDS],
    ) {
        // Slices of one known length spare the loop its checks.
        let count = self.bounds.len() - 1;
        let (starts, ends) = (&self.bounds[..count], &self.bounds[1..][..count]);
        let (moves, mut at) = (&self.moves[1..][..count], 0_u32);
        for unit in self.sequence.iter().map(|&unit| unit as usize) {
            let from = starts[unit] * word(ROW);
            let length = ends[unit] * word(ROW) - from;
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
    // Blocks are whole vectors, and so are the rows that fit one evenly.
    let in_vectors = if 4 % WORDS == 0 {
        old.len() / 16 * 16
    } else {
        0
    };
    let ((old, old_rest), (new, new_rest)) =
        (old.split_at(in_vectors), new.split_at_mut(in_vectors));
    let changes = m128i::from(std::array::from_fn::<u32, 4, _>(|index| {
        change[index % WORDS]
    }));
    for (new, old) in new.as_chunks_mut().0.iter_mut().zip(old.as_chunks().0) {
        store_unaligned_m128i(new, add_i32_m128i(load_unaligned_m128i(old), changes));
    }
    let words = new_rest
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(old_rest.as_chunks().0);
    for (index, (new, &old)) in words.enumerate() {
        *new = u32::from_le_bytes(old)
            .wrapping_add(change[index % WORDS])
            .to_le_bytes();
    }
}
