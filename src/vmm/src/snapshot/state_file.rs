//! The state file: a header with a version and a checksum, and then JSON.

use std::path::Path;

use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::{InputFile, MIB};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Snapshot;
use crate::to_usize;

/// The format of the state files that this release writes.
pub const SNAPSHOT_VERSION: u32 = 1;
const MAGIC: [u8; 16] = *b"jumpjack state\r\n";
/// The largest machine needs about 1 MiB.
const MAX_SIZE_MIB: u64 = 16;
/// Part of the number that marks Firecracker's state files, which its releases put at several places.
const FIRECRACKER_MARK: [u8; 4] = 0x0710_1984_u32.to_le_bytes();
const COPY_AGAIN: &str = "copy it again, or take the snapshot again";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 16],
    version: U32,
    /// CRC-32 of the body.
    checksum: U32,
    length: U64,
}

pub(super) fn encode(snapshot: &Snapshot) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(snapshot).map_err(Error::new)?;
    let header = Header {
        magic: MAGIC,
        version: SNAPSHOT_VERSION.into(),
        checksum: crc32fast::hash(&body).into(),
        length: (body.len() as u64).into(),
    };
    Ok([header.as_bytes(), &body].concat())
}

pub(super) fn read(path: &Path) -> Result<Snapshot> {
    let (version, body) = unpack(&InputFile::open(path)?)?;
    if version != SNAPSHOT_VERSION {
        return Err(Error::new(format!(
            "it has format {version}, and this release reads format {SNAPSHOT_VERSION}"
        ))
        .help("load it with the release that wrote it, or a later one"));
    }
    serde_json::from_slice(&body).map_err(|error| {
        // The parser's own message could quote a register of the guest.
        Error::new(format!(
            "it is damaged at byte {} of its body",
            error.column()
        ))
        .help(COPY_AGAIN)
    })
}

/// The format of a state file that is whole.
pub fn snapshot_version(path: &Path) -> Result<u32> {
    let unpacked = unpack(&InputFile::open(path)?);
    let (version, _) =
        unpacked.context(|| format!("cannot use the state file \"{}\"", path.display()))?;
    Ok(version)
}

fn unpack(file: &InputFile) -> Result<(u32, Vec<u8>)> {
    let mut start = vec![0; to_usize(file.size().min(64))];
    file.read_at(&mut start, 0)?;
    let header = Header::read_from_prefix(&start)
        .ok()
        .map(|(header, _)| header);
    let Some(header) = header.filter(|header| header.magic == MAGIC) else {
        return Err(not_ours(&start));
    };
    let (has, needs) = (
        file.size() - size_of::<Header>() as u64,
        header.length.get(),
    );
    if has != needs {
        return Err(Error::new(format!(
            "it is damaged: its body has {has} bytes, and should have {needs}"
        ))
        .help(COPY_AGAIN));
    }
    if has > MAX_SIZE_MIB * MIB {
        return Err(
            Error::new(format!("it is larger than the limit of {MAX_SIZE_MIB} MiB"))
                .help(COPY_AGAIN),
        );
    }
    let mut body = vec![0; to_usize(has)];
    file.read_at(&mut body, size_of::<Header>() as u64)?;
    if crc32fast::hash(&body) != header.checksum.get() {
        return Err(Error::new("it is damaged: its checksum is wrong").help(COPY_AGAIN));
    }
    Ok((header.version.get(), body))
}

fn not_ours(start: &[u8]) -> Error {
    if start.windows(4).any(|bytes| bytes == FIRECRACKER_MARK) {
        Error::new("it is Firecracker's, whose format is not supported")
            .help("boot the guest under jumpjack-vmm, and take a snapshot there")
    } else if start.is_empty() {
        Error::new("it is empty").help(COPY_AGAIN)
    } else if start
        .iter()
        .zip(MAGIC)
        .all(|(&byte, expected)| byte == expected)
    {
        Error::new("it is damaged: it ends inside its header").help(COPY_AGAIN)
    } else {
        Error::new("it is damaged, or not a jumpjack state file")
            .help("give the file that was the snapshot_path, not the memory file")
    }
}
