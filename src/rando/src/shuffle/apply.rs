//! Carrying out a shuffle: moving the text, and the rows of each table that is kept in address order.
//!
//! Both are read in link order, patched in the cache, and scattered to their new places.

use std::ops::Range;

use super::{Order, Places, Plan, Rows, SYMBOL_ORDER_ROW, SYMBOLS_PER_MARKER, Site};
use crate::bytes::{add_u32, word};
use crate::error::{ErrorKind, Result};
use crate::load::{Loader, PIECE};
use crate::table::within;

/// What the linker fills the text with: a jump into padding traps.
pub(crate) const TRAP: u8 = 0xcc;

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
pub(crate) struct Scratch {
    piece: Vec<u8>,
    first_rows: Vec<u32>,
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
        let mut scatter = Scatter {
            window,
            start,
            loader,
            piece: &mut scratch.piece,
        };
        match what {
            Rebuilt::Text => self.move_text(&mut scatter),
            Rebuilt::Table(table) => {
                self.find_first_rows(table.rows(), &mut scratch.first_rows);
                self.move_rows(table, &scratch.first_rows, &mut scatter)
            }
            Rebuilt::SymbolOrder => {
                loader.read_patched(window, start)?;
                self.find_first_rows(Rows::Symbols, &mut scratch.first_rows);
                self.renumber_symbols(window, &scratch.first_rows);
                Ok(())
            }
        }
    }

    fn move_text(&self, scatter: &mut Scatter) -> Result<()> {
        let (units, moves, start) = (self.plan.units(), &self.order.moves[1..], scatter.start);
        scatter.window.fill(TRAP);
        let source =
            |unit: usize| units[unit].offsets().start - start..units[unit].offsets().end - start;
        let destination =
            |unit: usize| units[unit].start.wrapping_add(moves[unit]) as usize - start;
        scatter.run(units.len(), source, destination, |_, _, _| {})
    }

    /// Where each unit's rows begin in the new order.
    fn find_first_rows(&self, rows: Rows, first_rows: &mut Vec<u32>) {
        let bounds = self.plan.bounds(rows);
        first_rows.resize(self.order.sequence.len(), 0);
        let mut next = 0;
        for &unit in &self.order.sequence {
            first_rows[unit as usize] = next;
            next += bounds[unit as usize + 1] - bounds[unit as usize];
        }
    }

    fn move_rows(&self, table: Sorted, first_rows: &[u32], scatter: &mut Scatter) -> Result<()> {
        let (bounds, moves, size) = (
            self.plan.bounds(table.rows()),
            &self.order.moves[1..],
            table.row_size(),
        );
        let source = |unit: usize| bounds[unit] as usize * size..bounds[unit + 1] as usize * size;
        let destination = |unit: usize| first_rows[unit] as usize * size;
        let count = first_rows.len();
        // A self-relative field also loses the distance that its own row moves.
        match table {
            Sorted::OrcRules | Sorted::SymbolNames => {
                scatter.run(count, source, destination, |_, _, _| {})
            }
            Sorted::Exceptions => scatter.run(count, source, destination, |rows, unit, shift| {
                add_to_each::<12>(rows, 0, moves[unit].wrapping_sub(shift));
                // The fix-up code may be in any unit, so its move came in as a site.
                add_to_each::<12>(rows, 4, shift.wrapping_neg());
            }),
            Sorted::OrcAddresses => scatter.run(count, source, destination, |rows, unit, shift| {
                add_to_each::<4>(rows, 0, moves[unit].wrapping_sub(shift));
            }),
            // Every text address has the same upper half.
            Sorted::Mcount => scatter.run(count, source, destination, |rows, unit, _| {
                add_to_each::<8>(rows, 0, moves[unit])
            }),
            Sorted::SymbolAddresses => {
                let sign = if self.plan.places.symbols_count_down == 0 {
                    1
                } else {
                    u32::MAX
                };
                scatter.run(count, source, destination, |rows, unit, _| {
                    add_to_each::<4>(rows, 0, moves[unit].wrapping_mul(sign))
                })
            }
        }
    }

    /// The rows keep their order: equal names must stay in link order, which livepatch counts on.
    fn renumber_symbols(&self, table: &mut [u8], first_rows: &[u32]) {
        let (bounds, first) = (
            self.plan.bounds(Rows::Symbols),
            self.plan.places.first_symbol,
        );
        let mut renumbered = Vec::with_capacity(bounds[first_rows.len()] as usize);
        for (old, &new) in bounds.windows(2).zip(first_rows) {
            renumbered.extend(first + new..first + new + (old[1] - old[0]));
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
            position += name_record_size(image, places.kallsyms_names as usize + position).ok_or(
                ErrorKind::BadSection("its symbols do not match the kernel's"),
            )?;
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

#[inline]
fn add_to_each<const ROW: usize>(rows: &mut [u8], field: usize, amount: u32) {
    for row in rows.as_chunks_mut::<ROW>().0 {
        add_u32(row, field, amount);
    }
}

/// Copies the runs of a range of the image to new places in that range.
struct Scatter<'a, 'b> {
    window: &'a mut [u8],
    start: usize,
    loader: &'a Loader<'b>,
    piece: &'a mut Vec<u8>,
}

impl Scatter<'_, '_> {
    /// `source` ascends with the unit. `adjust` gets each run's bytes, its unit and how far it moves.
    fn run(
        &mut self,
        units: usize,
        source: impl Fn(usize) -> Range<usize>,
        destination: impl Fn(usize) -> usize,
        adjust: impl Fn(&mut [u8], usize, u32),
    ) -> Result<()> {
        let mut held = 0..0;
        for unit in 0..units {
            let from = source(unit);
            if from.is_empty() {
                continue;
            }
            if from.end > held.end {
                // A site cut by the end of a piece is in a run that the next piece holds whole.
                held = from.start..self.window.len().min(from.start + from.len().max(PIECE));
                self.piece.resize(self.piece.len().max(held.len()), 0);
                self.loader
                    .read_patched(&mut self.piece[..held.len()], self.start + held.start)?;
            }
            let (run, to) = (
                &mut self.piece[from.start - held.start..from.end - held.start],
                destination(unit),
            );
            adjust(run, unit, word(to).wrapping_sub(word(from.start)));
            self.window[to..to + run.len()].copy_from_slice(run);
        }
        Ok(())
    }
}
