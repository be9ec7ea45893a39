//! Completes a draft as an ext4 file system that is only ever read.
//!
//! With flexible groups and no spare superblocks, everything but the first two blocks may lie anywhere.
//! So the files stay where they are, and the folders, the bitmaps and the inodes follow them.

mod groups;
mod inode;

use jumpjack_error::Result;
use libc::S_IFDIR;

use crate::draft::{BLOCK, Draft};
use crate::too_large;
use crate::tree::{Data, Node, NodeId, ROOT, Tree};
use groups::Usage;

const ROOT_INODE: u32 = 2;
/// The lower numbers are reserved.
const FIRST_INODE: u32 = 11;
const MAX_HARD_LINKS: u32 = 65_000;
/// A shorter target of a link lies in its inode.
const INLINE: usize = 60;

/// A node that has a name in the end.
#[derive(Clone, Copy)]
struct Numbered {
    node: NodeId,
    parent: u32,
    links: u32,
}

fn number_at(place: usize) -> u32 {
    match u32::try_from(place).expect("the nodes have a limit") {
        0 => ROOT_INODE,
        place => FIRST_INODE - 1 + place,
    }
}

/// The nodes in the order of their inodes, and each node's place in that order.
fn number(tree: &Tree) -> Result<(Vec<Numbered>, Vec<usize>)> {
    let mut order = vec![Numbered {
        node: ROOT,
        parent: ROOT_INODE,
        links: 2,
    }];
    let (mut places, mut next) = (vec![0; tree.nodes.len()], 0);
    while let Some(&Numbered { node, .. }) = order.get(next) {
        for child in tree.nodes[node].children.values() {
            let is_folder = u32::from(tree.nodes[child.node].is(S_IFDIR));
            if places[child.node] == 0 {
                places[child.node] = order.len();
                order.push(Numbered {
                    node: child.node,
                    parent: number_at(next),
                    links: is_folder,
                });
            }
            order[next].links += is_folder;
            order[places[child.node]].links += 1;
            if order[places[child.node]].links > MAX_HARD_LINKS {
                return Err(too_large(format!(
                    "a file has more than the limit of {MAX_HARD_LINKS} names"
                )));
            }
        }
        next += 1;
    }
    Ok((order, places))
}

pub fn finish(mut draft: Draft) -> Result<()> {
    // e2fsck wants it.
    if draft.tree.child(ROOT, b"lost+found").is_none() {
        let folder = draft.tree.add(Node::new(S_IFDIR | 0o700))?;
        draft.tree.name(ROOT, b"lost+found", folder)?;
    }
    let tree = std::mem::replace(&mut draft.tree, Tree::new());
    let (order, places) = number(&tree)?;
    let mut usage = Usage::default();
    let mut inodes = vec![0; (order.len() + FIRST_INODE as usize - 2) * inode::SIZE];
    for (place, numbered) in order.iter().enumerate() {
        let (node, own) = (&tree.nodes[numbered.node], number_at(place));
        let mut keep = |bytes: &[u8]| draft.append(bytes, bytes.len() as u64);
        let data = if node.is(S_IFDIR) {
            usage.folders.push(own);
            let dots = [(&b"."[..], own, S_IFDIR), (b"..", numbered.parent, S_IFDIR)];
            let children = node.children.iter();
            let children = children.map(|(name, it)| {
                (
                    &**name,
                    number_at(places[it.node]),
                    tree.nodes[it.node].mode,
                )
            });
            keep(&listing(dots.into_iter().chain(children)))?
        } else if node.target.len() >= INLINE {
            keep(&node.target)?
        } else {
            node.data
        };
        let leaf = inode::leaf(data).map(|block| keep(&block)).transpose()?;
        usage.data.extend([data].into_iter().chain(leaf));
        let links = if numbered.links > MAX_HARD_LINKS {
            1
        } else {
            numbered.links
        };
        inode::write(
            &mut inodes[(own as usize - 1) * inode::SIZE..],
            node,
            links,
            data,
            leaf,
        );
    }
    groups::write(&draft, &inodes, &usage)
}

/// A folder's blocks, from each entry's name, inode and mode.
fn listing<'a>(entries: impl Iterator<Item = (&'a [u8], u32, u32)>) -> Vec<u8> {
    let (mut bytes, mut last) = (Vec::new(), 0);
    // The last entry of a block reaches to its end.
    let fill_block = |bytes: &mut Vec<u8>, last: usize| {
        let end = bytes.len().next_multiple_of(BLOCK);
        bytes.resize(end, 0);
        put::<2>(bytes, last + 4, (end - last) as u64);
    };
    for (name, inode, mode) in entries {
        let (start, length) = (bytes.len(), (8 + name.len()).next_multiple_of(4));
        if start % BLOCK + length > BLOCK {
            fill_block(&mut bytes, last);
        }
        last = bytes.len();
        bytes.resize(last + length, 0);
        put::<4>(&mut bytes, last, inode);
        put::<2>(&mut bytes, last + 4, length as u64);
        put::<1>(&mut bytes, last + 6, name.len() as u64);
        put::<1>(&mut bytes, last + 7, inode::type_in_listing(mode));
        bytes[last + 8..][..name.len()].copy_from_slice(name);
    }
    fill_block(&mut bytes, last);
    bytes
}

/// Stores the low `WIDTH` bytes of `value`.
fn put<const WIDTH: usize>(bytes: &mut [u8], at: usize, value: impl Into<u64>) {
    bytes[at..at + WIDTH].copy_from_slice(&value.into().to_le_bytes()[..WIDTH]);
}

impl Data {
    fn range(self) -> std::ops::Range<u32> {
        self.first_block..self.first_block + self.blocks()
    }
}
