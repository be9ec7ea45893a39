//! Where each block is in a store's file, and how it is compressed.
//!
//! The index needs no signature: a wrong place only gives a block that fails its check.

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};
use jumpjack_error::Result;

use crate::invalid;
use crate::tree::{BLOCK, Block, FAN_OUT};

/// For each block of the tree's lowest level: the offset of its first data block, and the lengths of all.
pub const RECORD: usize = 8 + 2 * FAN_OUT as usize;
/// Far beyond any file, and far from overflowing.
const MAX_OFFSET: u64 = 1 << 60;

#[derive(Clone, Copy)]
pub struct Place {
    pub offset: u64,
    /// At most a block's. One that is shorter is compressed.
    pub length: usize,
}

impl Place {
    pub fn whole(offset: u64) -> Self {
        Self {
            offset,
            length: BLOCK,
        }
    }

    pub fn end(self) -> u64 {
        self.offset + self.length as u64
    }
}

pub fn parse_record(record: &[u8; RECORD]) -> Result<Vec<Place>> {
    let (offset, lengths) = record.split_first_chunk().expect("it is longer");
    places(u64::from_le_bytes(*offset), lengths)
}

/// Those of blocks that follow each other from `offset`.
pub fn places(mut offset: u64, lengths: &[u8]) -> Result<Vec<Place>> {
    let place = |length: &[u8; 2]| {
        let length = u16::from_le_bytes(*length).into();
        if length > BLOCK || offset > MAX_OFFSET {
            return Err(invalid("the store's index is damaged"));
        }
        let place = Place { offset, length };
        offset = place.end();
        Ok(place)
    };
    lengths.as_chunks().0.iter().map(place).collect()
}

/// Blocks as a store holds them. Each is compressed by itself, so that it can be fetched by itself.
pub struct Packed {
    compressor: Compress,
    pub bytes: Vec<u8>,
    pub lengths: Vec<u8>,
}

impl Packed {
    pub fn new() -> Self {
        Self {
            compressor: Compress::new(Compression::default(), false),
            bytes: Vec::new(),
            lengths: Vec::new(),
        }
    }

    /// Adds a block, or the length 0.
    pub fn push(&mut self, block: Option<&Block>) {
        let mut smaller = [0; 2 * BLOCK];
        let stored = block.map_or(&[][..], |block| {
            self.compressor.reset();
            let status = self
                .compressor
                .compress(block, &mut smaller, FlushCompress::Finish);
            match (status, usize::try_from(self.compressor.total_out())) {
                (Ok(Status::StreamEnd), Ok(length @ ..BLOCK)) => &smaller[..length],
                _ => block,
            }
        });
        self.bytes.extend(stored);
        self.lengths.extend(&stored.len().to_le_bytes()[..2]);
    }
}

/// Damaged bytes give some other block, which then fails its check.
pub fn unpack(stored: &[u8], decompressor: &mut Decompress) -> Block {
    stored.try_into().unwrap_or_else(|_| {
        let mut block = [0; BLOCK];
        decompressor.reset(false);
        let _ = decompressor.decompress(stored, &mut block, FlushDecompress::Finish);
        block
    })
}
