//! Completes a draft as an ext4 file system that is only ever read.
//!
//! With flexible groups and no spare superblocks, everything but the first few blocks may lie anywhere.
//! So the files stay where they are, and the folders, the bitmaps and the inodes follow them.

mod extents;
mod groups;
mod inode;
pub mod scratch;

use std::collections::HashMap;

use jumpjack_error::Result;
use libc::{S_IFDIR, S_IFREG};
use sha2::{Digest, Sha256};

use crate::acl::Accounts;
use crate::blocks::{BLOCK, position, put};
use crate::draft::Draft;
use crate::tree::{Data, Node, NodeId, ROOT, Tree};
use crate::{attributes, too_large};
use groups::Usage;
use inode::Storage;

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
    let accounts = draft.accounts()?;
    let tree = std::mem::replace(&mut draft.tree, Tree::new(0));
    let (order, places) = number(&tree)?;
    let mut writer = Writer {
        draft,
        accounts,
        usage: Usage::default(),
        attribute_blocks: HashMap::new(),
    };
    let mut inodes = vec![0; (order.len() + FIRST_INODE as usize - 2) * inode::SIZE];
    for (place, numbered) in order.iter().enumerate() {
        let (node, own) = (&tree.nodes[numbered.node], number_at(place));
        let data = if node.is(S_IFDIR) {
            writer.usage.folders.push(own);
            let dots = [(&b"."[..], own, S_IFDIR), (b"..", numbered.parent, S_IFDIR)];
            let children = node.children.iter().map(|(name, it)| {
                let mode = tree.nodes[it.node].mode;
                (&**name, number_at(places[it.node]), mode)
            });
            &(writer.draft).append(&listing(dots.into_iter().chain(children)))?
        } else if node.target.len() >= INLINE {
            &writer.draft.append(&node.target)?
        } else {
            &node.data
        };
        let storage = writer.store(node, data, numbered.links)?;
        inode::write(
            &mut inodes[(own as usize - 1) * inode::SIZE..],
            node,
            &storage,
        );
    }
    for &(block, references) in writer.attribute_blocks.values() {
        let at = position(block) + attributes::REFERENCES as u64;
        writer.draft.write(&references.to_le_bytes(), at)?;
    }
    groups::write(&writer.draft, &inodes, writer.usage)
}

struct Writer {
    draft: Draft,
    accounts: Accounts,
    usage: Usage,
    /// By their digest: where each is, and how many files share it.
    attribute_blocks: HashMap<[u8; 32], (u32, u32)>,
}

impl Writer {
    fn store(&mut self, node: &Node, data: &Data, links: u32) -> Result<Storage> {
        let attributes = self.store_attributes(node)?;
        let mut blocks = u64::from(attributes.is_some());
        for extent in &data.extents {
            self.usage.blocks.push(extent.range());
            blocks += u64::from(extent.blocks);
        }
        let tree = || {
            extents::tree(&data.extents, |block| {
                blocks += 1;
                self.store_block(block)
            })
        };
        let extents = (node.is(S_IFREG) || data.length > 0)
            .then(tree)
            .transpose()?;
        Ok(Storage {
            // A folder with more folders than can be counted says 1.
            links: if links > MAX_HARD_LINKS { 1 } else { links },
            length: data.length.max(node.target.len() as u64),
            blocks,
            extents,
            attributes,
        })
    }

    fn store_attributes(&mut self, node: &Node) -> Result<Option<u32>> {
        let Some(bytes) = attributes::block(node, &self.accounts)? else {
            return Ok(None);
        };
        let digest = Sha256::digest(&bytes).into();
        let (block, references) = match self.attribute_blocks.get(&digest) {
            Some(&shared) => shared,
            None => (self.store_block(&bytes)?, 0),
        };
        (self.attribute_blocks).insert(digest, (block, references + 1));
        Ok(Some(block))
    }

    fn store_block(&mut self, bytes: &[u8]) -> Result<u32> {
        let extent = self.draft.append(bytes)?.extents[0];
        self.usage.blocks.push(extent.range());
        Ok(extent.first_block)
    }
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
