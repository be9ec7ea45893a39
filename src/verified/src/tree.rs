//! The Merkle tree, in dm-verity's layout.
//!
//! A position numbers the data blocks and then the tree's, in the order of the tree's file.

use std::ops::Range;
use std::sync::LazyLock;

use sha2::{Digest, Sha256};

/// The size of a data block and of a block of the tree.
pub const BLOCK: usize = 4096;
/// The hashes in a block of the tree.
pub const FAN_OUT: u32 = 128;
/// It is fixed, so that equal blocks have equal hashes in all images.
const SALT: &[u8; 32] = b"jumpjack verified image format 1";

pub type Block = [u8; BLOCK];
pub type Hash = [u8; 32];

/// That of a block of zeros, which is stored nowhere.
pub static OF_ZEROS: LazyLock<Hash> = LazyLock::new(|| hash(&[0; BLOCK]));

pub fn hash(block: &Block) -> Hash {
    let digest = Sha256::new_with_prefix(SALT).chain_update(block);
    digest.finalize().into()
}

/// The bytes in so many blocks.
pub fn bytes(blocks: u32) -> u64 {
    u64::from(blocks) * BLOCK as u64
}

/// A block that is wanted, and the hash that it must have.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub position: u32,
    pub hash: Hash,
}

/// The positions of each level, from the data up to the one block at the top.
pub struct Shape(Vec<Range<u32>>);

impl Shape {
    /// For a size that a manifest allows.
    pub fn of(size: u64) -> Self {
        let blocks = u32::try_from(size.div_ceil(BLOCK as u64)).expect("the size has a limit");
        let above = |&count: &u32| (count > 1).then(|| count.div_ceil(FAN_OUT));
        let counts: Vec<_> = std::iter::successors(Some(blocks), above).collect();
        let mut end = counts.iter().sum();
        let nodes = counts[1..].iter().map(|count| {
            end -= count;
            end..end + count
        });
        Self(std::iter::once(0..blocks).chain(nodes).collect())
    }

    pub fn levels(&self) -> &[Range<u32>] {
        &self.0
    }

    /// Of data.
    pub fn blocks(&self) -> u32 {
        self.0[0].end
    }

    /// The block that holds the hash of `position`, and which of its hashes that is. The top has none.
    pub fn parent(&self, position: u32) -> Option<(u32, usize)> {
        let pair = self.0.windows(2).find(|it| it[0].contains(&position))?;
        let number = position - pair[0].start;
        Some((
            pair[1].start + number / FAN_OUT,
            (number % FAN_OUT) as usize,
        ))
    }

    /// Those of ascending positions on one level, each once.
    pub fn parents(&self, positions: &[u32]) -> Vec<u32> {
        let all = positions.iter().filter_map(|&it| self.parent(it));
        let mut parents: Vec<_> = all.map(|it| it.0).collect();
        parents.dedup();
        parents
    }

    /// Where a block of the tree is in its file.
    pub fn offset_in_file(&self, position: u32) -> u64 {
        bytes(1 + position - self.blocks())
    }

    /// The first block of that file, from which `veritysetup` learns all but the root hash.
    pub fn superblock(&self, root: &Hash) -> Block {
        let (version, size) = (1_u32.to_le_bytes(), 4096_u32.to_le_bytes());
        let fields: [(usize, &[u8]); 10] = [
            (0, b"verity"),
            (8, &version),
            // The kind of hashing: the salt comes first.
            (12, &version),
            // The UUID.
            (16, &root[..16]),
            (32, b"sha256"),
            (64, &size),
            (68, &size),
            (72, &self.blocks().to_le_bytes()),
            (80, &SALT.len().to_le_bytes()[..2]),
            (88, SALT),
        ];
        let mut block = [0; BLOCK];
        for (at, field) in fields {
            block[at..][..field.len()].copy_from_slice(field);
        }
        block
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_top_comes_first_and_every_block_leads_up_to_it() {
        let blocks = 128 * 128 + 1;
        let shape = Shape::of(bytes(blocks) - 1);
        let nodes = [3..132, 1..3, 0..1].map(|it| blocks + it.start..blocks + it.end);
        assert_eq!(shape.levels()[1..], nodes);
        assert_eq!(shape.parent(blocks - 1), Some((blocks + 131, 0)));
        assert_eq!(shape.parent(blocks + 130), Some((blocks + 1, 127)));
        assert_eq!(shape.parent(blocks), None);
    }
}
