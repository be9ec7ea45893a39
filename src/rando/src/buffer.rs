//! Working memory that is cheap to touch for the first time.

use std::ops::{Deref, DerefMut, Range};

use memmap2::{Advice, MmapMut, MmapOptions};
use zerocopy::FromBytes;

use crate::Result;

const HUGE_PAGE: usize = 2 << 20;
/// Above this, clearing one huge page costs less than faulting in the small ones.
const WORTH_A_HUGE_PAGE: usize = 1 << 20;

/// Zeroed, page-aligned bytes that go back to the system when dropped.
#[derive(Debug)]
pub(crate) struct Buffer {
    mapping: MmapMut,
    range: Range<usize>,
}

impl Buffer {
    pub fn new(length: usize) -> Result<Self> {
        let huge = (length + HUGE_PAGE - WORTH_A_HUGE_PAGE) / HUGE_PAGE * HUGE_PAGE;
        if huge == 0 {
            let mapping = MmapOptions::new()
                .len(length.max(1))
                .populate()
                .map_anon()?;
            return Ok(Self {
                mapping,
                range: 0..length,
            });
        }
        let mut mapping = MmapMut::map_anon(length.max(huge) + HUGE_PAGE)?;
        let start = mapping.as_ptr().align_offset(HUGE_PAGE);
        // A host that refuses either advice is only slower for it.
        let _ = mapping.advise_range(Advice::HugePage, start, huge);
        if length > huge {
            let _ = mapping.advise_range(Advice::PopulateWrite, start + huge, length - huge);
        }
        mapping[start..start + huge]
            .chunks_mut(HUGE_PAGE)
            .for_each(fault_in);
        Ok(Self {
            mapping,
            range: start..start + length,
        })
    }

    pub fn holding(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// The whole words in the buffer.
    pub fn words(&self) -> &[u32] {
        <[u32]>::ref_from_prefix(self).expect("pages are aligned").0
    }

    pub fn words_mut(&mut self) -> &mut [u32] {
        <[u32]>::mut_from_prefix(self).expect("pages are aligned").0
    }
}

/// One thread's working memory, reused so that it is faulted in once.
#[derive(Default)]
pub(crate) struct Scratch(Option<Buffer>);

impl Scratch {
    pub fn of_at_least(&mut self, length: usize) -> Result<&mut Buffer> {
        // The slack spares a new mapping for each piece that is a little longer than the last.
        let buffer = match self.0.take() {
            Some(buffer) if buffer.len() >= length => buffer,
            _ => Buffer::new((length + 1).next_multiple_of(48 << 10))?,
        };
        Ok(self.0.insert(buffer))
    }
}

/// Faults in the page at the start of `bytes`, which are still zero. A fault inside a read would hold
/// the lock on the address space while a huge page is cleared, and stall every other thread.
pub(crate) fn fault_in(bytes: &mut [u8]) {
    if let Some(first) = bytes.first_mut() {
        *std::hint::black_box(first) = 0;
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mapping[self.range.clone()]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.mapping[self.range.clone()]
    }
}
