//! Files of the host that may be sparse.

use std::fs::File;
use std::io::{self, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

/// The parts of the first `length` bytes of `file` that are no holes. It moves the file's position.
pub fn data_ranges(file: &File, length: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    while end < length {
        let start;
        (start, end) = match seek(file, SeekFrom::Data(end)) {
            Ok(start) if start < length => (start, seek(file, SeekFrom::Hole(start))?.min(length)),
            Ok(_) | Err(Errno::NXIO) => break,
            // A block device knows of no holes.
            Err(Errno::INVAL) => (end, length),
            Err(errno) => return Err(errno.into()),
        };
        ranges.push(start..end);
    }
    Ok(ranges)
}

/// Fills the empty file `to` from a file or a block device. Zeros take no room in it.
pub fn copy_sparsely(mut from: &File, to: &File) -> io::Result<()> {
    const CHUNK: usize = 256 << 10;
    // Some file systems can share the blocks.
    if ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let (length, mut buffer) = (from.seek(io::SeekFrom::End(0))?, vec![0; CHUNK]);
    for range in data_ranges(from, length)? {
        for offset in range.clone().step_by(CHUNK) {
            let size = usize::try_from(range.end - offset).map_or(CHUNK, |left| left.min(CHUNK));
            from.read_exact_at(&mut buffer[..size], offset)?;
            if !is_zero(&buffer[..size]) {
                to.write_all_at(&buffer[..size], offset)?;
            }
        }
    }
    to.set_len(length)
}

pub fn is_zero(bytes: &[u8]) -> bool {
    // Without an early exit from each chunk, the compiler can use vectors.
    (bytes.chunks(256)).all(|chunk| chunk.iter().fold(0, |all, byte| all | byte) == 0)
}
