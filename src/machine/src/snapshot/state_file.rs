//! The state file: a header, and the record that it points to.
//!
//! A new record is written beside the old one, and one write of the header puts it in force.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use jumpjack_base::{InputFile, MIB};
use jumpjack_error::{Context, Error, Result};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Snapshot;
use super::contents::Contents;
use super::journal::{self, Journal};
use super::schema::{self, PageSum, State, VERSION as SNAPSHOT_VERSION};
use crate::to_usize;

const MAGIC: [u8; 16] = *b"jumpjack state\r\n";
/// The largest machine needs about 1 MiB.
const MAX_BODY_MIB: u64 = 16;
/// Enough for diffs that have changed 256 GiB of RAM.
const MAX_SUMS_MIB: u64 = 512;
/// Part of the number that marks Firecracker's state files, which its releases put at several places.
const FIRECRACKER_MARK: [u8; 4] = 0x0710_1984_u32.to_le_bytes();
const COPY_AGAIN: &str = "copy it again, or take the snapshot again";

const HEADER_SIZE: u64 = size_of::<Header>() as u64;
/// Format 1 has the first four fields, and then its body.
const FORMAT_1_HEADER_SIZE: usize = 32;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 16],
    version: U32,
    /// CRC-32 of the body and the pages' checksums.
    checksum: U32,
    body_length: U64,
    /// Where the body is. The pages' checksums follow it, and then the journal.
    position: U64,
    sums_length: U64,
    journal_length: U64,
    journal_checksum: U32,
    reserved: U32,
}

impl Header {
    /// `start` is as much of a file's first 64 bytes as it has.
    fn parse(start: &[u8]) -> Option<Self> {
        let mut header = Self::new_zeroed();
        header.as_mut_bytes()[..FORMAT_1_HEADER_SIZE]
            .copy_from_slice(start.get(..FORMAT_1_HEADER_SIZE)?);
        header.position = (FORMAT_1_HEADER_SIZE as u64).into();
        if header.version != 1 {
            header = Self::read_from_bytes(start).ok()?;
        }
        (header.magic == MAGIC).then_some(header)
    }

    fn of(file: &File) -> Option<Self> {
        let mut start = [0; size_of::<Self>()];
        file.read_exact_at(&mut start, 0).ok()?;
        Self::parse(&start)
    }

    fn extent(&self) -> Range<u64> {
        let lengths = [self.body_length, self.sums_length, self.journal_length].map(U64::get);
        let start = self.position.get();
        start..lengths.into_iter().fold(start, u64::saturating_add)
    }
}

/// A snapshot's state, ready to be written.
pub(super) struct Record {
    /// For a file that has nothing else.
    header: Header,
    bytes: Vec<u8>,
}

impl Record {
    pub fn of(state: &State) -> Result<Self> {
        let mut bytes = serde_json::to_vec(state).map_err(Error::new)?;
        let body_length = bytes.len() as u64;
        let sums = (state.chain.as_ref()).map_or(&[][..], |chain| chain.sums.as_bytes());
        if sums.len() as u64 > MAX_SUMS_MIB * MIB {
            return Err(
                Error::new("the diffs since the last whole snapshot exceed 256 GiB")
                    .help("take a full snapshot"),
            );
        }
        bytes.extend(sums);
        let header = Header {
            magic: MAGIC,
            version: SNAPSHOT_VERSION.into(),
            checksum: crc32fast::hash(&bytes).into(),
            body_length: body_length.into(),
            position: HEADER_SIZE.into(),
            sums_length: (sums.len() as u64).into(),
            ..Header::new_zeroed()
        };
        Ok(Self { header, bytes })
    }

    /// Puts it in force, with a `journal` of pages. If that fails, the file's older record stands.
    pub fn store(&self, file: &File, journal: Option<&Contents>) -> io::Result<()> {
        let size = file.metadata()?.len();
        let old = Header::of(file).filter(|old| old.extent().end <= size);
        if old.is_none() && journal.is_none() {
            file.write_all_at(&[self.header.as_bytes(), &self.bytes].concat(), 0)?;
            return file.sync_data();
        }
        // It leaves room at the front for `compact`.
        let position = (old.map_or(0, |old| old.extent().end)).max(self.header.extent().end);
        let mut start = vec![0; to_usize(size.min(HEADER_SIZE))];
        file.read_exact_at(&mut start, 0)?;
        self.put(file, position, journal).inspect_err(|_| {
            let _ = file
                .write_all_at(&start, 0)
                .and_then(|()| file.set_len(size));
        })
    }

