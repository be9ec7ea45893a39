//! The data and the holes of a memory file.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use crate::memory_map::PAGE;
use crate::to_usize;

/// The runs of pages in the first `size` bytes that are not holes.
pub(crate) fn data_ranges(file: &File, size: usize) -> io::Result<Vec<Range<usize>>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Ok(start) if to_usize(start) < size => start,
            Ok(_) | Err(Errno::NXIO) => return Ok(ranges),
            Err(errno) => return Err(errno.into()),
        };
        end = seek(file, SeekFrom::Hole(start))?.next_multiple_of(PAGE);
        ranges.push(to_usize(start / PAGE * PAGE)..to_usize(end).min(size));
    }
}

/// Lets a full disk show now, where the file system can tell.
pub(crate) fn reserve(file: &File, range: Range<usize>) -> io::Result<()> {
    allocate(file, FallocateFlags::empty(), range).map(drop)
}

/// Returns false if the file system makes no holes.
pub(crate) fn punch(file: &File, range: Range<usize>) -> io::Result<bool> {
    allocate(file, FallocateFlags::PUNCH_HOLE, range)
}

fn allocate(file: &File, how: FallocateFlags, range: Range<usize>) -> io::Result<bool> {
    let how = how | FallocateFlags::KEEP_SIZE;
    match fallocate(file, how, range.start as u64, range.len() as u64) {
        Err(Errno::OPNOTSUPP) => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}
