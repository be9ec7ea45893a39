//! The superblock, and each group's descriptor, bitmaps and inodes.

use std::ops::Range;

use jumpjack_error::Result;
use rustix::fs::{FallocateFlags, fallocate};

use super::{FIRST_INODE, inode};
use crate::blocks::{BLOCK, position, put};
use crate::draft::{Draft, RESERVED_BLOCKS};

/// As many as a bitmap has bits.
pub const GROUP: u32 = 32_768;
pub const INODES_IN_BLOCK: u32 = 16;
pub const DESCRIPTORS_IN_BLOCK: u32 = 128;
pub const DESCRIPTOR: usize = 32;
/// Extended attributes, and no spare superblocks.
pub const COMPATIBLE: u32 = 0x8 | 0x200;
/// Types in listings, extents, and flexible groups.
const INCOMPATIBLE: u32 = 0x2 | 0x40 | 0x200;
/// Sparse superblocks, large and huge files, folders with any number of folders, and large inodes.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x20 | 0x40;

#[derive(Default)]
pub struct Usage {
    pub blocks: Vec<Range<u32>>,
    /// Their inodes, in ascending order.
    pub folders: Vec<u32>,
}

/// After the data come the groups' bitmaps of blocks, then those of inodes, and then the inodes.
pub struct Geometry {
    pub groups: u32,
    pub inodes_in_group: u32,
    pub tables: Range<u32>,
    pub blocks: u32,
}

impl Geometry {
    fn new(data_end: u32, inodes: u32) -> Self {
        let with = |groups: u32| {
            let inodes_in_group = inodes.div_ceil(groups).next_multiple_of(INODES_IN_BLOCK);
            let end = data_end + groups * (2 + inodes_in_group / INODES_IN_BLOCK);
            let blocks = end.max((groups - 1) * GROUP + 64);
            let fits = inodes_in_group <= GROUP && end <= groups * GROUP;
            fits.then_some(Self {
                groups,
                inodes_in_group,
                tables: data_end..end,
                blocks,
            })
        };
        let most = (RESERVED_BLOCKS - 1) * DESCRIPTORS_IN_BLOCK;
        (1..=most)
            .find_map(with)
            .expect("the limits on bytes and files leave room")
    }

    /// The first block of the bitmaps of blocks, of those of inodes, and of the inodes.
    pub fn parts(&self) -> [u32; 3] {
        [0, 1, 2].map(|part| self.tables.start + part * self.groups)
    }

    /// Fills in the descriptor of `group`, from its free blocks and inodes and its folders.
    pub fn describe(&self, group: u32, descriptor: &mut [u8], counts: [u32; 3]) {
        let [block_maps, inode_maps, table] = self.parts();
        put::<4>(descriptor, 0, block_maps + group);
        put::<4>(descriptor, 4, inode_maps + group);
        put::<4>(
            descriptor,
            8,
            table + group * (self.inodes_in_group / INODES_IN_BLOCK),
        );
        for (at, count) in [12, 14, 16].into_iter().zip(counts) {
            put::<2>(descriptor, at, count);
        }
    }
}

struct Bitmap(Vec<u8>);

impl Bitmap {
    fn new(groups: u32) -> Self {
        Self(vec![0; groups as usize * BLOCK])
    }

    fn set(&mut self, bits: Range<u32>) {
        bits.for_each(|bit| self.0[bit as usize / 8] |= 1 << (bit % 8));
    }

    fn free_in(&self, group: u32) -> u32 {
        self.0[group as usize * BLOCK..][..BLOCK]
            .iter()
            .map(|byte| byte.count_zeros())
            .sum()
    }
}

