//! Completes a draft as an ext4 file system that is only ever read.
//!
//! With flexible groups and no spare superblocks, everything but the first few blocks may lie anywhere.
//! So the files stay where they are, and the folders, the bitmaps and the inodes follow them.

mod extents;
mod groups;
mod inode;
mod placement;
pub mod scratch;

use std::collections::HashMap;
use std::path::Path;

use jumpjack_error::Result;
use libc::{S_IFDIR, S_IFREG};
use sha2::{Digest, Sha256};

use crate::acl::Accounts;
use crate::blocks::{BLOCK, position, put};
use crate::draft::{Draft, Limits};
use crate::tree::{Data, Node, NodeId, ROOT, Tree};
use crate::{attributes, too_large};
use groups::Usage;
use inode::Storage;
pub use placement::Placement;
use placement::{Key, Placer};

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
    inode: u32,
    /// That of its first path.
    key: Key,
    parent: u32,
    links: u32,
}

/// The nodes, each folder's after it, and each node's place in that order.
fn number(tree: &Tree, mut placer: Option<&mut Placer>) -> Result<(Vec<Numbered>, Vec<usize>)> {
    let mut order = vec![Numbered {
        node: ROOT,
        inode: ROOT_INODE,
        key: Key::default(),
        parent: ROOT_INODE,
        links: 2,
    }];
    let (mut places, mut next, mut numbers) = (vec![0; tree.nodes.len()], 0, FIRST_INODE..);
    while let Some(&folder) = order.get(next) {
        for (name, child) in &tree.nodes[folder.node].children {
            let is_folder = u32::from(tree.nodes[child.node].is(S_IFDIR));
            if places[child.node] == 0 {
                places[child.node] = order.len();
                let key = folder.key.join(name);
                let placed = placer.as_mut().map(|it| it.inode(key));
                order.push(Numbered {
                    node: child.node,
                    inode: placed.or(numbers.next()).expect("the nodes have a limit"),
                    key,
                    parent: folder.inode,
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
    let (tree, accounts) = take_tree(&mut draft)?;
    let mut writer = Writer::new(draft, accounts, None);
    let inodes = writer.write_nodes(&tree)?;
    groups::write(&writer.draft, &inodes, writer.usage)
}

/// As [`finish`], but into the new file `path`, and with the files where `previous` has them.
pub fn finish_placed(mut source: Draft, previous: Placement, path: &Path) -> Result<Placement> {
    let (tree, accounts) = take_tree(&mut source)?;
    let draft = Draft::create(path, Limits::FOLDER)?;
    let mut writer = Writer::new(draft, accounts, Some((source, Placer::after(previous))));
    let inodes = writer.write_nodes(&tree)?;
    let (_, placer) = writer.moving.expect("it was given above");
    let placement;
    (placement, writer.draft.next_block) = placer.finish();
    groups::write(&writer.draft, &inodes, writer.usage).map(|()| placement)
}

fn take_tree(draft: &mut Draft) -> Result<(Tree, Accounts)> {
    // e2fsck wants it.
    if draft.tree.child(ROOT, b"lost+found").is_none() {
        let folder = draft.tree.add(Node::new(S_IFDIR | 0o700))?;
        draft.tree.name(ROOT, b"lost+found", folder)?;
    }
    let accounts = draft.accounts()?;
    Ok((std::mem::replace(&mut draft.tree, Tree::new(0)), accounts))
}

struct Writer {
    draft: Draft,
    /// If the files are not in `draft` yet: where they are, and what says where they go.
    moving: Option<(Draft, Placer)>,
    accounts: Accounts,
    usage: Usage,
    /// By their digest: where each is, and how many files share it.
    attribute_blocks: HashMap<[u8; 32], (u32, u32)>,
}

impl Writer {
    fn new(draft: Draft, accounts: Accounts, moving: Option<(Draft, Placer)>) -> Self {
        Self {
            draft,
            moving,
            accounts,
            usage: Usage::default(),
            attribute_blocks: HashMap::new(),
        }
    }

    /// Gives the table of inodes.
    fn write_nodes(&mut self, tree: &Tree) -> Result<Vec<u8>> {
        let (order, places) = number(tree, self.moving.as_mut().map(|it| &mut it.1))?;
        let last = order.iter().map(|it| it.inode).fold(FIRST_INODE, u32::max);
        let mut inodes = vec![0; last as usize * inode::SIZE];
        for numbered in &order {
            let (node, own, key) = (&tree.nodes[numbered.node], numbered.inode, numbered.key);
            let data = if node.is(S_IFDIR) {
                self.usage.folders.push(own);
                let dots = [(&b"."[..], own, S_IFDIR), (b"..", numbered.parent, S_IFDIR)];
                let children = node.children.iter().map(|(name, it)| {
                    let mode = tree.nodes[it.node].mode;
                    (&**name, order[places[it.node]].inode, mode)
                });
                &self.append(key, &listing(dots.into_iter().chain(children)))?
            } else if node.target.len() >= INLINE {
                &self.append(key, &node.target)?
            } else if let Some((source, placer)) = &mut self.moving
                && let count @ 1.. = node.data.extents.iter().map(|it| it.blocks).sum()
            {
                self.draft.next_block = placer.blocks(key, count);
                &self.draft.copy(source, &node.data)?
            } else {
                &node.data
            };
            let storage = self.store(node, data, numbered)?;
            let place = &mut inodes[(own as usize - 1) * inode::SIZE..];
            inode::write(place, node, &storage);
        }
        self.usage.folders.sort_unstable();
        for &(block, references) in self.attribute_blocks.values() {
            let at = position(block) + attributes::REFERENCES as u64;
            self.draft.write(&references.to_le_bytes(), at)?;
        }
        Ok(inodes)
    }

    fn store(&mut self, node: &Node, data: &Data, numbered: &Numbered) -> Result<Storage> {
        let Numbered { mut key, links, .. } = *numbered;
        let attributes = self.store_attributes(node)?;
        let mut blocks = u64::from(attributes.is_some());
        for extent in data.extents.iter().filter(|it| it.blocks > 0) {
            self.usage.blocks.push(extent.range());
            blocks += u64::from(extent.blocks);
        }
        let tree = || {
            extents::tree(&data.extents, |block| {
                blocks += 1;
                // No name is empty, so this is no file's key.
                key = key.join(b"");
                self.store_block(key, block)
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
        let digest: [u8; 32] = Sha256::digest(&bytes).into();
        let key = Key::default().join(b"/").join(&digest);
        let (block, references) = match self.attribute_blocks.get(&digest) {
            Some(&shared) => shared,
            None => (self.store_block(key, &bytes)?, 0),
        };
        (self.attribute_blocks).insert(digest, (block, references + 1));
        Ok(Some(block))
    }

    fn store_block(&mut self, key: Key, bytes: &[u8]) -> Result<u32> {
        let extent = self.append(key, bytes)?.extents[0];
        self.usage.blocks.push(extent.range());
        Ok(extent.first_block)
    }

    fn append(&mut self, key: Key, bytes: &[u8]) -> Result<Data> {
        if let Some((_, placer)) = &mut self.moving {
            let count = u32::try_from(bytes.len().div_ceil(BLOCK));
            self.draft.next_block = placer.blocks(key, count.expect("names have a limit"));
        }
        self.draft.append(bytes)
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
