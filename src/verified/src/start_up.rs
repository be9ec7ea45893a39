//! The start-up set: the blocks that a boot reads, which a store also has side by side in one file.
//!
//! That file has the set's part of the tree from the top down, then each block's stored length, and then
//! the blocks. A block that is zeros, or equal to an earlier one, has the length 0.

use jumpjack_error::Result;

use crate::index::{self, Place};
use crate::invalid;
use crate::tree::{BLOCK, Shape};

pub const EXTENSION: &str = "start";
/// 256 MiB. What a recording reads after that is left out.
pub const MAX_BLOCKS: usize = 1 << 16;

/// Ascending blocks, as a manifest has them.
pub fn encode(blocks: &[u32]) -> Vec<u32> {
    let mut end = 0;
    let pair = |run: &[u32]| {
        let (first, after) = (run[0], run[run.len() - 1] + 1);
        [first - std::mem::replace(&mut end, after), after - first]
    };
    blocks.chunk_by(|a, b| a + 1 == *b).flat_map(pair).collect()
}

pub fn decode(numbers: &[u32], shape: &Shape) -> Result<Vec<u32>> {
    let (mut blocks, mut end) = (Vec::new(), 0_u32);
    for pair in numbers.chunks(2) {
        let (first, count) = (
            end.saturating_add(pair[0]),
            pair.get(1).copied().unwrap_or(u32::MAX),
        );
        end = first.saturating_add(count);
        if end > shape.blocks() || blocks.len() + count as usize > MAX_BLOCKS {
            return Err(
                invalid("its start-up set is too large, or outside its disk")
                    .help("publish it again"),
            );
        }
        blocks.extend(first..end);
    }
    Ok(blocks)
}

/// What is in the file.
pub struct StartUp {
    /// Ascending, as the positions of the tree's levels are from the top down.
    pub nodes: Vec<u32>,
    pub blocks: Vec<u32>,
}

impl StartUp {
    pub fn of(blocks: Vec<u32>, shape: &Shape) -> Self {
        let above = |level: &Vec<u32>| (!level.is_empty()).then(|| shape.parents(level));
        let levels = std::iter::successors(Some(shape.parents(&blocks)), above);
        let mut nodes: Vec<_> = levels.flatten().collect();
        nodes.sort_unstable();
        Self { nodes, blocks }
    }

    pub fn place_of_node(&self, position: u32) -> Option<Place> {
        let number = self.nodes.binary_search(&position).ok()?;
        Some(Place::whole((number * BLOCK) as u64))
    }

    /// Where the lengths are.
    pub fn lengths(&self) -> std::ops::Range<u64> {
        let start = self.nodes.len() * BLOCK;
        start as u64..(start + 2 * self.blocks.len()) as u64
    }

    /// Those of its blocks, from the bytes that hold their lengths.
    pub fn places(&self, lengths: &[u8]) -> Result<Vec<Place>> {
        index::places(self.lengths().end, lengths)
    }
}
