//! Applying one tar to a draft.

use std::cell::Cell;
use std::io::{self, Read};

use jumpjack_error::{Context, Error, Result};
use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG};
use tar::{Archive, Entry, EntryType, Header};

use crate::draft::Draft;
use crate::tree::{Node, NodeId, ROOT};
use crate::{MAKE_IT_AGAIN, damaged, quoted, too_large};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Linux's limit, less the NUL.
const MAX_PATH: usize = 4095;
/// The tar reader holds an entry's long names and attributes in memory, however long they are.
const MAX_HEADERS_KIB: u64 = 1024;
/// For all headers and padding together.
const MAX_SKIPPED_GIB: u64 = 2;
/// For the names and the links' targets of a draft, which are held in memory.
const MAX_NAMES_MIB: usize = 256;

pub fn is_header(start: &[u8]) -> bool {
    start.get(..512).is_some_and(|block| {
        let (stored, mut fresh) = (
            Header::from_byte_slice(block),
            Header::from_byte_slice(block).clone(),
        );
        fresh.set_cksum();
        stored
            .cksum()
            .is_ok_and(|sum| fresh.cksum().is_ok_and(|right| sum == right))
    })
}

/// A reader that fails once it has given what it was last allowed.
struct Rationed<'a> {
    source: &'a mut dyn Read,
    left: &'a Cell<u64>,
    /// The zeros that are due after the last file's bytes. umoci leaves them out.
    padding: &'a Cell<usize>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = self.source.read(buffer)?;
        if count == 0 {
            count = self.padding.get().min(buffer.len());
            buffer[..count].fill(0);
        }
        self.padding.set(self.padding.get().saturating_sub(count));
        let left = self.left.get().checked_sub(count as u64).ok_or_else(|| {
            io::Error::other(format!(
                "more than the limit of {MAX_HEADERS_KIB} KiB lies between two files"
            ))
        })?;
        self.left.set(left);
        Ok(count)
    }
}

pub fn apply(source: &mut dyn Read, draft: &mut Draft) -> Result<()> {
    let unreadable = |error| damaged(format!("it is not a whole tar: {error}"));
    let left = &Cell::new(MAX_HEADERS_KIB << 10);
    let padding = &Cell::new(0);
    let mut archive = Archive::new(Rationed {
        source,
        left,
        padding,
    });
    draft.tree.begin_layer();
    for entry in archive.entries()? {
        let mut entry = entry.map_err(unreadable)?;
        count_skipped(draft, (MAX_HEADERS_KIB << 10) - left.get())?;
        let path = entry.path_bytes().into_owned();
        left.set(entry.size());
        add(&mut entry, &path, draft)
            .context(|| quoted(&path))
            .help(MAKE_IT_AGAIN)?;
        left.set(MAX_HEADERS_KIB << 10);
        padding.set((entry.size().wrapping_neg() % 512) as usize);
    }
    // A checksum comes after the tar's last blocks.
    left.set(64 << 20);
    let rest = io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(unreadable)?;
    count_skipped(draft, rest)
}

/// Such bytes take no room, but unpacking them takes time.
fn count_skipped(draft: &mut Draft, bytes: u64) -> Result<()> {
    draft.skipped_bytes += bytes;
    if draft.skipped_bytes > MAX_SKIPPED_GIB << 30 {
        return Err(too_large(format!(
            "it has more than the limit of {MAX_SKIPPED_GIB} GiB outside its files"
        )));
    }
    Ok(())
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

fn add(entry: &mut Entry<impl Read>, path: &[u8], draft: &mut Draft) -> Result<()> {
    let kind = entry.header().entry_type();
    // Neither a volume's label nor a header for the whole tar is a file.
    if kind.is_pax_global_extensions() || kind.as_byte() == b'V' {
        return count_name(draft, 0);
    }
    let (folder, name) = split(path)?;
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    count_name(draft, path.len() + target.len())?;
    let folder = draft.tree.folder(&folder)?;
    if name == OPAQUE {
        draft.tree.make_opaque(folder);
        return Ok(());
    }
    if let Some(hidden) = name.strip_prefix(WHITEOUT) {
        draft.tree.hide(folder, hidden);
        return Ok(());
    }
    let old = if name.is_empty() {
        Some(ROOT)
    } else {
        draft.tree.child(folder, name)
    };
    let old_folder = old.filter(|&old| draft.tree.nodes[old].is(S_IFDIR));
    let node = match (kind, old_folder) {
        (EntryType::Link, _) => linked(&target, draft)?,
        _ => match (read_node(entry, path, &target, draft)?, old_folder) {
            // A folder that is there already keeps what is in it.
            (new, Some(old)) if new.is(S_IFDIR) => {
                let kept = &mut draft.tree.nodes[old];
                (kept.mode, kept.owner, kept.modified) = (new.mode, new.owner, new.modified);
                old
            }
            (new, _) => draft.tree.add(new)?,
        },
    };
    match (name, node) {
        (b"", ROOT) => Ok(()),
        (b"", _) => Err(damaged("the root must be a folder")),
        _ => draft.tree.name(folder, name, node),
    }
}

/// Every entry counts for something, so that their number has a limit too.
fn count_name(draft: &mut Draft, bytes: usize) -> Result<()> {
    draft.name_bytes += bytes + 64;
    if draft.name_bytes > MAX_NAMES_MIB << 20 {
        return Err(too_large(format!(
            "its names take more than the limit of {MAX_NAMES_MIB} MiB"
        )));
    }
    Ok(())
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

fn read_node(
    entry: &mut Entry<impl Read>,
    path: &[u8],
    target: &[u8],
    draft: &mut Draft,
) -> Result<Node> {
    let header = entry.header().clone();
    let kind = match header.entry_type() {
        EntryType::Directory => S_IFDIR,
        // The oldest tars tell a folder by its name.
        EntryType::Regular if path.ends_with(b"/") => S_IFDIR,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => S_IFREG,
        EntryType::Symlink => S_IFLNK,
        EntryType::Char => S_IFCHR,
        EntryType::Block => S_IFBLK,
        EntryType::Fifo => S_IFIFO,
        other => {
            return Err(damaged(format!(
                "its type {:?} is not known",
                char::from(other.as_byte())
            )));
        }
    };
    let mut node = Node::new(kind | header.mode()? & 0o7777);
    // Some tools leave these blank.
    let number = |field: io::Result<u64>| field.ok().and_then(|it| it.try_into().ok()).unwrap_or(0);
    node.owner = [number(header.uid()), number(header.gid())];
    node.modified = number(header.mtime());
    match kind {
        S_IFREG => {
            let mut attributes = entry.pax_extensions()?.into_iter().flatten().flatten();
            if attributes.any(|it| it.key_bytes().starts_with(b"GNU.sparse.")) {
                return Err(Error::new("it is a sparse file in pax form")
                    .help("make the tar without --sparse, or with --format=gnu"));
            }
            let length = entry.size();
            node.data = draft.append(entry, length)?;
        }
        S_IFLNK if !(1..=MAX_PATH).contains(&target.len()) || target.contains(&0) => {
            return Err(damaged(format!(
                "a link's target has from 1 to {MAX_PATH} bytes, and no NUL"
            )));
        }
        S_IFLNK => (node.mode, node.target) = (S_IFLNK | 0o777, target.into()),
        S_IFCHR | S_IFBLK => {
            node.device =
                [header.device_major()?, header.device_minor()?].map(Option::unwrap_or_default)
        }
        _ => {}
    }
    Ok(node)
}
