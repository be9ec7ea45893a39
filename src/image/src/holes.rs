//! Copying files without their holes and zeros.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;

use jumpjack_base::sparse::data_ranges;
use rustix::fs::ioctl_ficlone;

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

/// Whether every byte is 0.
pub fn is_zero(bytes: &[u8]) -> bool {
    // Without an early exit from each chunk, the compiler can use vectors.
    (bytes.chunks(256)).all(|chunk| chunk.iter().fold(0, |all, byte| all | byte) == 0)
}
