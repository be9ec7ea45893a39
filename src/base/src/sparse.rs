//! The data and the holes of a sparse file.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

/// The parts of the first `length` bytes of `file` that are not holes. It moves the file's position.
pub fn data_ranges(file: &File, length: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    while end < length {
        let start;
        (start, end) = match seek(file, SeekFrom::Data(end)) {
            Ok(start) if start < length => (start, seek(file, SeekFrom::Hole(start))?.min(length)),
            Ok(_) | Err(Errno::NXIO) => break,
            // A block device has no holes.
            Err(Errno::INVAL) => (end, length),
            Err(errno) => return Err(errno.into()),
        };
        ranges.push(start..end);
    }
    Ok(ranges)
}

/// Allocates `range`, so that a full disk shows now, where the file system can tell.
pub fn reserve(file: &File, range: Range<u64>) -> io::Result<()> {
    allocate(file, FallocateFlags::empty(), range).map(drop)
}

/// Makes `range` a hole. Returns false if the file system has no holes.
pub fn punch(file: &File, range: Range<u64>) -> io::Result<bool> {
    allocate(file, FallocateFlags::PUNCH_HOLE, range)
}

fn allocate(file: &File, how: FallocateFlags, range: Range<u64>) -> io::Result<bool> {
    let how = how | FallocateFlags::KEEP_SIZE;
    match fallocate(file, how, range.start, range.end - range.start) {
        Err(Errno::OPNOTSUPP) => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}
