//! The seven ways that Linux packs a kernel or a module.

use std::io::{self, Read};

use crate::MIB;
use crate::bytes::{index, u32_at};
use crate::error::{ErrorKind, Result, damaged};

pub(crate) const MAX_UNPACKED_MIB: u64 = 512;
const LIMIT: u64 = MAX_UNPACKED_MIB * MIB;
/// For an LZMA dictionary; the kernel's build uses up to 128 MiB.
const MAX_DICTIONARY_KIB: u32 = 256 << 10;

const LZ4_LEGACY: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_BLOCK: usize = 8 << 20;
const LZOP: &[u8] = b"\x89LZO\0\r\n\x1a\n";
const LZOP_MAX_BLOCK: usize = 64 << 20;

/// Unpacks gzip, bzip2, lzma, xz, lzo, lz4 or zstd, told by content; an ELF file comes back as it
/// is. Whatever follows the stream is ignored, since the kernel's build appends a length.
pub fn unpack(packed: &[u8]) -> Result<Vec<u8>> {
    let is = |magic: &[u8]| packed.starts_with(magic);
    let (format, unpacked) = if is(b"\x7fELF") {
        ("stored", read_all(packed))
    } else if is(b"\x1f\x8b") {
        ("gzip", read_all(flate2::bufread::GzDecoder::new(packed)))
    } else if is(b"BZh") {
        ("bzip2", read_all(bzip2::bufread::BzDecoder::new(packed)))
    } else if is(b"\x5d\0\0") {
        (
            "lzma",
            lzma_rust2::LzmaReader::new_mem_limit(packed, MAX_DICTIONARY_KIB, None)
                .and_then(read_all),
        )
    } else if is(b"\xfd7zXZ\0") {
        (
            "xz",
            read_all(lzma_rust2::XzReader::new_mem_limit(
                packed,
                false,
                MAX_DICTIONARY_KIB,
            )),
        )
    } else if is(b"\x28\xb5\x2f\xfd") {
        ("zstd", zstd(packed))
    } else if is(LZ4_LEGACY) {
        ("lz4", lz4(&packed[LZ4_LEGACY.len()..]))
    } else if is(LZOP) {
        ("lzo", lzop(&packed[LZOP.len()..]))
    } else {
        return Err(damaged(
            "it is packed with none of gzip, bzip2, lzma, xz, lzo, lz4 and zstd",
        ));
    };
    match unpacked {
        Ok(bytes) if bytes.len() as u64 > LIMIT => Err(ErrorKind::TooLarge {
            what: "what it unpacks to",
            limit_mib: MAX_UNPACKED_MIB,
        }
        .into()),
        Ok(bytes) => Ok(bytes),
        Err(error) => Err(damaged(format!(
            "its {format} data does not unpack: {error}"
        ))),
    }
}

/// Stops just past the limit.
fn read_all(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(LIMIT + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn zstd(packed: &[u8]) -> io::Result<Vec<u8>> {
    let mut reader = ruzstd::decoding::StreamingDecoder::new(packed).map_err(io::Error::other)?;
    let bytes = read_all(&mut reader)?;
    let stored = reader.decoder.get_checksum_from_data();
    if stored.is_some() && stored != reader.decoder.get_calculated_checksum() {
        return Err(io::Error::other("wrong checksum"));
    }
    Ok(bytes)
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
fn lz4(mut input: &[u8]) -> io::Result<Vec<u8>> {
    let (mut bytes, mut block) = (Vec::new(), vec![0; LZ4_BLOCK]);
    while input.len() > 4 && bytes.len() <= index(LIMIT) {
        let length = take(&mut input, 4)?;
        if length != LZ4_LEGACY {
            let packed = take(&mut input, u32_at(length, 0).unwrap_or_default() as usize)?;
            let size =
                lz4_flex::block::decompress_into(packed, &mut block).map_err(io::Error::other)?;
            bytes.extend_from_slice(&block[..size]);
        }
    }
    // With no checksum in the frame, the length that the build appends is the only check.
    match u32_at(input, 0) {
        Some(expected) if expected as usize != bytes.len() => Err(io::Error::other("wrong length")),
        _ => Ok(bytes),
    }
}

/// The container that `lzop` writes around LZO1X blocks.
fn lzop(mut input: &[u8]) -> io::Result<Vec<u8>> {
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
    let mut bytes = Vec::new();
    while bytes.len() <= index(LIMIT) {
        let size = match take_big_endian(input, 4)? {
            0 => break,
            size @ ..=LZOP_MAX_BLOCK => size,
            _ => return Err(io::Error::other("a block is too large")),
        };
        let packed_size = take_big_endian(input, 4)?;
        let is_stored = packed_size == size;
        take(
            input,
            sums(UNPACKED_SUMS) + if is_stored { 0 } else { sums(PACKED_SUMS) },
        )?;
        let (packed, start) = (take(input, packed_size)?, bytes.len());
        if is_stored {
            bytes.extend_from_slice(packed);
            continue;
        }
        bytes.resize(start + size, 0);
        if lzokay::decompress::decompress(packed, &mut bytes[start..]).map_err(io::Error::other)?
            != size
        {
            return Err(io::Error::other("a block has the wrong length"));
        }
    }
    Ok(bytes)
}
