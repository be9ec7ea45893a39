//! Carrying out a shuffle: moving the text, and the rows of each table that is kept in address order.

use std::ops::Range;

use super::scatter::Scatter;
use super::{Order, Places, Plan, Rows, SYMBOL_ORDER_ROW, SYMBOLS_PER_MARKER, Site};
use crate::address::SLOT_SIZE;
use crate::buffer::fault_in;
use crate::bytes::{add_u32, index, word};
use crate::error::{ErrorKind, Result};
use crate::load::PIECE;
use crate::table::within;
use crate::watch::Step;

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

    fn fits_the_text(&self) -> bool {
        let (plan, order) = (self.plan, self.order);
        let text = plan.places.text_start..plan.places.text_end;
        let stays_inside = |((unit, &distance), &padding): ((&super::Unit, &u32), &u16)| {
            let start = unit.start.wrapping_add(distance);
            text.start + u32::from(padding) <= start && start.saturating_add(unit.size) <= text.end
        };
        let units = plan.units().iter().zip(&order.moves[1..]);
        (text.start..=text.end).contains(&order.end) && units.zip(&order.padding).all(stays_inside)
    }

    /// Patches the sites at `offsets` in `window`, whose first byte is offset `start`.
    pub fn patch(&self, window: &mut [u8], start: usize, offsets: Range<usize>) {
        let moves = self.order.moves.as_slice();
        for site in within(self.plan.sites(), Site::offset, offsets) {
            let [gains, loses] = site.units().map(index);
            let change = moves[gains].wrapping_sub(moves[loses]);
            add_u32(window, site.offset() as usize - start, change);
        }
    }

    pub fn rebuild(&self, what: Rebuilt, part: Scatter) -> Result<()> {
        let sign = match self.plan.places.symbols_count_down {
            0 => 1,
            _ => u32::MAX,
        };
        // A self-relative field also loses the distance that its own row moves.
        match what {
            Rebuilt::Text => self.move_text(part),
            // The fix-up code may be in any unit, so its move came in as a site.
            Rebuilt::Table(table @ Sorted::Exceptions) => {
                self.move_rows(table, part, |code, row| {
                    [code.wrapping_sub(row), row.wrapping_neg(), 0]
                })
            }
            Rebuilt::Table(table @ Sorted::OrcAddresses) => {
                self.move_rows(table, part, |code, row| [code.wrapping_sub(row)])
            }
            // Every text address has the same upper half.
            Rebuilt::Table(table @ Sorted::Mcount) => {
                self.move_rows(table, part, |code, _| [code, 0])
            }
            Rebuilt::Table(table @ Sorted::SymbolAddresses) => {
                self.move_rows(table, part, |code, _| [code.wrapping_mul(sign)])
            }
            Rebuilt::Table(table @ (Sorted::OrcRules | Sorted::SymbolNames)) => {
                self.move_rows(table, part, |_, _| [])
            }
            Rebuilt::SymbolOrder => {
                part.loader.read_patched(part.window, part.start)?;
                let count = self.plan.places.symbol_count as usize;
                let numbers = part.scratch.of_at_least(4 * count)?.words_mut();
                (part.loader).time(Step::Tables, || self.renumber_symbols(part.window, numbers));
                Ok(())
            }
        }
    }

    fn move_text(&self, mut text: Scatter) -> Result<()> {
        // Not in `new`, where the other threads would wait for it.
        if !self.fits_the_text() {
            return Err(ErrorKind::ForeignLayout.into());
        }
        let (units, order, start) = (self.plan.units(), self.order, text.start);
        text.loader.time(Step::Copy, || {
            text.window.chunks_mut(index(SLOT_SIZE)).for_each(fault_in);
            text.window[order.end as usize - start..].fill(TRAP);
        });
        let (moves, padding) = (&order.moves[1..][..units.len()], &order.padding[..]);
        let run = move |number: usize| {
            let (unit, distance) = (units[number], moves[number]);
            let old = unit.start as usize - start;
            let new = unit.start.wrapping_add(distance) as usize - start;
            (old..old + unit.size as usize, new)
        };
        text.each::<5>(
            (units.len(), Step::Copy),
            run,
            move |unit, code, window, at| {
                window[at - usize::from(padding[unit])..at].fill(TRAP);
                window[at..][..code.len()].copy_from_slice(code);
            },
        )
    }

    /// Lays the units' runs of rows end to end in the new order. `change` is told how far a run's code
    /// and its rows move, and gives what to add to each word of a row, if anything.
    fn move_rows<const WORDS: usize>(
        &self,
        table: Sorted,
        mut part: Scatter,
        change: impl Fn(u32, u32) -> [u32; WORDS] + Copy,
    ) -> Result<()> {
        let (bounds, size) = (self.plan.bounds(table.rows()), table.row_size());
        let first_rows = part.loader.time(Step::Tables, || self.first_rows(bounds));
        // Slices of a known length, held by value, spare the loop its checks and its reloads.
        let (first_rows, count) = (&first_rows[..], first_rows.len());
        let (bounds, moves) = (&bounds[..=count], &self.order.moves[1..][..count]);
        let run = move |unit: usize| {
            let [from, to, new] = [bounds[unit], bounds[unit + 1], first_rows[unit]];
            (
                from as usize * size..to as usize * size,
                new as usize * size,
            )
        };
        let put = move |unit: usize, old: &[u8], window: &mut [u8], at: usize| {
            let new = &mut window[at..][..old.len()];
            if WORDS == 0 {
                return new.copy_from_slice(old);
            }
            let distance = word(at).wrapping_sub(word(bounds[unit] as usize * size));
            let change = change(moves[unit], distance);
            let words = new.as_chunks_mut().0.iter_mut().zip(old.as_chunks().0);
            for (index, (new, &old)) in words.enumerate() {
                *new = u32::from_le_bytes(old)
                    .wrapping_add(change[index % WORDS])
                    .to_le_bytes();
            }
        };
        let work = (count, Step::Tables);
        // A small table stays in the cache.
        if part.window.len() < 4 * PIECE {
            part.each::<0>(work, run, put)
        } else {
            part.each::<2>(work, run, put)
        }
    }

    /// Where each unit's rows begin in the new order.
    fn first_rows(&self, bounds: &[u32]) -> Vec<u32> {
        let (mut rows, mut next) = (vec![0; self.order.sequence.len()], 0);
        for unit in self.order.sequence.iter().map(|&unit| unit as usize) {
            rows[unit] = next;
            next += bounds[unit + 1] - bounds[unit];
        }
        rows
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
