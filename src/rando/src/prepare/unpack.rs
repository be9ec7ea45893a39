//! The seven ways that Linux packs a kernel or a module.

use std::io::{self, Read, Write};

use crate::MIB;
use crate::bytes::{index, u32_at, zeroed};
use crate::error::{ErrorKind, Result, damaged};

pub(crate) const MAX_UNPACKED_MIB: u64 = 512;
/// More than this is only counted at first, so that refusing too much takes little memory.
const USUAL_SIZE: u64 = 128 * MIB;
/// For an LZMA dictionary; the kernel's build uses up to 128 MiB.
const MAX_DICTIONARY_KIB: u32 = 256 << 10;

const LZ4_LEGACY: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_BLOCK: usize = 8 << 20;
const LZOP: &[u8] = b"\x89LZO\0\r\n\x1a\n";
const LZOP_MAX_BLOCK: usize = 64 << 20;

/// Unpacks gzip, bzip2, lzma, xz, lzo, lz4 or zstd, told by content; an ELF file comes back as it
/// is. Whatever follows the stream is ignored, since the kernel's build appends a length.
pub fn unpack(packed: &[u8]) -> Result<Vec<u8>> {
    let first = Output::of(packed, USUAL_SIZE)?;
    if first.length <= USUAL_SIZE {
        return Ok(first.kept);
    }
    let length = first.length;
    drop(first);
    Ok(Output::of(packed, length)?.kept)
}

/// Counts all that is unpacked, and keeps as much as it was given room for.
struct Output {
    kept: Vec<u8>,
    length: u64,
}

impl Output {
    fn of(packed: &[u8], room: u64) -> Result<Self> {
        let mut kept = zeroed(room)?;
        kept.clear();
        let mut output = Self { kept, length: 0 };
        let (format, result) = output.fill(packed).ok_or_else(|| {
            damaged("it is packed with none of gzip, bzip2, lzma, xz, lzo, lz4 and zstd")
        })?;
        if output.is_too_large() {
            return Err(ErrorKind::TooLarge {
                what: "what it unpacks to",
                limit_mib: MAX_UNPACKED_MIB,
            }
            .into());
        }
        result.map_err(|error| damaged(format!("its {format} data does not unpack: {error}")))?;
        output.kept.shrink_to_fit();
        Ok(output)
    }

    fn fill(&mut self, packed: &[u8]) -> Option<(&'static str, io::Result<()>)> {
        use lzma_rust2::{LzmaReader, XzReader};

        let is = |magic: &[u8]| packed.starts_with(magic);
        Some(if is(b"\x7fELF") {
            ("stored", self.write_all(packed))
        } else if is(b"\x1f\x8b") {
            ("gzip", self.drain(flate2::bufread::GzDecoder::new(packed)))
        } else if is(b"BZh") {
            ("bzip2", self.drain(bzip2::bufread::BzDecoder::new(packed)))
        } else if is(b"\x5d\0\0") {
            let reader = LzmaReader::new_mem_limit(packed, MAX_DICTIONARY_KIB, None);
            ("lzma", reader.and_then(|reader| self.drain(reader)))
        } else if is(b"\xfd7zXZ\0") {
            let reader = XzReader::new_mem_limit(packed, false, MAX_DICTIONARY_KIB);
            ("xz", self.drain(reader))
        } else if is(b"\x28\xb5\x2f\xfd") {
            ("zstd", zstd(packed, self))
        } else if let Some(blocks) = packed.strip_prefix(LZ4_LEGACY) {
            ("lz4", lz4(blocks, self))
        } else {
            ("lzo", lzop(packed.strip_prefix(LZOP)?, self))
        })
    }

    fn drain(&mut self, mut reader: impl Read) -> io::Result<()> {
        io::copy(&mut reader, self).map(drop)
    }

    fn is_too_large(&self) -> bool {
        self.length > MAX_UNPACKED_MIB * MIB
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.length += bytes.len() as u64;
        if self.is_too_large() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        if index(self.length) <= self.kept.capacity() {
            self.kept.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn zstd(packed: &[u8], output: &mut Output) -> io::Result<()> {
    let mut reader = ruzstd::decoding::StreamingDecoder::new(packed).map_err(io::Error::other)?;
    output.drain(&mut reader)?;
    let stored = reader.decoder.get_checksum_from_data();
    if stored.is_some() && stored != reader.decoder.get_calculated_checksum() {
        return Err(io::Error::other("wrong checksum"));
    }
    Ok(())
}

fn take<'a>(input: &mut &'a [u8], length: usize) -> io::Result<&'a [u8]> {
    input
        .split_off(..length)
        .ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

fn take_big_endian(input: &mut &[u8], length: usize) -> io::Result<usize> {
    Ok(take(input, length)?
        .iter()
        .fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

/// The legacy frame is a run of blocks, each after its length, with no end mark.
fn lz4(mut input: &[u8], output: &mut Output) -> io::Result<()> {
    let mut block = vec![0; LZ4_BLOCK];
    while input.len() > 4 {
        let length = take(&mut input, 4)?;
        if length != LZ4_LEGACY {
            let packed = take(&mut input, u32_at(length, 0).unwrap_or_default() as usize)?;
            let size =
                lz4_flex::block::decompress_into(packed, &mut block).map_err(io::Error::other)?;
            output.write_all(&block[..size])?;
        }
    }
    // With no checksum in the frame, the length that the build appends is the only check.
    match u32_at(input, 0) {
        Some(expected) if u64::from(expected) != output.length => {
            Err(io::Error::other("wrong length"))
        }
        _ => Ok(()),
    }
}

/// The container that `lzop` writes around LZO1X blocks.
fn lzop(mut input: &[u8], output: &mut Output) -> io::Result<()> {
    const UNPACKED_SUMS: usize = 0x101;
    const PACKED_SUMS: usize = 0x202;
    const FILTER: usize = 0x800;
    let input = &mut input;

    // Version 0.94 added the version needed, the level, and the time's upper half.
    let later = usize::from(take_big_endian(input, 2)? >= 0x940);
    take(input, 3 + 3 * later)?;
    let flags = take_big_endian(input, 4)?;
    take(
        input,
        8 + 4 * later + if flags & FILTER == 0 { 0 } else { 4 },
    )?;
    let name = take_big_endian(input, 1)?;
    take(input, name + 4)?;

    let sums = |mask: usize| 4 * (flags & mask).count_ones() as usize;
    loop {
        let size = match take_big_endian(input, 4)? {
            0 => return Ok(()),
            size @ ..=LZOP_MAX_BLOCK => size,
            _ => return Err(io::Error::other("a block is too large")),
        };
        let packed_size = take_big_endian(input, 4)?;
        let is_stored = packed_size == size;
        take(
            input,
            sums(UNPACKED_SUMS) + if is_stored { 0 } else { sums(PACKED_SUMS) },
        )?;
        let packed = take(input, packed_size)?;
        if is_stored {
            output.write_all(packed)?;
            continue;
        }
        let mut block = vec![0; size];
        if lzokay::decompress::decompress(packed, &mut block).map_err(io::Error::other)? != size {
            return Err(io::Error::other("a block has the wrong length"));
        }
        output.write_all(&block)?;
    }
}
