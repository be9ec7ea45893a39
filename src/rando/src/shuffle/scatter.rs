//! Moving each unit's run of bytes, of code or of a table, to its new place.
//!
//! The bytes are read in link order, a piece at a time, and patched in the cache. Gathering them in
//! the new order instead would need a whole second copy, and its page faults.

use std::ops::Range;

use crate::buffer::Buffer;
use crate::error::Result;
use crate::load::{Loader, PIECE};
use crate::watch::Step;

/// How many runs ahead a run's new place is fetched into the cache.
const LOOKAHEAD: usize = 6;
const CACHE_LINE: usize = 64;

/// One thread's working memory, reused so that it is faulted in once.
#[derive(Default)]
pub(crate) struct Scratch(Option<Buffer>);

impl Scratch {
    pub fn of_at_least(&mut self, length: usize) -> Result<&mut Buffer> {
        let buffer = match self.0.take() {
            Some(buffer) if buffer.len() >= length => buffer,
            _ => Buffer::new(length.max(PIECE))?,
        };
        Ok(self.0.insert(buffer))
    }
}

/// A part of the image that is being rebuilt.
pub(crate) struct Scatter<'a> {
    pub window: &'a mut [u8],
    /// The window's offset in the image.
    pub start: usize,
    pub loader: &'a Loader<'a>,
    pub scratch: &'a mut Scratch,
}

impl Scatter<'_> {
    /// `run` gives a unit's old bytes, which ascend, and its new place, all counted from the window's
    /// start. `put` gets the unit, its patched bytes, the window and that place. Prefetching covers
    /// up to `LINES` cache lines of a run.
    pub fn each<const LINES: usize>(
        &mut self,
        (units, step): (usize, Step),
        run: impl Fn(usize) -> (Range<usize>, usize) + Copy,
        put: impl Fn(usize, &[u8], &mut [u8], usize) + Copy,
    ) -> Result<()> {
        let (window, mut next) = (&mut *self.window, 0);
        while next < units {
            // A site cut by the end of a piece is in a run that the next piece holds whole.
            let (first, _) = run(next);
            let held = first.start..window.len().min(first.end.max(first.start + PIECE));
            let piece = &mut self.scratch.of_at_least(held.len())?[..held.len()];
            self.loader.read_patched(piece, self.start + held.start)?;
            let window = &mut *window;
            next = self.loader.time(step, move || {
                for unit in next..units {
                    let (old, new) = run(unit);
                    if old.end > held.end {
                        return unit;
                    } else if old.is_empty() && step == Step::Tables {
                        continue;
                    }
                    if LINES > 0 && unit + LOOKAHEAD < units {
                        let (coming, at) = run(unit + LOOKAHEAD);
                        prefetch::<LINES>(window, at, coming.len());
                    }
                    put(
                        unit,
                        &piece[old.start - held.start..][..old.len()],
                        window,
                        new,
                    );
                }
                units
            });
        }
        Ok(())
    }
}

/// The count of lines is fixed, since no branch predicts a run's length.
fn prefetch<const LINES: usize>(window: &[u8], at: usize, length: usize) {
    for line in 0..LINES {
        if let Some(byte) = window.get(at + length.min(line * CACHE_LINE)) {
            safe_arch::prefetch_t0(byte);
        }
    }
}
