//! An image in the making: a tree, and a file that holds the bytes of its files one after another.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use jumpjack_error::{Context, Result};

use crate::acl::Accounts;
use crate::blocks::{BLOCK, position};
use crate::holes::is_zero;
use crate::tree::{Data, Extent, Node, NodeId, Tree};
use crate::{attributes, too_large};

/// For the superblock, and a table of enough groups for 1 TiB.
pub const RESERVED_BLOCKS: u32 = 65;
/// Of a file with its holes. ext4 numbers no more blocks.
const MAX_LENGTH: u64 = u32::MAX as u64 * BLOCK as u64;
const MAX_ACCOUNTS_BYTES: u64 = 16 << 20;
const CHUNK: usize = 64 * BLOCK;

/// Files that a later layer removes count too.
#[derive(Clone, Copy)]
pub struct Limits {
    gib: u64,
    files: usize,
    /// For names, targets of links, attributes and maps of holes, which are held in memory.
    memory_mib: usize,
}

impl Limits {
    /// A small archive can unpack to any size. The first is Lambda's limit.
    pub const ARCHIVE: Self = Self {
        gib: 10,
        files: 1_000_000,
        memory_mib: 256,
    };
    pub const FOLDER: Self = Self {
        gib: 1000,
        files: 20_000_000,
        memory_mib: 4096,
    };
}

pub struct Draft {
    pub tree: Tree,
    pub file: File,
    pub next_block: u32,
    /// Bytes of its tars that were in no file.
    pub skipped_bytes: u64,
    limits: Limits,
    memory: usize,
    buffer: Vec<u8>,
}

impl Draft {
    pub fn create(path: &Path, limits: Limits) -> Result<Self> {
        Ok(Self {
            tree: Tree::new(limits.files),
            file: File::create_new(path).context(|| format!("cannot make {path:?}"))?,
            next_block: RESERVED_BLOCKS,
            skipped_bytes: 0,
            limits,
            memory: 0,
            buffer: vec![0; CHUNK],
        })
    }

    /// Every call counts for something, so that the number of entries has a limit too.
    pub fn count_memory(&mut self, bytes: usize) -> Result<()> {
        self.memory += bytes + 64;
        let limit = self.limits.memory_mib;
        if self.memory > limit << 20 {
            return Err(too_large(format!(
                "its names and attributes take more than the limit of {limit} MiB"
            )));
        }
        Ok(())
    }

    /// Fails now, while the file's name is known, if its inode could not be written.
    pub fn check(&mut self, node: &Node) -> Result<()> {
        check_length(&node.data)?;
        for (name, value) in &node.attributes {
            self.count_memory(name.len() + value.len())?;
        }
        self.memory += node.target.len() + size_of_val(&node.data.extents[..]);
        attributes::block(node, &Accounts::default()).map(drop)
    }