pub fn write(draft: &Draft, inodes: &[u8], usage: Usage) -> Result<()> {
    let count = u32::try_from(inodes.len() / inode::SIZE).expect("the nodes have a limit");
    let geometry = Geometry::new(draft.next_block, count);
    let Geometry {
        groups,
        inodes_in_group,
        blocks,
        ..
    } = geometry;
    let [block_maps, inode_maps, table] = geometry.parts();

    let (mut used, first_blocks) = (usage.blocks, 1 + groups.div_ceil(DESCRIPTORS_IN_BLOCK));
    used.extend([0..first_blocks, geometry.tables.clone()]);
    used.sort_by_key(|range| range.start);
    erase_gaps(draft, &used)?;
    let (mut block_map, mut inode_map) = (Bitmap::new(groups), Bitmap::new(groups));
    used.into_iter().for_each(|range| block_map.set(range));
    // Bits that stand for nothing are set.
    block_map.set(blocks..groups * GROUP);

    let mut start = vec![0; first_blocks as usize * BLOCK];
    for (group, descriptor) in (0..groups).zip(start[BLOCK..].chunks_mut(DESCRIPTOR)) {
        let (first, bits) = (group * inodes_in_group, group * GROUP);
        for index in first..count.min(first + inodes_in_group) {
            // An inode in use has a mode, unless it is reserved.
            if index < FIRST_INODE - 1 || inodes[index as usize * inode::SIZE + 1] != 0 {
                inode_map.set(bits + index - first..bits + index - first + 1);
            }
        }
        inode_map.set(bits + inodes_in_group..bits + GROUP);
        let folders_up_to = |last| usage.folders.partition_point(|&inode| inode <= last);
        let folders = folders_up_to(first + inodes_in_group) - folders_up_to(first);
        let folders = u32::try_from(folders).expect("a group has few");
        let counts = [block_map.free_in(group), inode_map.free_in(group), folders];
        geometry.describe(group, descriptor, counts);
    }
    let free =
        [&block_map, &inode_map].map(|map| (0..groups).map(|group| map.free_in(group)).sum());
    superblock(&mut start[1024..], &geometry, free);
    for (bytes, block) in [
        (&start[..], 0),
        (&block_map.0, block_maps),
        (&inode_map.0, inode_maps),
        (inodes, table),
    ] {
        draft.write(bytes, position(block))?;
    }
    draft.file.set_len(position(blocks))?;
    Ok(draft.file.sync_all()?)
}

/// What a later layer has removed may be a secret, and takes room.
fn erase_gaps(draft: &Draft, used: &[Range<u32>]) -> Result<()> {
    for gap in used
        .windows(2)
        .map(|pair| pair[0].end..pair[1].start)
        .filter(|gap| !gap.is_empty())
    {
        let (start, end) = (position(gap.start), position(gap.end));
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if fallocate(&draft.file, hole, start, end - start).is_err() {
            gap.into_iter()
                .try_for_each(|block| draft.write(&[0; BLOCK], position(block)))?;
        }
    }
    Ok(())
}

pub fn superblock(bytes: &mut [u8], geometry: &Geometry, [free_blocks, free_inodes]: [u32; 2]) {
    const SIZE_SHIFT: u32 = 2;
    let words = [
        (0x00, geometry.groups * geometry.inodes_in_group),
        (0x04, geometry.blocks),
        (0x0c, free_blocks),
        (0x10, free_inodes),
        // Of a block and of a cluster, from 1 KiB.
        (0x18, SIZE_SHIFT),
        (0x1c, SIZE_SHIFT),
        (0x20, GROUP),
        (0x24, GROUP),
        (0x28, geometry.inodes_in_group),
        // The revision.
        (0x4c, 1),
        (0x54, FIRST_INODE),
        (0x5c, COMPATIBLE),
        (0x60, INCOMPATIBLE),
        (0x64, READ_ONLY_COMPATIBLE),
        // Names are hashed as signed bytes. Without a choice, Linux would want to record one.
        (0x160, 1),
    ];
    words
        .into_iter()
        .for_each(|(at, value)| put::<4>(bytes, at, value));
    // No limit on mounts, the magic, a clean state, and going on after an error.
    for (at, value) in [(0x36, 0xffff_u16), (0x38, 0xef53), (0x3a, 1), (0x3c, 1)] {
        put::<2>(bytes, at, value);
    }
    put::<2>(bytes, 0x58, inode::SIZE as u64);
}
