//! The data and the holes of a memory file, in whole pages.

use std::fs::File;
use std::io;
use std::ops::Range;

use jumpjack_base::sparse;

use crate::arch::memory_map::PAGE;
use crate::to_usize;

/// The runs of pages in the first `size` bytes that are not holes.
pub(crate) fn data_ranges(file: &File, size: usize) -> io::Result<Vec<Range<usize>>> {
    let mut pages: Vec<Range<usize>> = Vec::new();
    for range in sparse::data_ranges(file, size as u64)? {
        let start = to_usize(range.start / PAGE * PAGE);
        let end = to_usize(range.end.next_multiple_of(PAGE)).min(size);
        // A file system's blocks may be smaller than a page.
        match pages.last_mut() {
            Some(last) if last.end >= start => last.end = end,
            _ => pages.push(start..end),
        }
    }
    Ok(pages)
}

pub(crate) fn reserve(file: &File, range: Range<usize>) -> io::Result<()> {
    sparse::reserve(file, range.start as u64..range.end as u64)
}

/// Returns false if the file system has no holes.
pub(crate) fn punch(file: &File, range: Range<usize>) -> io::Result<bool> {
    sparse::punch(file, range.start as u64..range.end as u64)
}
