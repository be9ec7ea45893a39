//! An entry's bytes, unpacked and held to the size and the checksum that the zip declares.

use std::io::{self, BufReader, Read};

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use rawzip::RangeReader;

use super::entry::Entry;
use super::source::{Source, is_host_fault};

/// Read the declared length from it, and then finish it. An earlier end is an error.
pub struct Contents<'a> {
    entry: &'a Entry,
    bytes: CrcReader<Box<dyn Read + 'a>>,
}

impl<'a> Contents<'a> {
    pub fn new(entry: &'a Entry, source: Source<'a>) -> Self {
        let packed = RangeReader::new(source, entry.packed.clone());
        let bytes = CrcReader::new(match entry.is_deflated {
            true => Box::new(DeflateDecoder::new(BufReader::new(packed))) as Box<dyn Read>,
            false => Box::new(packed),
        });
        Self { entry, bytes }
    }

    pub fn finish(mut self) -> io::Result<()> {
        if self.unpack(&mut [0])? > 0 {
            Err(self.wrong_size("more"))
        } else if self.bytes.crc().sum() != self.entry.checksum {
            Err(invalid("its checksum (CRC-32) is wrong"))
        } else {
            Ok(())
        }
    }

    fn unpack(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.bytes.read(buffer)).map_err(|error| match is_host_fault(&error) {
            true => error,
            false => invalid("its compressed data is damaged"),
        })
    }

    fn wrong_size(&self, how: &str) -> io::Error {
        let length = self.entry.length;
        invalid(&format!(
            "it unpacks to {how} than the {length} bytes that the zip declares"
        ))
    }
}

impl Read for Contents<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.unpack(buffer)? {
            0 if !buffer.is_empty() => Err(self.wrong_size("less")),
            count => Ok(count),
        }
    }
}

fn invalid(how: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, how)
}
