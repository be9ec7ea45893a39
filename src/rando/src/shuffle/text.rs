//! Moving each unit of text to its new place.
//!
//! The code is read in link order, a piece at a time, patched in the cache and scattered. Gathering
//! it in the new order instead would need a whole second copy, and its page faults.

use super::{Order, Part, Plan, Unit};
use crate::address::SLOT_SIZE;
use crate::buffer::{PIECE, fault_in};
use crate::bytes::index;
use crate::error::{ErrorKind, Result};
use crate::watch::{Step, timed};

/// What the linker fills the text with: a jump into padding traps.
pub(crate) const TRAP: u8 = 0xcc;
/// How many units ahead a unit's new place is fetched into the cache.
const LOOKAHEAD: usize = 6;
/// The count is fixed, since no branch predicts a unit's length.
const PREFETCHED_LINES: usize = 5;
const CACHE_LINE: usize = 64;

pub(super) fn scatter(plan: &Plan, order: &Order, text: Part) -> Result<()> {
    let Part {
        window,
        start,
        read_patched,
        watcher,
        scratch,
    } = text;
    // Not in `Shuffle::new`, where the other threads would wait for it.
    if !fits(plan, order) {
        return Err(ErrorKind::ForeignLayout.into());
    }
    timed(watcher, Step::Copy, || {
        window.chunks_mut(index(SLOT_SIZE)).for_each(fault_in);
        window[order.end as usize - start..].fill(TRAP);
    });
    let units = plan.units();
    let (moves, padding) = (
        &order.moves[1..][..units.len()],
        &order.padding[..units.len()],
    );
    let place =
        move |number: usize| units[number].start.wrapping_add(moves[number]) as usize - start;
    let mut next = 0;
    while let Some(first) = units.get(next).map(Unit::offsets) {
        // A site cut by the end of a piece is in a unit that the next piece holds whole.
        let end = first.end.max(first.start + PIECE).min(start + window.len());
        let piece = &mut scratch.of_at_least(end - first.start)?[..end - first.start];
        read_patched(piece, first.start)?;
        let held = next..next + units[next..].partition_point(|unit| unit.offsets().end <= end);
        next = held.end;
        let window = &mut *window;
        timed(watcher, Step::Copy, move || {
            for number in held {
                if number + LOOKAHEAD < units.len() {
                    let coming = number + LOOKAHEAD;
                    prefetch(&window[place(coming)..][..units[coming].size as usize]);
                }
                let (unit, padding) = (units[number], usize::from(padding[number]));
                let code = &piece[unit.start as usize - first.start..][..unit.size as usize];
                let (gap, new) = window[place(number) - padding..].split_at_mut(padding);
                if !gap.is_empty() {
                    gap.fill(TRAP);
                }
                new[..code.len()].copy_from_slice(code);
            }
        });
    }
    Ok(())
}

fn fits(plan: &Plan, order: &Order) -> bool {
    let text = plan.places.text_start..plan.places.text_end;
    let stays_inside = |((unit, &distance), &padding): ((&Unit, &u32), &u16)| {
        let start = unit.start.wrapping_add(distance);
        text.start + u32::from(padding) <= start && start.saturating_add(unit.size) <= text.end
    };
    let units = plan.units().iter().zip(&order.moves[1..]);
    (text.start..=text.end).contains(&order.end) && units.zip(&order.padding).all(stays_inside)
}

fn prefetch(bytes: &[u8]) {
    if let Some(last) = bytes.len().checked_sub(1) {
        for line in 0..PREFETCHED_LINES {
            safe_arch::prefetch_t0(&bytes[last.min(line * CACHE_LINE)]);
        }
    }
}
