//! The image's names, as its layers change them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use jumpjack_error::Result;
use libc::{S_IFDIR, S_IFLNK, S_IFMT};

use crate::{damaged, quoted, too_large};

const MAX_NAME: usize = 255;
/// As in Linux.
const MAX_LINKS_FOLLOWED: usize = 40;
/// Of all paths together. It is far above any real image, and bounds the time that mazes of links take.
const MAX_STEPS: u64 = 200_000_000;

type Name = Box<[u8]>;
/// Extended attributes as Linux gives them, and the pax records that hold ACLs as text.
pub type Attributes = BTreeMap<Vec<u8>, Vec<u8>>;
pub type NodeId = usize;
pub const ROOT: NodeId = 0;

/// Where a file's bytes lie in the draft. What no extent has is a hole.
#[derive(Default)]
pub struct Data {
    pub length: u64,
    pub extents: Vec<Extent>,
}

#[derive(Clone, Copy)]
pub struct Extent {
    /// In the file, in blocks.
    pub offset: u32,
    pub first_block: u32,
    pub blocks: u32,
}

impl Extent {
    pub fn range(&self) -> Range<u32> {
        self.first_block..self.first_block + self.blocks
    }
}

#[derive(Default)]
pub struct Node {
    /// With the type.
    pub mode: u32,
    pub owner: [u32; 2],
    /// Since 1970.
    pub modified: Duration,
    pub attributes: Attributes,
    pub device: [u32; 2],
    pub data: Data,
    /// Of a symbolic link.
    pub target: Box<[u8]>,
    pub children: BTreeMap<Name, Child>,
    /// The layer in which all of its lower children were last hidden.
    made_opaque_in: u32,
}

#[derive(Clone, Copy)]
pub struct Child {
    pub node: NodeId,
    /// The last layer that had this name, or a name under it.
    layer: u32,
}

impl Node {
    pub fn new(mode: u32) -> Self {
        // Linux gives a link no other rights.
        let rights = if mode & S_IFMT == S_IFLNK { 0o777 } else { 0 };
        Self {
            mode: mode | rights,
            ..Self::default()
        }
    }

    pub fn is(&self, kind: u32) -> bool {
        self.mode & S_IFMT == kind
    }
}

pub struct Tree {
    pub nodes: Vec<Node>,
    /// Each entry and each folder that it implies counts, so this also bounds the memory.
    max_nodes: usize,
    layer: u32,
    steps: std::cell::Cell<u64>,
}

impl Tree {
    pub fn new(max_nodes: usize) -> Self {
        Self {
            nodes: vec![Node::new(S_IFDIR | 0o755)],
            max_nodes,
            layer: 0,
            steps: 0.into(),
        }
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// Follows `path` as Linux would with this tree as its root, so no link and no `..` leads out.
    /// Gives each name on the way, and the nodes of as many as exist.
    fn walk(&self, path: &[u8]) -> Result<(Vec<Name>, Vec<NodeId>)> {
        let (mut names, mut nodes, mut links) = (Vec::new(), vec![ROOT], 0);
        let mut ahead: Vec<&[u8]> = path.rsplit(|&byte| byte == b'/').collect();
        while let Some(name) = ahead.pop() {
            self.steps.set(self.steps.get() + 1);
            if links > MAX_LINKS_FOLLOWED || self.steps.get() > MAX_STEPS {
                return Err(damaged(format!(
                    "{} leads through too many links",
                    quoted(path)
                )));
            }
            let here = nodes.get(names.len()).map(|&node| &self.nodes[node]);
            let child = here
                .and_then(|here| here.children.get(name))
                .map(|child| child.node);
            match (name, child.map(|node| &self.nodes[node])) {
                (b"" | b".", _) => {}
                (b"..", _) => {
                    names.pop();
                    nodes.truncate(names.len() + 1);
                }
                (_, Some(link)) if link.is(S_IFLNK) => {
                    links += 1;
                    if link.target.starts_with(b"/") {
                        (names, nodes) = (Vec::new(), vec![ROOT]);
                    }
                    ahead.extend(link.target.rsplit(|&byte| byte == b'/'));
                }
                _ => {
                    names.push(name.into());
                    nodes.extend(child);
                }
            }
        }
        Ok((names, nodes))
    }

    pub fn find(&self, path: &[u8]) -> Result<Option<NodeId>> {
        let (names, nodes) = self.walk(path)?;
        Ok(nodes.get(names.len()).copied())
    }

    pub fn child(&self, folder: NodeId, name: &[u8]) -> Option<NodeId> {
        Some(self.nodes[folder].children.get(name)?.node)
    }

    /// The folder at `path`, made if need be.
    pub fn folder(&mut self, path: &[u8]) -> Result<NodeId> {
        let mut folder = ROOT;
        for name in self.walk(path)?.0 {
            let next = match self.child(folder, &name) {
                Some(node) if self.nodes[node].is(S_IFDIR) => node,
                Some(_) => return Err(damaged(format!("{} is not a folder", quoted(&name)))),
                None => self.add(Node::new(S_IFDIR | 0o755))?,
            };
            self.name(folder, &name, next)?;
            folder = next;
        }
        Ok(folder)
    }

    pub fn add(&mut self, node: Node) -> Result<NodeId> {
        if self.nodes.len() > self.max_nodes {
            return Err(too_large(format!(
                "it has more than the limit of {} files",
                self.max_nodes
            )));
        }
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    /// Replaces whatever had that name.
    pub fn name(&mut self, folder: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        if name.len() > MAX_NAME || name.contains(&0) {
            return Err(damaged(format!(
                "{} cannot be a name, which has at most {MAX_NAME} bytes and no NUL",
                quoted(name)
            )));
        }
        let child = Child {
            node,
            layer: self.layer,
        };
        self.nodes[folder].children.insert(name.into(), child);
        Ok(())
    }

    /// A whiteout. It hides only what lower layers have put there, wherever it stands in its own.
    pub fn hide(&mut self, folder: NodeId, name: &[u8]) {
        match self.nodes[folder].children.get(name) {
            Some(child) if child.layer == self.layer => self.make_opaque(child.node),
            _ => drop(self.nodes[folder].children.remove(name)),
        }
    }

    /// Hides all that lower layers have put in `folder`.
    pub fn make_opaque(&mut self, folder: NodeId) {
        let (layer, mut folders) = (self.layer, vec![folder]);
        while let Some(folder) = folders.pop() {
            let folder = &mut self.nodes[folder];
            if std::mem::replace(&mut folder.made_opaque_in, layer) != layer {
                folder.children.retain(|_, child| child.layer == layer);
                folders.extend(folder.children.values().map(|child| child.node));
            }
        }
    }
}
