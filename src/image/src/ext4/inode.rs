//! Inodes.

use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFMT, S_IFREG, S_IFSOCK};

use super::INLINE;
use crate::blocks::put;
use crate::tree::Node;

pub const SIZE: usize = 256;
const USES_EXTENTS: u32 = 0x8_0000;
/// In the year 2446.
const LATEST_SECOND: u64 = (1 << 34) - (1 << 31) - 1;

/// What a node has been given in the file system.
pub struct Storage {
    pub links: u32,
    pub length: u64,
    /// Those of its extent tree and its attributes too.
    pub blocks: u64,
    /// The top of that tree.
    pub extents: Option<Vec<u8>>,
    pub attributes: Option<u32>,
}

pub fn type_in_listing(mode: u32) -> u8 {
    match mode & S_IFMT {
        S_IFREG => 1,
        S_IFDIR => 2,
        S_IFCHR => 3,
        S_IFBLK => 4,
        S_IFIFO => 5,
        S_IFSOCK => 6,
        _ => 7,
    }
}

pub fn write(inode: &mut [u8], node: &Node, storage: &Storage) {
    let ([user, group], sectors) = (node.owner, storage.blocks * 8);
    for (at, value) in [
        (0, node.mode),
        (2, user),
        (24, group),
        (26, storage.links),
        (120, user >> 16),
        (122, group >> 16),
        (128, 32),
    ] {
        put::<2>(inode, at, value);
    }
    // The seconds have a sign. An extra word has the nanoseconds, and how often to add 2^32.
    let seconds = node.modified.as_secs().min(LATEST_SECOND);
    let extra = (seconds + (1 << 31)) >> 32 | u64::from(node.modified.subsec_nanos()) << 2;
    for (at, extra_at) in [(8, 140), (12, 132), (16, 136)] {
        put::<4>(inode, at, seconds);
        put::<4>(inode, extra_at, extra);
    }
    put::<4>(inode, 4, storage.length);
    put::<4>(inode, 108, storage.length >> 32);
    put::<4>(inode, 28, sectors);
    put::<2>(inode, 116, sectors >> 32);
    put::<4>(inode, 104, storage.attributes.unwrap_or(0));

    let map = &mut inode[40..][..INLINE];
    if let Some(extents) = &storage.extents {
        map.copy_from_slice(extents);
        put::<4>(inode, 32, USES_EXTENTS);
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
