//! Carrying out a shuffle: moving the text, and the rows of each table that is kept in address order.

use std::ops::Range;

use zerocopy::{FromBytes, IntoBytes};

use super::{Order, Places, Plan, Rows, SYMBOL_ORDER_ROW, SYMBOLS_PER_MARKER, Site};
use crate::buffer::Buffer;
use crate::bytes::{add_u32, word};
use crate::error::{ErrorKind, Result};
use crate::load::{Loader, PIECE};
use crate::table::within;

/// What the linker fills the text with: a jump into padding traps.
pub(crate) const TRAP: u8 = 0xcc;
/// In words.
const LARGEST_BLOCK: usize = 24;

/// A part of the image that is not copied in place.
#[derive(Clone, Copy)]
pub(crate) enum Rebuilt {
    Text,
    Table(Sorted),
    /// `kallsyms_seqs_of_names`: symbol indices in name order.
    SymbolOrder,
}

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

/// One thread's working memory, reused so that it is faulted in once.
#[derive(Default)]
pub(crate) struct Scratch(Option<Buffer>);

impl Scratch {
    fn of_at_least(&mut self, length: usize) -> Result<&mut Buffer> {
        let buffer = match self.0.take() {
            Some(buffer) if buffer.len() >= length => buffer,
            _ => Buffer::at_least(length)?,
        };
        Ok(self.0.insert(buffer))
    }
}

pub(crate) struct Shuffle<'a> {
    plan: &'a Plan,
    order: &'a Order,
}

impl<'a> Shuffle<'a> {
    pub fn new(plan: &'a Plan, order: &'a Order) -> Result<Self> {
        let text = plan.places.text_start..plan.places.text_end;
        let stays_inside = |(unit, &distance): (&super::Unit, &u32)| {
            let start = unit.start.wrapping_add(distance);
            text.start <= start && start.saturating_add(unit.size) <= text.end
        };
        if order.sequence.len() != plan.units().len()
            || !plan.units().iter().zip(&order.moves[1..]).all(stays_inside)
        {
            return Err(ErrorKind::ForeignLayout.into());
        }
        Ok(Self { plan, order })
    }

    /// Patches the sites at `offsets` in `window`, whose first byte is offset `start`.
    pub fn patch(&self, window: &mut [u8], start: usize, offsets: Range<usize>) {
        let moves = self.order.moves.as_slice();
        for site in within(self.plan.sites(), Site::offset, offsets) {
            let change = moves[site.gains() as usize].wrapping_sub(moves[site.loses() as usize]);
            add_u32(window, site.offset() as usize - start, change);
        }
    }

    pub fn rebuild(
        &self,
        what: Rebuilt,
        window: &mut [u8],
        start: usize,
        loader: &Loader,
        scratch: &mut Scratch,
    ) -> Result<()> {
        match what {
            Rebuilt::Text => self.move_text(window, start, loader, scratch)?,
            Rebuilt::Table(table) => {
                let rows = &mut scratch.of_at_least(window.len() + 4 * LARGEST_BLOCK)?[..];
                loader.read_patched(&mut rows[..window.len()], start)?;
                self.move_rows(table, rows, window);
            }
            Rebuilt::SymbolOrder => {
                loader.read_patched(window, start)?;
                let count = self.plan.places.symbol_count as usize;
                self.renumber_symbols(window, scratch.of_at_least(4 * count + 4)?.words_mut());
            }
        }
        Ok(())
    }

    /// Reads the text a piece at a time, patches it in the cache, and scatters its units.
    fn move_text(
        &self,
        window: &mut [u8],
        start: usize,
        loader: &Loader,
        scratch: &mut Scratch,
    ) -> Result<()> {
        window.fill(TRAP);
        let (mut piece, mut held): (&mut [u8], _) = (&mut [], 0..0);
        for (unit, &distance) in self.plan.units().iter().zip(&self.order.moves[1..]) {
            let from = unit.offsets();
            if from.end > held.end {
                // A site cut by the end of a piece is in a unit that the next piece holds whole.
                held = from.start..(start + window.len()).min(from.start + from.len().max(PIECE));
                piece = &mut scratch.of_at_least(held.len().max(1))?[..held.len()];
                loader.read_patched(piece, held.start)?;
            }
            let to = unit.start.wrapping_add(distance) as usize - start;
            window[to..to + from.len()]
                .copy_from_slice(&piece[from.start - held.start..from.end - held.start]);
        }
        Ok(())
    }

