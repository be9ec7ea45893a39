//! The parts of kallsyms that refer to symbols by their number or their place.

use super::{Order, Part, Places, Plan, Rows, SYMBOL_ORDER_ROW, SYMBOLS_PER_MARKER};
use crate::bytes::word;
use crate::error::{ErrorKind, Result};
use crate::watch::{Step, timed};

/// Rewrites `kallsyms_seqs_of_names`. The rows keep their order: equal names must stay in link order,
/// which livepatch counts on.
pub(super) fn renumber(plan: &Plan, order: &Order, table: Part) -> Result<()> {
    table.old.read(table.window)?;
    let (bounds, first) = (plan.bounds(Rows::Symbols), plan.places.first_symbol);
    let count = bounds[order.sequence.len()] as usize;
    let renumbered = &mut table.scratch.of_at_least(4 * count)?.words_mut()[..count];
    timed(table.watcher, Step::Tables, || {
        let (starts, ends) = (
            &bounds[..order.sequence.len()],
            &bounds[1..][..order.sequence.len()],
        );
        let mut next = first;
        for unit in order.sequence.iter().map(|&unit| unit as usize) {
            // Not as a slice, whose loop costs more to set up than the usual one row does.
            let mut old = starts[unit];
            while old < ends[unit] {
                renumbered[old as usize] = next;
                (old, next) = (old + 1, next + 1);
            }
        }
        for row in table.window.as_chunks_mut::<SYMBOL_ORDER_ROW>().0 {
            let old = u32::from_be_bytes([0, row[0], row[1], row[2]]);
            if let Some(new) = renumbered.get(old.wrapping_sub(first) as usize) {
                row.copy_from_slice(&new.to_be_bytes()[1..]);
            }
        }
    });
    Ok(())
}

/// Recomputes `kallsyms_markers`, the position of every 256th name, once the names are in place.
pub(super) fn mark_names(places: &Places, image: &mut [u8]) -> Result<()> {
    let mut position = 0;
    for first in (0..places.symbol_count as usize).step_by(SYMBOLS_PER_MARKER) {
        let marker = places.kallsyms_markers as usize + first / SYMBOLS_PER_MARKER * 4;
        image[marker..marker + 4].copy_from_slice(&word(position).to_le_bytes());
        for _ in 0..SYMBOLS_PER_MARKER.min(places.symbol_count as usize - first) {
            let Some(size) = name_record_size(image, places.kallsyms_names as usize + position)
            else {
                return Err(ErrorKind::BadSection("its symbols do not match the kernel's").into());
            };
            position += size;
        }
    }
    Ok(())
}

/// The size of the record at `at` in `kallsyms_names`: a length in one or two bytes, then tokens.
#[inline]
pub(crate) fn name_record_size(image: &[u8], at: usize) -> Option<usize> {
    Some(match usize::from(*image.get(at)?) {
        short @ ..0x80 => 1 + short,
        low => 2 + (low & 0x7f | usize::from(*image.get(at + 1)?) << 7),
    })
}
