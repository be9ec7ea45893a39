//! Reading a tar as containerd does, so that a guest gets the tree that a scanner has seen.
//!
//! The `tar` crate would give another: it ends a pax value at a line feed, knows no sparse file in pax
//! form, and takes a cut for the end.

mod header;
mod pax;
mod sparse;

use std::fmt::Display;
use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use header::Header;
use jumpjack_error::{Context, Error, Result};
use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG};
use pax::Records;

use crate::attributes;
use crate::holes::is_zero;
use crate::tree::{Attributes, Node};
use crate::{damaged, quoted, too_large};

/// For an entry's long names and records, which are held in memory.
const MAX_HEADERS_KIB: u64 = 1024;
/// For all that is in no file. Such bytes take no room, but unpacking them takes time.
const MAX_SKIPPED_GIB: u64 = 2;
const BLOCK: u64 = header::SIZE as u64;

pub fn is_header(start: &[u8]) -> bool {
    (start.first_chunk()).is_some_and(|&block| Header(block).has_right_checksum())
}

pub struct Entry {
    pub path: Vec<u8>,
    /// With a file's length, but none of its bytes. A hard link has no type, and a target.
    pub node: Node,
    /// The parts of a file that are no holes. The reader gives their bytes next.
    pub parts: Vec<Range<u64>>,
}

pub struct Reader<'a> {
    source: &'a mut dyn Read,
    /// Of the last entry's bytes, and of the zeros after them.
    unread: u64,
    padding: u64,
    /// It begins with what earlier tars of the image have skipped.
    pub skipped: u64,
    /// Whether the block of zeros that ends a tar has been read.
    pub has_end_mark: bool,
}

/// What follows the end of a tar.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rest {
    Zeros,
    Junk,
    AnotherTar,
}

/// What the headers before an entry's own say of it.
#[derive(Default)]
struct Extensions {
    records: Records,
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
}

