//! A part of the image that is being rebuilt, and the memory to do that in.

use crate::buffer::{Buffer, PIECE};
use crate::error::Result;
use crate::watch::Watcher;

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

pub(crate) struct Part<'a> {
    pub window: &'a mut [u8],
    /// The window's offset in the image.
    pub start: usize,
    /// Reads the image from an offset into a buffer: relocated, but still in link order.
    pub read_patched: &'a dyn Fn(&mut [u8], usize) -> Result<()>,
    pub watcher: Option<Watcher<'a>>,
    pub scratch: &'a mut Scratch,
}
