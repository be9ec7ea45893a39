//! The section that `prepare` adds to a vmlinux. docs/prepared-kernels.md gives its format.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::MIB;
use crate::buffer::Buffer;
use crate::bytes::u32_at;
use crate::error::{ErrorKind, Result};
use crate::file::Source;
use crate::image::Image;
use crate::pieces::{MAX_RUNS, PIECE, Run};
use crate::table::Table;

pub(crate) const NAME: &str = ".jumpjack";
/// Format 2 added self-relative symbols, and format 3 the index.
pub(crate) const VERSION: u32 = 3;
const MAGIC: [u8; 8] = *b"JUMPJACK";
pub(crate) const HEADER_SIZE: usize = size_of::<Header>();
const MAX_PART_MIB: u64 = 256;

#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    parts: [PartHeader; 2],
    checksum: u32,
}

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PartHeader {
    length: u32,
    checksum: u32,
}

/// The parts have a checksum each, so that a boot reads only what its mode needs.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Bases = 0,
    Functions = 1,
}

impl Header {
    fn own_checksum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..HEADER_SIZE - 4])
    }
}

/// A section whose header is sound.
#[derive(Debug)]
pub(crate) struct Section {
    header: Header,
    /// What follows the header, in the file.
    positions: Range<u64>,
}

impl Section {
    pub fn find(source: &(impl Source + ?Sized), image: &Image) -> Result<Option<Self>> {
        let Some(section) = image.section(NAME) else {
            return Ok(None);
        };
        let bytes = source.read(section.sh_offset, section.sh_size.min(HEADER_SIZE as u64))?;
        if !bytes.starts_with(&MAGIC) {
            return Err(ErrorKind::BadSection("its signature is wrong").into());
        }
        if let Some(found) = u32_at(&bytes, MAGIC.len()).filter(|&version| version > VERSION) {
            return Err(ErrorKind::NewerSection {
                found,
                known: VERSION,
            }
            .into());
        }
        let header = Header::read_from_bytes(&bytes)
            .ok()
            .filter(|header| header.checksum == header.own_checksum());
        let header = header.ok_or(ErrorKind::BadSection(
            "its header does not match its checksum",
        ))?;
        source.require(section.sh_offset, section.sh_size)?;
        let found = Self {
            header,
            positions: section.sh_offset + bytes.len() as u64..section.sh_offset + section.sh_size,
        };
        let Range { start, end } = found.body();
        let lengths = found.header.parts.map(|part| u64::from(part.length));
        let longest = lengths.into_iter().fold(end.wrapping_sub(start), u64::max);
        if longest > MAX_PART_MIB * MIB || (start != end && !found.is_indexed()) {
            return Err(ErrorKind::BadSection("its length is wrong").into());
        }
        Ok(Some(found))
    }

    /// Whether its first part is an index of the sites, and not the sites themselves.
    pub fn is_indexed(&self) -> bool {
        self.header.version >= 3
    }

    /// What follows the parts, in the file: the sites that the index tells of.
    pub fn body(&self) -> Range<u64> {
        let [first, second] = self.header.parts.map(|part| u64::from(part.length));
        self.positions.start + first + second..self.positions.end
    }

    /// The first part of a section without an index: the table, and the runs of zeros.
    pub fn listed_bases(
        &self,
        source: &(impl Source + ?Sized),
        image: &Image,
    ) -> Result<(Table, Vec<Run>)> {
        let (words, [wide, inverse, narrow, runs]) = self.read(source, Part::Bases)?;
        let runs = words.words()[runs].as_chunks().0.iter().take(MAX_RUNS);
        let runs = (runs.map(|&[start, end]| (start as usize..end as usize, 0))).collect();
        Ok((
            Table::of_section(words, [wide, inverse, narrow], image)?,
            runs,
        ))
    }

    pub fn has(&self, part: Part) -> bool {
        self.header.parts[part as usize].length > 0
    }

    /// Reads a part, and finds its `N` arrays as ranges of words.
    pub fn read<const N: usize>(
        &self,
        source: &(impl Source + ?Sized),
        part: Part,
    ) -> Result<(Buffer, [Range<usize>; N])> {
        let PartHeader { length, checksum } = self.header.parts[part as usize];
        let before: u64 = self.header.parts[..part as usize]
            .iter()
            .map(|part| u64::from(part.length))
            .sum();
        let mut buffer = Buffer::new(length as usize)?;
        let (mut sum, mut position) = (crc32fast::Hasher::new(), self.positions.start + before);
        for piece in buffer.chunks_mut(PIECE) {
            source.fill(piece, position)?;
            sum.update(piece);
            position += piece.len() as u64;
        }
        if sum.finalize() != checksum {
            return Err(ErrorKind::BadSection("it does not match its checksum").into());
        }
        let arrays = find_arrays(&buffer)?;
        Ok((buffer, arrays))
    }
}

/// Each array of a part is its length in words, and then those words.
pub(crate) fn find_arrays<const N: usize>(part: &Buffer) -> Result<[Range<usize>; N]> {
    let (words, mut end) = (part.words(), 0);
    let arrays = std::array::from_fn(|_| {
        let start = end + 1;
        end = start + words.get(start - 1).map_or(0, |&count| count as usize);
        start..end
    });
    if end != words.len() {
        return Err(ErrorKind::BadSection("its arrays do not fill it").into());
    }
    Ok(arrays)
}

#[cfg(feature = "prepare")]
pub(crate) fn encode_part(arrays: &[&[u32]]) -> Vec<u8> {
    let words = arrays.iter().flat_map(|array| {
        [crate::bytes::word(array.len())]
            .into_iter()
            .chain(array.iter().copied())
    });
    words.flat_map(u32::to_le_bytes).collect()
}

/// The bytes of a section whose two parts hold these arrays, and are followed by `body`.
#[cfg(feature = "prepare")]
pub(crate) fn encode(version: u32, parts: [&[&[u32]]; 2], body: &[u8]) -> Vec<u8> {
    let parts = parts.map(encode_part);
    let describe = |part: &Vec<u8>| PartHeader {
        length: crate::bytes::word(part.len()),
        checksum: crc32fast::hash(part),
    };
    let mut header = Header {
        magic: MAGIC,
        version,
        parts: parts.each_ref().map(describe),
        checksum: 0,
    };
    header.checksum = header.own_checksum();
    [header.as_bytes(), &parts[0], &parts[1], body].concat()
}
