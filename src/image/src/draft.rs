//! An image in the making: a tree, and a file that holds the bytes of its files one after another.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use jumpjack_error::{Context, Result};

use crate::tree::{Data, Tree};
use crate::{MAKE_IT_AGAIN, too_large};

pub const BLOCK: usize = 4096;
/// Lambda's limit. Files that a later layer removes count too.
const MAX_GIB: u64 = 10;
/// For the superblock and the table of groups.
pub const RESERVED_BLOCKS: u32 = 2;
const CHUNK: usize = 64 * BLOCK;

pub struct Draft {
    pub tree: Tree,
    pub file: File,
    pub next_block: u32,
    /// What the names of all entries so far add up to.
    pub name_bytes: usize,
    pub skipped_bytes: u64,
    buffer: Vec<u8>,
}

pub fn position(block: u32) -> u64 {
    u64::from(block) * BLOCK as u64
}

impl Data {
    pub fn blocks(self) -> u32 {
        u32::try_from(self.length.div_ceil(BLOCK as u64)).expect("it is below the limit")
    }
}

impl Draft {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            tree: Tree::new(),
            file: File::create_new(path).context(|| format!("cannot make {path:?}"))?,
            next_block: RESERVED_BLOCKS,
            name_bytes: 0,
            skipped_bytes: 0,
            buffer: vec![0; CHUNK],
        })
    }

    /// Takes `length` bytes of `source`. Runs of zeros become holes.
    pub fn append(&mut self, mut source: impl Read, length: u64) -> Result<Data> {
        let start = position(self.next_block);
        if start.saturating_add(length) > MAX_GIB << 30 {
            return Err(too_large(format!(
                "its files are larger than the limit of {MAX_GIB} GiB"
            )));
        }
        for done in (0..length).step_by(CHUNK) {
            let size = usize::try_from(length - done).map_or(CHUNK, |left| left.min(CHUNK));
            source
                .read_exact(&mut self.buffer[..size])
                .help(MAKE_IT_AGAIN)?;
            if self.buffer[..size].iter().any(|&byte| byte != 0) {
                self.write(&self.buffer[..size], start + done)?;
            }
        }
        let data = Data {
            first_block: self.next_block,
            length,
        };
        self.next_block += data.blocks();
        Ok(data)
    }

    pub fn write(&self, bytes: &[u8], position: u64) -> Result<()> {
        (self.file.write_all_at(bytes, position))
            .context(|| "cannot write the ext4 image")
            .help("make room in the cache, or point XDG_CACHE_HOME at a larger disk")
    }

    pub fn reader(&self, data: Data) -> impl Read {
        let rest = Rest(&self.file, position(data.first_block));
        // The file may end in a hole that was never written.
        rest.chain(io::repeat(0)).take(data.length)
    }
}

struct Rest<'a>(&'a File, u64);

impl Read for Rest<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.0.read_at(buffer, self.1)).inspect(|&count| self.1 += count as u64)
    }
}