fn unreadable(cause: impl Display) -> Error {
    damaged(format!("it is not a whole tar: {cause}"))
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a mut dyn Read, skipped: u64) -> Self {
        Self {
            source,
            unread: 0,
            padding: 0,
            skipped,
            has_end_mark: false,
        }
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        let (mut extensions, mut allowance) = (None::<Extensions>, MAX_HEADERS_KIB << 10);
        while let Some(header) = self.header()? {
            let kind = header.kind();
            if !b"xLKgV".contains(&kind) {
                let extensions = extensions.unwrap_or_default();
                let path = (extensions.records.get("GNU.sparse.name"))
                    .or(extensions.path.as_deref())
                    .or(extensions.records.get("path"))
                    .map_or_else(|| header.path(), Vec::from);
                let (node, parts) =
                    (self.describe(&header, extensions, &path)).context(|| quoted(&path))?;
                return Ok(Some(Entry { path, node, parts }));
            }
            self.expect(header.number(header::LENGTH, "size")?);
            allowance = allowance.checked_sub(self.unread).ok_or_else(|| {
                unreadable(format!(
                    "more than the limit of {MAX_HEADERS_KIB} KiB lies between two files"
                ))
            })?;
            self.count_skipped(self.unread)?;
            let mut bytes = Vec::new();
            self.read_to_end(&mut bytes).map_err(unreadable)?;
            let name = || Some(header::until_nul(&bytes).into());
            match kind {
                b'x' => extensions.get_or_insert_default().records = Records::parse(&bytes)?,
                b'L' => extensions.get_or_insert_default().path = name(),
                b'K' => extensions.get_or_insert_default().target = name(),
                // Neither a volume's label nor a header for the whole tar says anything of a file.
                _ => {}
            }
        }
        extensions.map_or(Ok(None), |_| Err(unreadable("it ends after a long name")))
    }

    /// Reads to the end of the source, where a checksum lies.
    pub fn drain(&mut self) -> Result<Rest> {
        let mut rest = Rest::Zeros;
        while let block @ [_, ..] = &self.bytes(BLOCK)?[..] {
            rest = rest.max(match block {
                _ if is_zero(block) => Rest::Zeros,
                _ if is_header(block) => Rest::AnotherTar,
                _ => Rest::Junk,
            });
        }
        Ok(rest)
    }

    fn header(&mut self) -> Result<Option<Header>> {
        self.count_skipped(self.unread)?;
        io::copy(self, &mut io::sink()).map_err(unreadable)?;
        // umoci leaves out the last file's padding, and the end mark.
        let padding = std::mem::take(&mut self.padding);
        self.bytes(padding)?;
        let Some(header) = self.block()? else {
            return Ok(None);
        };
        if header.0 == [0; header::SIZE] {
            self.has_end_mark = true;
            return match is_zero(&self.bytes(BLOCK)?) {
                true => Ok(None),
                false => Err(unreadable("it has zeros in place of a header")),
            };
        }
        match header.has_right_checksum() {
            true => Ok(Some(header)),
            false => Err(unreadable("a header's checksum is wrong")),
        }
    }

    fn block(&mut self) -> Result<Option<Header>> {
        match self.bytes(BLOCK)?.try_into() {
            Ok(block) => Ok(Some(Header(block))),
            Err(rest) if rest.is_empty() => Ok(None),
            Err(_) => Err(unreadable("it ends inside a header")),
        }
    }

    /// Fewer, at the end. They are no file's.
    fn bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(header::SIZE);
        (self.source.take(count).read_to_end(&mut bytes)).map_err(unreadable)?;
        self.count_skipped(count).map(|()| bytes)
    }

    fn count_skipped(&mut self, bytes: u64) -> Result<()> {
        self.skipped = self.skipped.saturating_add(bytes);
        if self.skipped > MAX_SKIPPED_GIB << 30 {
            return Err(too_large(format!(
                "it has more than the limit of {MAX_SKIPPED_GIB} GiB outside its files"
            )));
        }
        Ok(())
    }

    fn expect(&mut self, length: u64) {
        (self.unread, self.padding) = (length, length.wrapping_neg() % BLOCK);
    }

    fn describe(
        &mut self,
        header: &Header,
        Extensions {
            records, target, ..
        }: Extensions,
        path: &[u8],
    ) -> Result<(Node, Vec<Range<u64>>)> {
        let kind = file_type(header.kind(), path)?;
        let mut node = Node::new(kind | header.number::<u32>(header::MODE, "mode")? & 0o7777);
        let id = |key, field| (records.number(key)).unwrap_or_else(|| header.number(field, key));
        node.owner = [id("uid", header::USER)?, id("gid", header::GROUP)?];
        node.modified = records.time("mtime").unwrap_or_else(|| {
            let seconds: i64 = header.number(header::MODIFIED, "mtime")?;
            Ok(Duration::from_secs(seconds.try_into().unwrap_or(0)))
        })?;
        node.attributes = attributes_in(&records);
        attributes::apply_mask(&mut node);
        let mut parts = Vec::new();
        // No other type has bytes in the tar, whatever size it states.
        match kind {
            S_IFREG => {
                let stored = records.number("size");
                self.expect(stored.unwrap_or_else(|| header.number(header::LENGTH, "size"))?);
                (node.data.length, parts) = sparse::read_map(self, header, &records)?;
            }
            S_IFCHR | S_IFBLK => node.device = header.device()?,
            S_IFLNK | 0 => {
                let target = target.as_deref().or(records.get("linkpath"));
                node.target = target.unwrap_or(header.target()).into();
            }
            _ => {}
        }
        Ok((node, parts))
    }
}

/// The bytes of the last entry.
impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.take(self.unread).read(buffer)?;
        if count == 0 && self.unread > 0 && !buffer.is_empty() {
            return Err(io::Error::other("the tar ends inside a file"));
        }
        self.unread -= count as u64;
        Ok(count)
    }
}

fn file_type(kind: u8, path: &[u8]) -> Result<u32> {
    Ok(match kind {
        // The oldest tars tell a folder by its name.
        0 if path.ends_with(b"/") => S_IFDIR,
        0 | b'0' | b'7' | b'S' => S_IFREG,
        b'1' => 0,
        b'2' => S_IFLNK,
        b'3' => S_IFCHR,
        b'4' => S_IFBLK,
        b'5' => S_IFDIR,
        b'6' => S_IFIFO,
        other => {
            let cause = format!("its type {:?} is not known", char::from(other));
            return Err(damaged(cause));
        }
    })
}

/// Like containerd, it takes no `trusted` attribute from a tar.
fn attributes_in(records: &Records) -> Attributes {
    let pairs = records.0.iter().filter_map(|(key, value)| {
        let name = match key.strip_prefix(b"SCHILY.xattr.") {
            Some(name) => Some(name).filter(|name| !name.starts_with(b"trusted.")),
            None => Some(&key[..]).filter(|key| attributes::ACL_TEXTS.contains(key)),
        };
        Some((name?.into(), value.clone()))
    });
    pairs.collect()
}
