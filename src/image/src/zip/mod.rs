//! Reading a Lambda deployment package into a draft.
//!
//! A fault of the zip has the kind `Invalid`, and its text may go to whoever sent the zip.

mod contents;
mod entry;
mod index;
mod names;
mod source;

use std::fmt::Display;
use std::fs::File;
use std::io::Read;

use contents::Contents;
use entry::Entry;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use libc::{S_IFDIR, S_IFLNK, S_IFMT};
use source::Source;

use crate::draft::Draft;
use crate::quoted;
use crate::tree::{Node, NodeId, ROOT, Tree};

/// Each takes a block of the disk and some memory, however small it is in the zip.
const MAX_FILES: usize = 200_000;
const FOLDER: u32 = S_IFDIR | 0o755;
const FIRST_ENTRY: &[u8] = b"PK\x03\x04";
const ZIP_AGAIN: &str = "make the zip again";

/// Whether a file that begins with `start` is a zip. One with no entry begins with its end mark.
pub fn is_start(start: &[u8]) -> bool {
    start.starts_with(FIRST_ENTRY) || start.starts_with(b"PK\x05\x06")
}

pub fn read(zip: &File, draft: &mut Draft) -> Result<()> {
    let source = Source::new(zip)?;
    for entry in index::read(source)? {
        add(&entry, source, draft).context(|| quoted(&entry.path))?;
    }
    // The usual one is private, and would stop a function that walks through its own files.
    if draft.tree.child(ROOT, b"lost+found").is_none() {
        let folder = draft.tree.add(Node::new(FOLDER))?;
        draft.tree.name(ROOT, b"lost+found", folder)?;
    }
    Ok(())
}

/// Of two files with one name the later stays, as with `unzip -o`.
fn add(entry: &Entry, source: Source, draft: &mut Draft) -> Result<()> {
    let mut node = Node::new(entry.mode);
    node.modified = entry.modified;
    let mut contents = Contents::new(entry, source);
    match entry.mode & S_IFMT {
        S_IFLNK => node.target = target(&mut contents, entry.length)?,
        _ if entry.length == 0 => {}
        _ => {
            node.data.length = entry.length;
            (draft.append_to(&mut node.data, 0..entry.length, &mut contents)).help(ZIP_AGAIN)?;
        }
    }
    contents.finish().help(ZIP_AGAIN)?;

    let (tree, mut names) = (&mut draft.tree, names::split(&entry.path));
    if node.is(S_IFDIR) {
        let folder = folder(tree, names)?;
        tree.nodes[folder].modified = entry.modified;
        return Ok(());
    }
    let name = (names.next_back()).ok_or_else(|| damaged("a file needs a name"))?;
    let folder = folder(tree, names)?;
    if (tree.child(folder, name)).is_some_and(|old| tree.nodes[old].is(S_IFDIR)) {
        return Err(damaged("the zip also has a folder of that name"));
    }
    insert(tree, folder, name, node).map(drop)
}

fn target(contents: &mut Contents, length: u64) -> Result<Box<[u8]>> {
    let mut target = Vec::new();
    (contents.take(length).read_to_end(&mut target)).help(ZIP_AGAIN)?;
    if target.contains(&0) {
        return Err(damaged("a link's target cannot have a NUL"));
    }
    Ok(target.into())
}

/// It is made if need be. No link is followed, so a path costs no more time than its length.
fn folder<'a>(tree: &mut Tree, mut names: impl Iterator<Item = &'a [u8]>) -> Result<NodeId> {
    names.try_fold(ROOT, |folder, name| match tree.child(folder, name) {
        Some(node) if tree.nodes[node].is(S_IFDIR) => Ok(node),
        Some(_) => Err(damaged(format!(
            "{} is a file or a link in the zip, and not a folder",
            quoted(name)
        ))),
        None => insert(tree, folder, name, Node::new(FOLDER)),
    })
}

fn insert(tree: &mut Tree, folder: NodeId, name: &[u8], node: Node) -> Result<NodeId> {
    if tree.nodes.len() > MAX_FILES {
        return Err(too_many_files());
    }
    let node = tree.add(node)?;
    tree.name(folder, name, node).map(|()| node)
}

fn refused(why: impl Display, help: &str) -> Error {
    Error::new(why).with_kind(ErrorKind::Invalid).help(help)
}

fn damaged(how: impl Display) -> Error {
    refused(how, ZIP_AGAIN)
}

fn too_large(what: impl Display) -> Error {
    refused(what, "leave files out of the zip, or use a container image")
}

fn too_many_files() -> Error {
    too_large(format!(
        "the zip has more than the limit of {MAX_FILES} files and folders"
    ))
}
