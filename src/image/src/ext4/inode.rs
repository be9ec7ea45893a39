//! Inodes and their extents.

use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFMT, S_IFREG};

use super::{INLINE, put};
use crate::draft::BLOCK;
use crate::tree::{Data, Node};

pub const SIZE: usize = 256;
const USES_EXTENTS: u32 = 0x8_0000;
const LONGEST_EXTENT: u32 = 32_768;
/// Of an extent, an index entry, and the header before them.
const RECORD: usize = 12;
const EXTENTS_IN_INODE: u32 = 4;

pub fn type_in_listing(mode: u32) -> u8 {
    match mode & S_IFMT {
        S_IFREG => 1,
        S_IFDIR => 2,
        S_IFCHR => 3,
        S_IFBLK => 4,
        S_IFIFO => 5,
        _ => 7,
    }
}

fn header(node: &mut [u8], entries: u32, depth: u16) {
    let room = node.len() / RECORD - 1;
    put::<2>(node, 0, 0xf30a_u16);
    put::<2>(node, 2, entries);
    put::<2>(node, 4, room as u64);
    put::<2>(node, 6, depth);
}

fn extents(node: &mut [u8], data: Data) {
    header(node, data.blocks().div_ceil(LONGEST_EXTENT), 0);
    let offsets = (0..data.blocks()).step_by(LONGEST_EXTENT as usize);
    for (record, offset) in node.chunks_mut(RECORD).skip(1).zip(offsets) {
        put::<4>(record, 0, offset);
        put::<2>(record, 4, LONGEST_EXTENT.min(data.blocks() - offset));
        put::<4>(record, 8, data.first_block + offset);
    }
}

/// A block of extents, for a file that has too many for its inode. One is enough for 42 GiB.
pub fn leaf(data: Data) -> Option<Vec<u8>> {
    (data.blocks() > EXTENTS_IN_INODE * LONGEST_EXTENT).then(|| {
        let mut block = vec![0; BLOCK];
        extents(&mut block, data);
        block
    })
}

pub fn write(inode: &mut [u8], node: &Node, links: u32, data: Data, leaf: Option<Data>) {
    let ([user, group], length) = (node.owner, data.length.max(node.target.len() as u64));
    let sectors = (data.blocks() + u32::from(leaf.is_some())) * 8;
    let has_extents = node.is(S_IFREG) || data.length > 0;
    for (at, value) in [
        (0, node.mode),
        (2, user),
        (24, group),
        (26, links),
        (120, user >> 16),
        (122, group >> 16),
        (128, 32),
    ] {
        put::<2>(inode, at, value);
    }
    let flags = if has_extents { USES_EXTENTS } else { 0 };
    // The seconds have a sign, and an extra word adds 2^32 to them.
    let (time, epoch) = (node.modified, node.modified >> 31);
    for (at, value) in [
        (8, time),
        (12, time),
        (16, time),
        (28, sectors),
        (32, flags),
        (132, epoch),
        (136, epoch),
        (140, epoch),
    ] {
        put::<4>(inode, at, value);
    }
    put::<4>(inode, 4, length);
    put::<4>(inode, 108, length >> 32);

    let map = &mut inode[40..][..INLINE];
    if let Some(leaf) = leaf {
        header(map, 1, 1);
        put::<4>(map, RECORD + 4, leaf.first_block);
    } else if has_extents {
        extents(map, data);
    } else if node.is(S_IFLNK) {
        map[..node.target.len()].copy_from_slice(&node.target);
    } else {
        let [major, minor] = node.device;
        put::<4>(
            map,
            4,
            minor & 0xff | (major & 0xfff) << 8 | minor >> 8 << 20,
        );
    }
}
