//! Applying one tar to a draft.

use std::io::Read;

use jumpjack_error::{Context, Error, Result};
use libc::{S_IFDIR, S_IFLNK, S_IFMT};

use crate::attributes::{CAPABILITIES, inherit};
use crate::draft::Draft;
use crate::tar::{Entry, Reader, Rest};
use crate::tree::{Node, NodeId};
use crate::{MAKE_IT_AGAIN, damaged, quoted};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Linux's limit, less the NUL.
const MAX_PATH: usize = 4095;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It may hide what lower layers have, and its digest shows that it is whole.
    Layer,
    /// Every name is a file's, and only its end mark shows that it is whole.
    Plain,
}

pub fn apply(source: &mut dyn Read, role: Role, draft: &mut Draft) -> Result<()> {
    let (mut reader, mut is_empty) = (Reader::new(source, draft.skipped_bytes), true);
    draft.tree.begin_layer();
    while let Some(entry) = reader.next()? {
        let name = quoted(&entry.path);
        (add(entry, &mut reader, role, draft).context(|| name)).help(MAKE_IT_AGAIN)?;
        is_empty = false;
    }
    let rest = reader.drain()?;
    draft.skipped_bytes = reader.skipped;
    match role {
        // A file system begins with zeros, which read as the end of a tar.
        _ if is_empty && (role == Role::Plain || rest != Rest::Zeros) => {
            Err(Error::new("it is not a tar, or holds no file")
                .help("unpack a compressed ext4 file first, and give the result"))
        }
        Role::Plain if !reader.has_end_mark => Err(damaged(
            "it is not a whole tar: it is cut, and lacks the zeros that end one",
        )),
        Role::Plain if rest == Rest::AnotherTar => Err(Error::new("another tar follows its end")
            .help("join tars with `tar --concatenate`, not with cat")),
        _ => Ok(()),
    }
}

/// The folder and the last name of a path. That name is empty for the root itself.
fn split(path: &[u8]) -> Result<(Vec<u8>, &[u8])> {
    if path.len() > MAX_PATH {
        return Err(damaged(format!(
            "the path is longer than the limit of {MAX_PATH} bytes"
        )));
    }
    let mut names: Vec<_> = path
        .split(|&byte| byte == b'/')
        .filter(|name| !matches!(*name, b"" | b"."))
        .collect();
    if names.contains(&&b".."[..]) {
        return Err(damaged("a path with \"..\" could leave the image"));
    }
    let last = names.pop().unwrap_or_default();
    Ok((names.join(&b'/'), last))
}

fn add(entry: Entry, reader: &mut Reader, role: Role, draft: &mut Draft) -> Result<()> {
    let (mut new, (folder, name)) = (entry.node, split(&entry.path)?);
    draft.count_memory(entry.path.len())?;
    // The root's own entry is passed over: a private one would lock the guest's users out.
    if name.is_empty() {
        return (new.is(S_IFDIR).then_some(())).ok_or_else(|| damaged("the root must be a folder"));
    }
    let folder = draft.tree.folder(&folder)?;
    if let (Role::Layer, Some(hidden)) = (role, name.strip_prefix(WHITEOUT)) {
        match name {
            OPAQUE => draft.tree.make_opaque(folder),
            _ => draft.tree.hide(folder, hidden),
        }
        return Ok(());
    }
    let old = draft.tree.child(folder, name);
    let old_folder = old.filter(|&old| draft.tree.nodes[old].is(S_IFDIR));
    let node = match (new.mode & S_IFMT, old_folder) {
        (0, _) => restate(linked(&new.target, draft)?, new, draft)?,
        // A folder that is there already keeps what is in it.
        (S_IFDIR, Some(old)) => restate(old, new, draft)?,
        (S_IFLNK, _) if !(1..=MAX_PATH).contains(&new.target.len()) || new.target.contains(&0) => {
            return Err(damaged(format!(
                "a link's target has from 1 to {MAX_PATH} bytes, and no NUL"
            )));
        }
        _ => {
            for part in entry.parts {
                draft.append_to(&mut new.data, part, &mut *reader)?;
            }
            if role == Role::Layer {
                inherit(&mut new, &draft.tree.nodes[folder]);
            }
            draft.add(new)?
        }
    };
    draft.tree.name(folder, name, node)
}

/// Gives a node the owner, mode, time and attributes of a later entry for it.
fn restate(id: NodeId, mut new: Node, draft: &mut Draft) -> Result<NodeId> {
    let old = &mut draft.tree.nodes[id];
    // Most tars do not repeat a file's attributes for a hard link to it.
    if !old.is(S_IFDIR) {
        let mut kept = std::mem::take(&mut old.attributes);
        kept.retain(|name, _| name != CAPABILITIES || old.owner == new.owner);
        kept.append(&mut new.attributes);
        new.attributes = kept;
    }
    new.mode = Node::new(old.mode & S_IFMT | new.mode).mode;
    draft.check(&new)?;
    let old = &mut draft.tree.nodes[id];
    (old.mode, old.owner) = (new.mode, new.owner);
    (old.modified, old.attributes) = (new.modified, new.attributes);
    Ok(id)
}

fn linked(target: &[u8], draft: &Draft) -> Result<NodeId> {
    let (folder, name) = split(target)?;
    let node = draft
        .tree
        .find(&folder)?
        .and_then(|folder| draft.tree.child(folder, name));
    node.filter(|&node| !draft.tree.nodes[node].is(S_IFDIR))
        .ok_or_else(|| {
            damaged(format!(
                "it is a hard link to {}, which is no file of the image",
                quoted(target)
            ))
        })
}