    pub fn add(&mut self, node: Node) -> Result<NodeId> {
        self.check(&node).and_then(|()| self.tree.add(node))
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<Data> {
        let mut data = Data {
            length: bytes.len() as u64,
            extents: Vec::new(),
        };
        self.append_to(&mut data, 0..bytes.len() as u64, bytes)?;
        Ok(data)
    }

    /// Takes the next `part` of the latest file from `source`. Runs of zeros take no room on the host.
    pub fn append_to(
        &mut self,
        data: &mut Data,
        part: Range<u64>,
        mut source: impl Read,
    ) -> Result<()> {
        let start = self.allocate(data, &part)?;
        for done in (0..part.end - part.start).step_by(CHUNK) {
            let left = part.end - part.start - done;
            let size = usize::try_from(left).map_or(CHUNK, |left| left.min(CHUNK));
            source.read_exact(&mut self.buffer[..size])?;
            if !is_zero(&self.buffer[..size]) {
                self.write(&self.buffer[..size], start + done)?;
            }
        }
        Ok(())
    }

    /// Appends a file of `source`.
    pub fn copy(&mut self, source: &Self, data: &Data) -> Result<Data> {
        let mut copy = Data {
            length: data.length,
            extents: Vec::new(),
        };
        for extent in &data.extents {
            let part = position(extent.offset)..position(extent.offset + extent.blocks);
            let reader = Reader {
                file: &source.file,
                extents: std::slice::from_ref(extent),
                at: part.start,
            };
            self.append_to(&mut copy, part, reader)?;
        }
        Ok(copy)
    }

    /// Gives the position of `part`, whose first block may be the last one of the part before it.
    fn allocate(&mut self, data: &mut Data, part: &Range<u64>) -> Result<u64> {
        check_length(data)?;
        let [first, end] = [part.start / BLOCK as u64, part.end.div_ceil(BLOCK as u64)]
            .map(|block| u32::try_from(block).expect("the length has a limit"));
        let continued = (data.extents).pop_if(|last| last.offset + last.blocks >= first);
        let mut extent = continued.unwrap_or(Extent {
            offset: first,
            first_block: self.next_block,
            blocks: 0,
        });
        extent.blocks = end - extent.offset;
        let limit = self.limits.gib;
        if position(extent.first_block) + position(extent.blocks) > limit << 30 {
            return Err(too_large(format!(
                "its files are larger than the limit of {limit} GiB"
            )));
        }
        self.next_block = extent.range().end;
        data.extents.push(extent);
        Ok(position(extent.first_block) + part.start - position(extent.offset))
    }

    pub fn write(&self, bytes: &[u8], position: u64) -> Result<()> {
        (self.file.write_all_at(bytes, position))
            .context(|| "cannot write the ext4 image")
            .help("make room in the cache, or point XDG_CACHE_HOME at a larger disk")
    }

    /// The users and groups in the image's own `/etc/passwd` and `/etc/group`.
    pub fn accounts(&self) -> Result<Accounts> {
        let read = |path: &[u8]| -> Result<Vec<u8>> {
            let mut bytes = Vec::new();
            if let Ok(Some(node)) = self.tree.find(path) {
                let file = self.reader(&self.tree.nodes[node].data);
                file.take(MAX_ACCOUNTS_BYTES).read_to_end(&mut bytes)?;
            }
            Ok(bytes)
        };
        Ok(Accounts::parse(&read(b"etc/passwd")?, &read(b"etc/group")?))
    }

    /// It gives no more than an image may hold, so that endless holes take no endless time.
    pub fn reader<'a>(&'a self, data: &'a Data) -> impl Read + 'a {
        let reader = Reader {
            file: &self.file,
            extents: &data.extents,
            at: 0,
        };
        reader.take(data.length.min(self.limits.gib << 30))
    }
}

fn check_length(data: &Data) -> Result<()> {
    if data.length > MAX_LENGTH {
        return Err(too_large("it is longer than ext4's limit of 16 TiB"));
    }
    Ok(())
}

struct Reader<'a> {
    file: &'a File,
    /// Those that are not read to their end.
    extents: &'a [Extent],
    at: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = |it: &Extent| position(it.offset)..position(it.offset + it.blocks);
        self.extents = &self.extents[self.extents.partition_point(|it| bytes(it).end <= self.at)..];
        let (end, source) = match self.extents.first().map(|it| (bytes(it), it.first_block)) {
            Some((part, block)) if part.start <= self.at => {
                (part.end, Some(position(block) + self.at - part.start))
            }
            next => (next.map_or(u64::MAX, |(part, _)| part.start), None),
        };
        let size = usize::try_from(end - self.at).map_or(buffer.len(), |it| it.min(buffer.len()));
        let count = match source.map_or(Ok(0), |at| self.file.read_at(&mut buffer[..size], at))? {
            // The draft may also end in zeros that were never written.
            0 => {
                buffer[..size].fill(0);
                size
            }
            count => count,
        };
        self.at += count as u64;
        Ok(count)
    }
}
