//! A part of the image that is being rebuilt, and the memory to do that in.

use std::ops::Range;

use crate::buffer::Scratch;
use crate::error::Result;
use crate::watch::Watcher;

/// Reads pieces of the image: relocated, but still in link order.
pub(crate) trait Patched {
    /// The offsets of the next piece of the part, unless it has no more.
    fn next_piece(&self) -> Option<Range<usize>>;

    /// Fills `bytes`, which are as long as some next pieces are together.
    fn read(&mut self, bytes: &mut [u8]) -> Result<()>;
}

pub(crate) struct Part<'a> {
    pub window: &'a mut [u8],
    /// The window's offset in the image.
    pub start: usize,
    pub old: &'a mut dyn Patched,
    pub watcher: Option<Watcher<'a>>,
    pub scratch: &'a mut Scratch,
}