    /// Leaves nothing in the file but this record, which is in force.
    pub fn compact(&self, file: &File) -> io::Result<()> {
        if Header::of(file).is_none_or(|now| now.position != HEADER_SIZE) {
            self.put(file, HEADER_SIZE, None)?;
        }
        match self.header.extent().end {
            end if file.metadata()?.len() > end => file.set_len(end),
            _ => Ok(()),
        }
    }

    fn put(&self, file: &File, position: u64, journal: Option<&Contents>) -> io::Result<()> {
        let mut header = Header {
            position: position.into(),
            ..self.header
        };
        file.write_all_at(&self.bytes, position)?;
        if let Some(contents) = journal {
            let (length, checksum) = journal::write(file, header.extent().end, contents)?;
            (header.journal_length, header.journal_checksum) = (length.into(), checksum.into());
        }
        file.sync_data()?;
        file.write_all_at(header.as_bytes(), 0)?;
        file.sync_data()
    }
}

pub(super) fn read(path: &Path) -> Result<Snapshot> {
    let file = InputFile::open(path)?;
    let (header, bytes) = unpack(&file)?;
    let (body, sums) = bytes.split_at(to_usize(header.body_length.get()));
    let (mut state, former) = match header.version.get() {
        SNAPSHOT_VERSION => (parse(body)?, None),
        earlier => migrate(body, earlier)?,
    };
    if let Some(chain) = &mut state.chain {
        let sums = sums.chunks_exact(size_of::<PageSum>());
        chain.sums = sums.flat_map(PageSum::read_from_bytes).collect();
    }
    let length = header.journal_length.get();
    let journal = (length > 0).then(|| Journal {
        file: file.into(),
        position: header.extent().end - length,
        length,
        checksum: header.journal_checksum.get(),
    });
    Ok(Snapshot {
        state,
        journal,
        former,
    })
}

fn parse<T: serde::de::DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| {
        // The parser's own message could quote a register of the guest.
        let byte = error.column();
        Error::new(format!("it is damaged at byte {byte} of its body")).help(COPY_AGAIN)
    })
}

/// The state in a body of an earlier format, and any former state that it holds.
fn migrate(body: &[u8], version: u32) -> Result<(State, Option<Box<State>>)> {
    let damaged = || {
        Error::new(format!(
            "it is damaged: its body is not of format {version}"
        ))
        .help(COPY_AGAIN)
    };
    let states = schema::migrate(parse(body)?, version).unwrap_or_default();
    // Going through text keeps a second parser of the schema out of the monitor.
    let mut states =
        (states.iter()).map(|it| parse::<State>(it.to_string().as_bytes()).map_err(|_| damaged()));
    let state = states.next().ok_or_else(damaged)??;
    Ok((state, states.next().transpose()?.map(Box::new)))
}

/// The format of a state file that is whole.
pub fn snapshot_version(path: &Path) -> Result<u32> {
    let unpacked = unpack(&InputFile::open(path)?);
    let (header, _) =
        unpacked.context(|| format!("cannot use the state file \"{}\"", path.display()))?;
    Ok(header.version.get())
}

/// Returns the body and the pages' checksums. A kill can leave other bytes after the record.
fn unpack(file: &InputFile) -> Result<(Header, Vec<u8>)> {
    let mut start = vec![0; to_usize(file.size().min(HEADER_SIZE))];
    file.read_at(&mut start, 0)?;
    let header = Header::parse(&start).ok_or_else(|| not_ours(&start))?;
    let version = header.version.get();
    if !(1..=SNAPSHOT_VERSION).contains(&version) {
        return Err(Error::new(format!(
            "it has format {version}, and this release reads formats 1 to {SNAPSHOT_VERSION}"
        ))
        .help("load it with the release that wrote it, or a later one"));
    }
    let (has, needs) = (file.size(), header.extent().end);
    if has < needs {
        return Err(Error::new(format!(
            "it is damaged: it has {has} bytes, and should have {needs}"
        ))
        .help(COPY_AGAIN));
    }
    let (body, sums) = (header.body_length.get(), header.sums_length.get());
    for (length, limit) in [(body, MAX_BODY_MIB), (sums, MAX_SUMS_MIB)] {
        if length > limit * MIB {
            let error = Error::new(format!("it is larger than the limit of {limit} MiB"));
            return Err(error.help(COPY_AGAIN));
        }
    }
    let mut bytes = vec![0; to_usize(body + sums)];
    file.read_at(&mut bytes, header.position.get())?;
    if crc32fast::hash(&bytes) != header.checksum.get() {
        return Err(Error::new("it is damaged: its checksum is wrong").help(COPY_AGAIN));
    }
    Ok((header, bytes))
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
