//! The zip's bytes, read so that a fault of the host can be told from one of the zip.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use jumpjack_error::Result;

use super::too_large;

/// It leaves room for the most that a zip may hold, uncompressed, and for its headers.
const MAX_MIB: u64 = 512;

#[derive(Clone, Copy)]
pub struct Source<'a> {
    file: &'a File,
    pub length: u64,
}

impl<'a> Source<'a> {
    pub fn new(file: &'a File) -> Result<Self> {
        let length = file.metadata()?.len();
        if length > MAX_MIB << 20 {
            return Err(too_large(format!(
                "the zip is larger than the limit of {MAX_MIB} MiB"
            )));
        }
        Ok(Self { file, length })
    }
}

impl rawzip::ReaderAt for Source<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        // Linux refuses a huge offset, which would then pass for a fault of the host.
        if offset >= self.length {
            return Ok(0);
        }
        FileExt::read_at(self.file, buffer, offset)
    }
}

/// The parser and the decompressor make errors of their own, which have no number.
pub fn is_host_fault(error: &io::Error) -> bool {
    error.raw_os_error().is_some()
}
