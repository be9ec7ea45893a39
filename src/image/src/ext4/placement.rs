//! Keeping each file's blocks and inode where an earlier version had them, so that few blocks differ.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::FIRST_INODE;
use crate::draft::RESERVED_BLOCKS;

/// The room that is left before the inodes, in blocks. It is zeros, which no store or cache holds.
const HEADROOM: Range<u32> = 256..65_536;

/// Stands for a path, or for a part of what is at one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key(u64);

impl Key {
    pub fn join(self, name: &[u8]) -> Self {
        let digest = Sha256::new_with_prefix(self.0.to_le_bytes()).chain_update(name);
        let start = digest.finalize()[..8].try_into();
        Self(u64::from_le_bytes(start.expect("a digest is longer")))
    }
}

/// Where one version of an image has its files. Nothing checks it, so keep it where nobody can change it.
#[derive(Default, Serialize, Deserialize)]
pub struct Placement {
    inodes: BTreeMap<Key, u32>,
    blocks: BTreeMap<Key, Range<u32>>,
    /// The first block of the bitmaps and inodes.
    tables: u32,
}

/// What is new gets only room that the old version left free, so one pass is enough.
pub struct Placer {
    old: Placement,
    new: Placement,
    /// The length and the start of each.
    gaps: BTreeSet<(u32, u32)>,
    end: u32,
    taken_inodes: BTreeSet<u32>,
    next_inode: u32,
}

impl Placer {
    pub fn after(old: Placement) -> Self {
        let mut used: Vec<_> = old.blocks.values().collect();
        used.sort_by_key(|range| range.start);
        let (mut gaps, mut end) = (BTreeSet::new(), RESERVED_BLOCKS);
        for range in used {
            gaps.extend((range.start > end).then(|| (range.start - end, end)));
            end = range.end;
        }
        Self {
            taken_inodes: old.inodes.values().copied().collect(),
            next_inode: FIRST_INODE,
            new: Placement::default(),
            old,
            gaps,
            end,
        }
    }

    pub fn inode(&mut self, key: Key) -> u32 {
        let number = self.old.inodes.remove(&key).unwrap_or_else(|| {
            let mut numbers = self.next_inode..;
            let free = numbers.find(|it| !self.taken_inodes.contains(it));
            self.next_inode = numbers.start;
            free.expect("the nodes have a limit")
        });
        self.new.inodes.insert(key, number);
        number
    }

    /// The first of `count` blocks in a row.
    pub fn blocks(&mut self, key: Key, count: u32) -> u32 {
        let kept = self.old.blocks.remove(&key);
        let start = match kept.filter(|it| it.end - it.start >= count) {
            Some(range) => range.start,
            None => self.allocate(count),
        };
        self.new.blocks.insert(key, start..start + count);
        start
    }

    fn allocate(&mut self, count: u32) -> u32 {
        let Some(&(length, start)) = self.gaps.range((count, 0)..).next() else {
            self.end += count;
            return self.end - count;
        };
        self.gaps.remove(&(length, start));
        (self.gaps).extend((length > count).then_some((length - count, start + count)));
        start
    }

    /// Also gives the first block for the tables.
    pub fn finish(mut self) -> (Placement, u32) {
        let ends = self.new.blocks.values().map(|range| range.end);
        let end = ends.max().unwrap_or(RESERVED_BLOCKS);
        let tables = match self.old.tables {
            old if old >= end => old,
            _ => end + (end / 32).clamp(HEADROOM.start, HEADROOM.end),
        };
        self.new.tables = tables;
        (self.new, tables)
    }
}
