//! Moving each unit of text to its new place.
//!
//! The code is read in link order, a piece at a time, patched in the cache and scattered. Gathering
//! it in the new order instead would need a whole second copy, and its page faults.

use std::ops::Range;

use super::{Order, Part, Plan, Unit};
use crate::address::SLOT_SIZE;
use crate::buffer::fault_in;
use crate::bytes::{index, word};
use crate::error::Result;
use crate::watch::{Step, timed};

/// What the linker fills the text with: a jump into padding traps.
pub(crate) const TRAP: u8 = 0xcc;
/// How many units ahead a unit's new place is fetched into the cache.
const LOOKAHEAD: usize = 6;
/// The count is fixed, since no branch predicts a unit's length.
const PREFETCHED_LINES: usize = 5;
const CACHE_LINE: usize = 64;
/// One store of this many traps covers nearly any padding.
const VECTOR: usize = 16;

pub(super) fn scatter(plan: &Plan, order: &Order, text: Part) -> Result<()> {
    let Part {
        window,
        start,
        old,
        watcher,
        scratch,
    } = text;
    timed(watcher, Step::Copy, || {
        window.chunks_mut(index(SLOT_SIZE)).for_each(fault_in);
        window[..order.offsets.start - start].fill(TRAP);
        window[order.offsets.end - start..].fill(TRAP);
    });
    let units = plan.units();
    let mut next = 0;
    while let Some(offsets) = old.next_piece().filter(|_| next < units.len()) {
        let piece = &mut scratch.of_at_least(offsets.len())?[..offsets.len()];
        old.read(piece)?;
        let mut mover = Mover {
            units,
            order,
            window: &mut *window,
            start,
            piece,
            piece_start: offsets.start,
        };
        let rest = &units[next..];
        let [begun, whole, ended] = [
            rest.partition_point(|unit| unit.offsets().start < offsets.start),
            rest.partition_point(|unit| unit.offsets().end <= offsets.end),
            rest.partition_point(|unit| unit.offsets().start < offsets.end),
        ]
        .map(|count| next + count);
        timed(watcher, Step::Copy, || {
            mover.move_whole(begun..whole.max(begun));
            (next..begun)
                .chain(whole.max(begun)..ended)
                .for_each(|it| mover.move_part(it));
        });
        next = whole;
    }
    Ok(())
}

/// Takes units from one piece of the old text to the new text.
struct Mover<'a> {
    units: &'a [Unit],
    order: &'a Order,
    window: &'a mut [u8],
    start: usize,
    piece: &'a [u8],
    piece_start: usize,
}

impl Mover<'_> {
    /// For units that lie wholly in the piece.
    #[inline(never)]
    fn move_whole(&mut self, numbers: Range<usize>) {
        let (window, piece) = (&mut *self.window, self.piece);
        let (start, piece_start) = (word(self.start), word(self.piece_start));
        let place = move |unit: &Unit, distance: u32| {
            unit.start.wrapping_add(distance).wrapping_sub(start) as usize
        };
        let placed = self.units[numbers.start..]
            .iter()
            .zip(&self.order.moves[numbers.start + 1..]);
        let mut coming = placed.clone();
        coming.nth(LOOKAHEAD - 1);
        for ((unit, &distance), &padding) in placed.zip(&self.order.padding[numbers]) {
            if let Some((unit, &distance)) = coming.next() {
                prefetch(window, place(unit, distance));
            }
            let (from, to) = (
                unit.start.wrapping_sub(piece_start) as usize,
                place(unit, distance),
            );
            let (size, padding) = (unit.size as usize, usize::from(padding));
            fill_slot(
                &mut window[to..to + size + padding],
                &piece[from..from + size],
            );
        }
    }

    /// For a unit that lies across an end of the piece.
    fn move_part(&mut self, number: usize) {
        let (unit, padding) = (self.units[number], usize::from(self.order.padding[number]));
        let place = unit.start.wrapping_add(self.order.moves[number + 1]) as usize - self.start;
        let (unit, first) = (unit.offsets(), self.piece_start);
        let (code, padding) = self.window[place..][..unit.len() + padding].split_at_mut(unit.len());
        padding.fill(TRAP);
        let (from, to) = (
            unit.start.max(first),
            unit.end.min(first + self.piece.len()),
        );
        code[from - unit.start..to - unit.start]
            .copy_from_slice(&self.piece[from - first..to - first]);
    }
}

/// Writes `code` to the start of `slot`, and traps to the rest.
#[inline(always)]
fn fill_slot(slot: &mut [u8], code: &[u8]) {
    let padding = slot.len() - code.len();
    match slot.last_chunk_mut() {
        Some(last) if padding <= VECTOR => *last = [TRAP; VECTOR],
        _ => slot[code.len()..].fill(TRAP),
    }
    slot[..code.len()].copy_from_slice(code);
}

#[inline(always)]
fn prefetch(window: &[u8], at: usize) {
    if let Some(bytes) = window.get(at..at + PREFETCHED_LINES * CACHE_LINE) {
        (0..PREFETCHED_LINES).for_each(|line| safe_arch::prefetch_t0(&bytes[line * CACHE_LINE]));
    }
}
