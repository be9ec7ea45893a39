//! The pages of a snapshot, kept at the end of its state file while they overwrite an older
//! snapshot's. If the monitor is killed meanwhile, a load takes them from there.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};

use jumpjack_error::{Error, Result};
use zerocopy::little_endian::U64;
use zerocopy::{FromZeros, IntoBytes};

use super::contents::{Contents, MAX_RUN};
use crate::memory::Memory;
use crate::to_usize;

/// A run's offset in RAM and its length. Its bytes follow.
type RunHeader = [U64; 2];

pub(crate) struct Journal {
    pub(super) file: File,
    pub(super) position: u64,
    pub(super) length: u64,
    pub(super) checksum: u32,
}

/// Returns the length and the CRC-32 of what it has written.
pub(super) fn write(file: &File, position: u64, contents: &Contents) -> io::Result<(u64, u32)> {
    let mut output = BufWriter::with_capacity(MAX_RUN, file);
    output.seek(SeekFrom::Start(position))?;
    let (mut length, mut checksum) = (0, crc32fast::Hasher::new());
    contents.for_each_run(|bytes, offset| {
        let header: RunHeader = [offset, bytes.len()].map(|number| (number as u64).into());
        [header.as_bytes(), bytes].into_iter().try_for_each(|part| {
            length += part.len() as u64;
            checksum.update(part);
            output.write_all(part)
        })
    })?;
    output.flush().map(|()| (length, checksum.finalize()))
}

impl Journal {
    pub(super) fn replay(&self, memory: &Memory) -> Result<()> {
        let damaged = || {
            Error::new("the pages at the end of the state file are damaged")
                .help("copy the state file again")
        };
        let mut input = BufReader::new(&self.file);
        input.seek(SeekFrom::Start(self.position))?;
        let mut input = input.take(self.length);
        let (mut bytes, mut checksum) = (Vec::new(), crc32fast::Hasher::new());
        while input.limit() > 0 {
            let mut header = RunHeader::new_zeroed();
            input
                .read_exact(header.as_mut_bytes())
                .map_err(|_| damaged())?;
            let [offset, length] = header.map(|number| to_usize(number.get()));
            if length > MAX_RUN || offset.saturating_add(length) > memory.size() {
                return Err(damaged());
            }
            bytes.resize(length, 0);
            input.read_exact(&mut bytes).map_err(|_| damaged())?;
            checksum.update(header.as_bytes());
            checksum.update(&bytes);
            memory.copy_in(offset, &bytes);
        }
        (checksum.finalize() == self.checksum)
            .then_some(())
            .ok_or_else(damaged)
    }
}