    fn move_rows(&self, table: Sorted, old: &[u8], new: &mut [u8]) {
        let sign = if self.plan.places.symbols_count_down == 0 {
            1
        } else {
            u32::MAX
        };
        // A self-relative field also loses the distance that its own row moves.
        match table {
            // The fix-up code may be in any unit, so its move came in as a site.
            Sorted::Exceptions => self.gather::<12, 3>(table, old, new, |code, row| {
                [code.wrapping_sub(row), row.wrapping_neg(), 0]
            }),
            Sorted::OrcAddresses => {
                self.gather::<16, 1>(table, old, new, |code, row| [code.wrapping_sub(row)])
            }
            Sorted::OrcRules => self.gather::<LARGEST_BLOCK, 1>(table, old, new, |_, _| [0]),
            // Every text address has the same upper half.
            Sorted::Mcount => self.gather::<4, 2>(table, old, new, |code, _| [code, 0]),
            Sorted::SymbolAddresses => {
                self.gather::<4, 1>(table, old, new, |code, _| [code.wrapping_mul(sign)])
            }
            Sorted::SymbolNames => self.gather::<12, 1>(table, old, new, |_, _| [0]),
        }
    }

    /// Lays the units' runs of rows end to end in the new order. `change` is told how far a run's code
    /// and its rows move, and gives what to add to each word of a row.
    ///
    /// Runs are short and of every length, which no branch predicts. So they are copied in whole
    /// blocks of words, and each run overwrites what the one before copied too much.
    fn gather<const BLOCK: usize, const WORDS: usize>(
        &self,
        table: Sorted,
        old: &[u8],
        new: &mut [u8],
        change: impl Fn(u32, u32) -> [u32; WORDS],
    ) {
        let (bounds, size) = (self.plan.bounds(table.rows()), table.row_size());
        let mut end = 0;
        for unit in self.order.sequence.iter().map(|&unit| unit as usize) {
            let (mut from, mut to) = (bounds[unit] as usize * size, end);
            end += bounds[unit + 1] as usize * size - from;
            let change = change(
                self.order.moves[unit + 1],
                word(to).wrapping_sub(word(from)),
            );
            while to < end {
                let block = <[u32; BLOCK]>::read_from_prefix(&old[from..])
                    .expect("there is a block to spare")
                    .0;
                let block: [u32; BLOCK] =
                    std::array::from_fn(|at| block[at].wrapping_add(change[at % WORDS]));
                if block.write_to_prefix(&mut new[to..]).is_err() {
                    new[to..end].copy_from_slice(&block.as_bytes()[..end - to]);
                }
                (from, to) = (from + 4 * BLOCK, to + 4 * BLOCK);
            }
        }
    }

    /// The rows keep their order: equal names must stay in link order, which livepatch counts on.
    fn renumber_symbols(&self, table: &mut [u8], scratch: &mut [u32]) {
        let (bounds, first) = (
            self.plan.bounds(Rows::Symbols),
            self.plan.places.first_symbol,
        );
        let renumbered = &mut scratch[..bounds[self.order.sequence.len()] as usize];
        let mut next = first;
        for unit in self.order.sequence.iter().map(|&unit| unit as usize) {
            for number in &mut renumbered[bounds[unit] as usize..bounds[unit + 1] as usize] {
                *number = next;
                next += 1;
            }
        }
        for row in table.as_chunks_mut::<SYMBOL_ORDER_ROW>().0 {
            let old = u32::from_be_bytes([0, row[0], row[1], row[2]]);
            if let Some(new) = renumbered.get(old.wrapping_sub(first) as usize) {
                row.copy_from_slice(&new.to_be_bytes()[1..]);
            }
        }
    }

    /// Recomputes `kallsyms_markers`, the position of every 256th name, once the names are in place.
    pub fn finish(&self, image: &mut [u8]) -> Result<()> {
        let places = &self.plan.places;
        let mut position = 0;
        for symbol in 0..places.symbol_count as usize {
            if symbol % SYMBOLS_PER_MARKER == 0 {
                let marker = places.kallsyms_markers as usize + symbol / SYMBOLS_PER_MARKER * 4;
                image[marker..marker + 4].copy_from_slice(&word(position).to_le_bytes());
            }
            let Some(size) = name_record_size(image, places.kallsyms_names as usize + position)
            else {
                return Err(ErrorKind::BadSection("its symbols do not match the kernel's").into());
            };
            position += size;
        }
        Ok(())
    }
}

/// The size of the record at `at` in `kallsyms_names`: a length in one or two bytes, then tokens.
#[inline]
pub(crate) fn name_record_size(image: &[u8], at: usize) -> Option<usize> {
    Some(match usize::from(*image.get(at)?) {
        short @ ..0x80 => 1 + short,
        low => 2 + (low & 0x7f | usize::from(*image.get(at + 1)?) << 7),
    })
}
