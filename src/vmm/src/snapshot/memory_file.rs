//! The memory file: the guest's RAM as it is, with the regions back to back.
//!
//! It can have no header, so two marks in RAM that the guest does not use tie it to its state file.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::InputFile;
use serde::{Deserialize, Serialize};

use super::replacement::cannot_write;
use super::{MemorySource, Replacement, SnapshotKind};
use crate::memory::{FreshMemory, Memory, PageSet};
use crate::memory_map::{PAGE, SNAPSHOT_STAMP, WHOLE_MEMORY_MARK};
use crate::{MachineConfig, random_bytes, to_usize};

/// Written at boot and by full snapshots only, so a later diff has it only once it is merged.
const WHOLE: [u8; 16] = *b"jumpjack memory\n";

/// Random bytes that a state file shares with its memory file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Stamp([u8; 16]);

impl Stamp {
    pub fn new() -> Result<Self> {
        random_bytes().map(Self)
    }
}

pub(crate) fn mark_as_whole(memory: &Memory) {
    memory.write(WHOLE_MEMORY_MARK, &WHOLE);
}

/// Writes the RAM of a paused guest. What is returned has yet to be committed.
pub(crate) fn save_memory(
    memory: &Memory,
    changed: &PageSet,
    (kind, stamp): (SnapshotKind, Stamp),
    path: &Path,
) -> Result<Option<Replacement>> {
    let new = Replacement::begin(path)?;
    let base = File::options()
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    let size = memory.size() as u64;
    let is_base = |file: &File| {
        kind == SnapshotKind::Diff && file.metadata().is_ok_and(|found| found.len() == size)
    };
    match base {
        Ok(base) if is_base(&base) => {
            merge(memory, changed, stamp, &base)
                .context(|| cannot_write(path))
                .help(
                    "the file may be half merged; make room on its disk, and take the diff again",
                )?;
            return Ok(None);
        }
        // Replacing it would lose the pages that a diff does not have.
        Err(error) if kind == SnapshotKind::Diff && error.kind() != io::ErrorKind::NotFound => {
            return Err(error)
                .context(|| cannot_write(path))
                .help("make it writable, or name a new file");
        }
        _ => {}
    }
    memory.write(SNAPSHOT_STAMP, &stamp.0);
    changed.insert(stamp_bytes());
    new.write(|file| {
        file.set_len(size)?;
        match kind {
            // A hole in a diff means "as before", so its zeros must be written.
            SnapshotKind::Diff => {
                for_each_run(memory, changed, |bytes, at| file.write_all_at(bytes, at))
            }
            SnapshotKind::Full => {
                mark_as_whole(memory);
                for_each_run(memory, &memory.used_pages(), |bytes, at| {
                    write_all_but_zeros(file, bytes, at)
                })
            }
        }
    })?;
    Ok(Some(new))
}

/// No state file matches the memory file from the first write until the last.
fn merge(memory: &Memory, changed: &PageSet, stamp: Stamp, file: &File) -> io::Result<()> {
    let set_stamp = |stamp: [u8; 16]| {
        memory.write(SNAPSHOT_STAMP, &stamp);
        file.write_all_at(&stamp, SNAPSHOT_STAMP.0)?;
        file.sync_data()
    };
    set_stamp([0; 16])?;
    for_each_run(memory, changed, |bytes, at| file.write_all_at(bytes, at))?;
    file.sync_data()?;
    set_stamp(stamp.0)
}

fn stamp_bytes() -> std::ops::Range<usize> {
    to_usize(SNAPSHOT_STAMP.0)..to_usize(SNAPSHOT_STAMP.0) + size_of::<Stamp>()
}

fn for_each_run(
    memory: &Memory,
    pages: &PageSet,
    write: impl Fn(&[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    pages.runs().try_for_each(|run| {
        bytes.resize(run.len(), 0);
        memory.copy_out(run.start, &mut bytes);
        write(&bytes, run.start as u64)
    })
}

fn write_all_but_zeros(file: &File, bytes: &[u8], mut at: u64) -> io::Result<()> {
    type Page = [u8; 4096];
    let is_zero = |page: &Page| *page == [0; 4096];
    for pages in bytes
        .as_chunks()
        .0
        .chunk_by(|one, next| is_zero(one) == is_zero(next))
    {
        if !is_zero(&pages[0]) {
            file.write_all_at(pages.as_flattened(), at)?;
        }
        at += pages.len() as u64 * PAGE;
    }
    Ok(())
}

/// Maps a snapshot's RAM, and checks that it is the RAM that goes with `stamp`.
pub(crate) fn map_memory(
    config: &MachineConfig,
    source: &MemorySource,
    stamp: Stamp,
) -> Result<Arc<Memory>> {
    let (memory, name) = match source {
        MemorySource::File(path) => (
            map_file(config, path),
            format!("the memory file \"{}\"", path.display()),
        ),
        MemorySource::PageServer(path) => (
            FreshMemory::served_from(config, path),
            "the page server's memory".into(),
        ),
    };
    let checked = memory
        .and_then(FreshMemory::share)
        .and_then(|memory| check_marks(memory, stamp));
    checked.context(|| format!("cannot use {name}"))
}

fn map_file(config: &MachineConfig, path: &Path) -> Result<FreshMemory> {
    let file = InputFile::open(path)?;
    let (has, mib) = (file.size(), config.memory.mib());
    if has < mib << 20 {
        return Err(Error::new(format!(
            "it has {has} bytes, and the guest has {mib} MiB of memory"
        ))
        .help("copy it again, or give the memory file of this snapshot"));
    }
    FreshMemory::of_file(config, &file.into())
}

fn check_marks(memory: Arc<Memory>, stamp: Stamp) -> Result<Arc<Memory>> {
    if memory.read(SNAPSHOT_STAMP) != stamp.0 {
        return Err(Error::new("it does not belong to this state file")
            .help("use the two files of one snapshot; for a diff, merge every diff up to it into the base, in order"));
    }
    if memory.read(WHOLE_MEMORY_MARK) != WHOLE {
        return Err(Error::new("it is a diff, with only the pages that changed")
            .help("merge it into the memory file of the snapshot before it"));
    }
    Ok(memory)
}
