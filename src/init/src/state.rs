//! A replica's state as it travels: records in the order of their paths, with no time, owner or inode number.

use std::io::{self, Read, Write};

/// Where a replicated function keeps it.
pub const FOLDER: &str = "/state";
/// Files, folders and links.
pub const MAX_ENTRIES: usize = 16_384;
/// In bytes, below the folder.
pub const MAX_PATH: usize = 1024;
/// The most of it that one message brings.
pub const MAX_PIECE: usize = 256 << 10;
const HEAD: usize = 9;

/// What is at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Nothing, any more.
    Removed,
    /// It has no bytes.
    Folder,
    /// Its bytes are its contents.
    File,
    /// Its bytes are its target.
    Link,
}

impl Kind {
    /// What one with `size` bytes takes of a tmpfs: whole pages, and for a short link none.
    pub fn room(self, size: u64) -> u64 {
        match self == Self::File || size >= 128 {
            true => size.next_multiple_of(4096),
            false => 0,
        }
    }
}

/// The start of a record. The bytes follow it.
#[derive(Debug, Clone, PartialEq)]
pub struct Head {
    /// Names between slashes.
    pub path: Vec<u8>,
    /// What is there.
    pub kind: Kind,
    /// The nine bits of its permissions.
    pub mode: u16,
    /// Of its bytes.
    pub size: u32,
}

impl Head {
    /// Its path must be within the limit.
    pub fn write(&self, mut to: impl Write) -> io::Result<()> {
        let length = u16::try_from(self.path.len()).map_err(io::Error::other)?;
        let [mode, length] = [self.mode, length].map(u16::to_be_bytes);
        to.write_all(
            &[
                &[self.kind as u8][..],
                &mode,
                &length,
                &self.size.to_be_bytes(),
                &self.path,
            ]
            .concat(),
        )
    }

    /// Nothing, at the end. It refuses one that no folder could hold.
    pub fn read(mut from: impl Read) -> io::Result<Option<Self>> {
        let mut bytes = [0; HEAD];
        if from.read(&mut bytes[..1])? == 0 {
            return Ok(None);
        }
        from.read_exact(&mut bytes[1..])?;
        let [kind, a, b, c, d, size @ ..] = bytes;
        let mut path = vec![0; u16::from_be_bytes([c, d]).into()];
        from.read_exact(&mut path)?;
        let kind = [Kind::Removed, Kind::Folder, Kind::File, Kind::Link].get(usize::from(kind));
        let (mode, size) = (u16::from_be_bytes([a, b]), u32::from_be_bytes(size));
        let head = kind
            .map(|&kind| Self {
                path,
                kind,
                mode,
                size,
            })
            .filter(Self::is_valid);
        head.map(Some).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Whether a folder could hold it.
    pub fn is_valid(&self) -> bool {
        let is_name = |it: &[u8]| {
            (1..=255).contains(&it.len()) && it != b"." && it != b".." && !it.contains(&0)
        };
        let fits = match self.kind {
            Kind::Removed | Kind::Folder => self.size == 0,
            Kind::File => true,
            Kind::Link => (1..4096).contains(&self.size),
        };
        fits && self.mode <= 0o777
            && self.path.len() <= MAX_PATH
            && self.path.split(|&it| it == b'/').all(is_name)
    }
}

/// The most bytes that the changes to a state of `limit` bytes take: each entry may go, and another come.
pub fn max_changes(limit: u32) -> usize {
    limit as usize + 2 * MAX_ENTRIES * (HEAD + MAX_PATH)
}
