//! An empty ext4 file system for one run's changes.
//!
//! Every run makes one, so it must cost far less than starting `mke2fs`. It has no journal and no
//! checksums, and all its tables lie at the start. A hole then reads as a bitmap in which all is free,
//! and only a few blocks have to be written.

use std::fs::File;
use std::io;
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::FileExt;

use libc::S_IFDIR;

use super::groups::{
    COMPATIBLE, DESCRIPTOR, DESCRIPTORS_IN_BLOCK, GROUP, Geometry, INODES_IN_BLOCK, superblock,
};
use super::inode::{self, Storage};
use super::{FIRST_INODE, ROOT_INODE, extents, listing};
use crate::blocks::{BLOCK, position, put};
use crate::tree::{Extent, Node};

/// The sizes that one can have, in MiB.
pub const SIZES_MIB: RangeInclusive<u32> = 16..=1 << 20;
/// The folders at its top: the two that overlayfs needs, and the one that e2fsck does.
const FOLDERS: [&str; 3] = ["upper", "work", "lost+found"];
const USED_INODES: u32 = FIRST_INODE - 1 + 3;
const BLOCKS_IN_MIB: u32 = 256;
/// Large folders get a hashed index.
const FOLDER_INDEX: u32 = 0x20;

/// Makes the empty `file` a file system of `mib`, which is among [`SIZES_MIB`].
pub fn format(file: &File, mib: u32) -> io::Result<()> {
    assert!(SIZES_MIB.contains(&mib), "the caller checks the size");
    let geometry = geometry(mib * BLOCKS_IN_MIB);
    let (groups, blocks) = (geometry.groups, geometry.blocks);
    let [block_maps, inode_maps, table] = geometry.parts();
    let (listings, inodes) = folders(geometry.tables.end)?;
    let used = geometry.tables.end + 4;

    let mut start = vec![0; geometry.tables.start as usize * BLOCK];
    for (group, descriptor) in (0..groups).zip(start[BLOCK..].chunks_mut(DESCRIPTOR)) {
        let first = group * GROUP;
        let free = (blocks.min(first + GROUP)).saturating_sub(used.max(first));
        let [inodes, folders] = if group == 0 { [USED_INODES, 4] } else { [0, 0] };
        let counts = [free, geometry.inodes_in_group - inodes, folders];
        geometry.describe(group, descriptor, counts);
    }
    let free_inodes = groups * geometry.inodes_in_group - USED_INODES;
    let top = &mut start[1024..];
    superblock(top, &geometry, [blocks - used, free_inodes]);
    put::<4>(top, 0x5c, COMPATIBLE | FOLDER_INDEX);
    // The index hashes with half MD4, and 2^4 groups make a flexible one.
    put::<1>(top, 0xfc, 1_u8);
    put::<1>(top, 0x174, 4_u8);

    file.set_len(position(blocks))?;
    file.write_all_at(&start, 0)?;
    file.write_all_at(&inodes, position(table))?;
    file.write_all_at(&listings, position(geometry.tables.end))?;
    // Bits that stand for nothing are set too.
    set_bits(file, block_maps, 0..used)?;
    set_bits(file, block_maps, blocks..groups * GROUP)?;
    set_bits(file, inode_maps, 0..USED_INODES)?;
    set_bits(file, inode_maps, geometry.inodes_in_group..GROUP)
}

/// There is an inode for each block. A group's bitmap of inodes is then full, and needs no padding.
fn geometry(blocks: u32) -> Geometry {
    let (groups, inodes_in_group) = (blocks.div_ceil(GROUP), blocks.min(GROUP));
    let start = 1 + groups.div_ceil(DESCRIPTORS_IN_BLOCK);
    Geometry {
        groups,
        inodes_in_group,
        tables: start..start + groups * (2 + inodes_in_group / INODES_IN_BLOCK),
        blocks,
    }
}

/// The blocks of the top folder and those in it, which lie from `first_block` on, and their inodes.
fn folders(first_block: u32) -> io::Result<(Vec<u8>, Vec<u8>)> {
    let (mut listings, mut inodes) = (Vec::new(), vec![0; USED_INODES as usize * inode::SIZE]);
    let numbers = [ROOT_INODE].into_iter().chain(FIRST_INODE..=USED_INODES);
    for (number, first_block) in numbers.zip(first_block..) {
        let names = if number == ROOT_INODE {
            &FOLDERS[..]
        } else {
            &[]
        };
        let entries = [(".", number), ("..", ROOT_INODE)].into_iter();
        let entries = entries.chain(names.iter().copied().zip(FIRST_INODE..));
        listings.extend(listing(
            entries.map(|(name, it)| (name.as_bytes(), it, S_IFDIR)),
        ));
        let extent = Extent {
            offset: 0,
            first_block,
            blocks: 1,
        };
        let tree = extents::tree(&[extent], |_| unreachable!("one extent fits in the inode"));
        let storage = Storage {
            links: if number == ROOT_INODE { 5 } else { 2 },
            length: BLOCK as u64,
            blocks: 1,
            extents: Some(tree.map_err(io::Error::other)?),
            attributes: None,
        };
        let place = &mut inodes[(number as usize - 1) * inode::SIZE..];
        inode::write(place, &Node::new(S_IFDIR | 0o755), &storage);
    }
    Ok((listings, inodes))
}

/// In the bitmaps that begin at block `maps`. No two ranges may share a byte.
fn set_bits(file: &File, maps: u32, bits: Range<u32>) -> io::Result<()> {
    let first = bits.start / 8;
    let mut bytes = vec![0xff_u8; (bits.end.div_ceil(8) - first) as usize];
    if let Some(last) = bytes.last_mut() {
        *last >>= bits.end.wrapping_neg() % 8;
        bytes[0] &= 0xff << (bits.start % 8);
    }
    file.write_all_at(&bytes, position(maps) + u64::from(first))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn e2fsck_finds_no_fault_at_any_size_and_little_is_written() {
        for mib in [16, 127, 128, 129, 2047, 16 << 10, (16 << 10) + 1, 1 << 20] {
            let disk = tempfile::NamedTempFile::new().unwrap();
            format(disk.as_file(), mib).unwrap();
            let status = disk.as_file().metadata().unwrap();
            assert_eq!(status.len(), u64::from(mib) << 20);
            assert!(
                status.blocks() * 512 < (64 << 10) + status.len() / 100_000,
                "{mib}"
            );
            // Reading the inodes of the largest would take minutes.
            if mib < 1 << 20 {
                let mut e2fsck = Command::new("e2fsck");
                e2fsck.env("PATH", "/usr/sbin:/sbin:/usr/bin").arg("-fn");
                let output = e2fsck.arg(disk.path()).output().unwrap();
                let text = String::from_utf8_lossy(&output.stdout);
                assert!(
                    output.status.success() && !text.contains("? no"),
                    "{mib}: {text}"
                );
            }
        }
    }
}
