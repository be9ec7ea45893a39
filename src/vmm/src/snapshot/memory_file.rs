//! The memory file: the guest's RAM as it is, with the regions back to back.
//!
//! It can have no header, so two marks in RAM that the guest does not use tie it to its state file.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::{InputFile, PhysAddr};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::replacement::cannot_write;
use super::{MemorySource, Replacement, SnapshotKind};
use crate::memory::{FreshMemory, Memory, PageSet};
use crate::memory_map::{PAGE, SNAPSHOT_STAMP, WHOLE_MEMORY_MARK};
use crate::{MachineConfig, random_bytes, to_usize};

/// Left out of a diff that needs a base, so its file has this only once it is merged.
const WHOLE: [u8; 16] = *b"jumpjack memory\n";

/// Random bytes that a state file shares with its memory file.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stamp([u8; 16]);

impl Stamp {
    const BLANK: Self = Self([0; 16]);

    pub fn new() -> Result<Self> {
        random_bytes().map(Self)
    }

    /// That of a memory file.
    pub fn of(path: &Path) -> Option<Self> {
        let mut stamp = Self::BLANK;
        let file = InputFile::open(path).ok()?;
        file.read_at(&mut stamp.0, SNAPSHOT_STAMP.0).ok()?;
        Some(stamp)
    }

    /// What a file has while this snapshot is being merged into it.
    fn unfinished(self) -> Self {
        Self(self.0.map(|byte| !byte))
    }
}

/// The stamps of the files that the next diff completes: that of the last snapshot, and any that a
/// failed attempt has left since. There is none before a booted guest's first snapshot.
#[derive(Default)]
pub(crate) struct Bases(Vec<Stamp>);

impl Bases {
    pub fn after(stamp: Stamp) -> Self {
        Self(vec![stamp])
    }
}

/// Writes the RAM of a paused guest. What is returned has yet to be committed.
pub(crate) fn save_memory(
    (memory, changed): (&Memory, &PageSet),
    (kind, stamp): (SnapshotKind, Stamp),
    bases: &mut Bases,
    path: &Path,
) -> Result<Option<Replacement>> {
    let new = Replacement::begin(path)?;
    memory.write(WHOLE_MEMORY_MARK, &WHOLE);
    changed.insert(mark_bytes(SNAPSHOT_STAMP));
    let is_whole = bases.0.is_empty() || memory.has_every_page_in_diffs();
    if is_whole {
        changed.insert(mark_bytes(WHOLE_MEMORY_MARK));
    } else {
        changed.remove(mark_bytes(WHOLE_MEMORY_MARK).start);
    }
    if kind == SnapshotKind::Diff {
        let found = open_base(path, memory.size())
            .context(|| cannot_write(path))
            .help("make it readable and writable, or name a new file")?;
        match found {
            Some((base, its_stamp)) if bases.0.contains(&its_stamp) => {
                make_room(changed, &base)
                    .context(|| cannot_write(path))
                    .help("it is unchanged; make room on its disk, and take the diff again")?;
                bases.0.extend([stamp.unfinished(), stamp]);
                merge(memory, changed, stamp, &base)
                    .context(|| cannot_write(path))
                    .help("the file may be half merged; make room on its disk, and take the diff again")?;
                return Ok(None);
            }
            // Merging would give a mix of two states, and replacing would lose pages.
            Some((_, its_stamp)) if its_stamp != Stamp::BLANK && !is_whole => {
                return Err(
                    Error::new("it is not the memory file of this guest's last snapshot")
                        .context(format!("cannot merge a diff into \"{}\"", path.display()))
                        .help("name that file, or a new one, or take a full snapshot"),
                );
            }
            _ => {}
        }
    }
    memory.write(SNAPSHOT_STAMP, &stamp.0);
    new.write(|file| {
        file.set_len(memory.size() as u64)?;
        match kind {
            // A hole in a diff means "as before", so its zeros must be written.
            SnapshotKind::Diff => {
                for_each_run(memory, changed, |bytes, at| file.write_all_at(bytes, at))
            }
            SnapshotKind::Full => for_each_run(memory, &memory.used_pages(), |bytes, at| {
                write_all_but_zeros(file, bytes, at)
            }),
        }
    })?;
    Ok(Some(new))
}

/// The file at `path` with its stamp, if there is one as large as the RAM.
fn open_base(path: &Path, size: usize) -> io::Result<Option<(File, Stamp)>> {
    let opened = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    match opened {
        Ok(file) if file.metadata()?.len() == size as u64 => {
            let mut stamp = Stamp::BLANK;
            file.read_exact_at(&mut stamp.0, SNAPSHOT_STAMP.0)?;
            Ok(Some((file, stamp)))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(None),
    }
}

/// Lets a full disk show before the older snapshot is given up.
fn make_room(changed: &PageSet, file: &File) -> io::Result<()> {
    let reserved = changed.runs().try_for_each(|run| {
        fallocate(
            file,
            FallocateFlags::KEEP_SIZE,
            run.start as u64,
            run.len() as u64,
        )
    });
    match reserved {
        Err(Errno::OPNOTSUPP) => Ok(()),
        result => Ok(result?),
    }
}

/// No state file matches the memory file from the first write until the last.
fn merge(memory: &Memory, changed: &PageSet, stamp: Stamp, file: &File) -> io::Result<()> {
    let set_stamp = |stamp: Stamp| {
        memory.write(SNAPSHOT_STAMP, &stamp.0);
        file.write_all_at(&stamp.0, SNAPSHOT_STAMP.0)?;
        file.sync_data()
    };
    set_stamp(stamp.unfinished())?;
    for_each_run(memory, changed, |bytes, at| file.write_all_at(bytes, at))?;
    file.sync_data()?;
    set_stamp(stamp)
}

fn mark_bytes(at: PhysAddr) -> std::ops::Range<usize> {
    to_usize(at.0)..to_usize(at.0) + size_of::<Stamp>()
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
