//! Giving a restored guest its RAM, and refusing any that is not its snapshot's.

use std::path::Path;
use std::sync::Arc;

use jumpjack_base::InputFile;
use jumpjack_error::{Context, Error, Result};

use super::chain::{self, Scrutiny};
use super::marks::{Marks, Ram};
use super::{MemorySource, Snapshot};
use crate::memory::{FreshMemory, Memory, PageServer};
use crate::{Access, FileLock, MachineConfig};

/// The lock keeps snapshots from changing the file that is mapped. A page server goes to `watch` before
/// any of its pages is touched.
pub(crate) fn map_memory(
    config: &MachineConfig,
    source: &MemorySource,
    snapshot: &Snapshot,
    watch: impl FnOnce(PageServer) -> Result<()>,
) -> Result<(Arc<Memory>, Option<FileLock>)> {
    let map = || {
        let (memory, lock, scrutiny) = match source {
            _ if !snapshot.needs_memory_file() => {
                (FreshMemory::new(config)?, None, Scrutiny::Every)
            }
            MemorySource::File(path) => {
                let lock = open_memory_file(path, config.whole_mib())?;
                let memory = FreshMemory::of_file(config, lock.file())?;
                // Shared RAM is a copy, which needs the file no longer.
                (
                    memory,
                    Some(lock).filter(|_| !config.shares_memory()),
                    Scrutiny::Every,
                )
            }
            MemorySource::PageServer(path) => {
                let (memory, server) = FreshMemory::served_from(config, path)?;
                watch(server)?;
                (memory, None, Scrutiny::Sample)
            }
        };
        let memory = memory.share();
        snapshot.check_memory(&*memory, scrutiny)?;
        if let Some(journal) = &snapshot.journal {
            journal.replay(&memory)?;
            (snapshot.state.chain.iter()).try_for_each(|chain| chain.verify(&*memory, scrutiny))?;
        }
        Ok::<_, Error>((memory, lock))
    };
    map().context(|| match source {
        MemorySource::File(path) => cannot_use(path),
        MemorySource::PageServer(_) => "cannot use the page server's memory".into(),
    })
}

pub(super) fn cannot_use(path: &Path) -> String {
    format!("cannot use the memory file \"{}\"", path.display())
}

/// Opens it for reading, if it holds at least `mib` MiB.
pub(super) fn open_memory_file(path: &Path, mib: u64) -> Result<FileLock> {
    let file = InputFile::open(path)?;
    let has = file.size();
    if has >> 20 < mib {
        return Err(Error::new(format!(
            "it has {has} bytes, and the guest has {mib} MiB of memory"
        ))
        .help("copy it again, or give the memory file of this snapshot"));
    }
    FileLock::take(Arc::new(file.into()), Access::Read).map_err(|_| {
        Error::new("it is being written").help("wait until the snapshot or the merge is done")
    })
}

impl Snapshot {
    /// False if its journal has all of the RAM.
    pub(super) fn needs_memory_file(&self) -> bool {
        self.journal.is_none() || !self.state.journal_bases.is_empty()
    }

    /// Fails unless `ram` is this snapshot's, or will be once its journal is replayed.
    pub(super) fn check_memory(&self, ram: &impl Ram, scrutiny: Scrutiny) -> Result<()> {
        if self.journal.is_none() {
            return chain::check(ram, (self.state.stamp, self.state.chain.as_ref()), scrutiny);
        }
        if !self.needs_memory_file() {
            return Ok(());
        }
        let marks = Marks::read(ram)?;
        let base = (self.state.journal_bases.iter()).find(|base| **base == marks.stamp());
        match &self.state.chain {
            // A merge in place gives the file a new origin, and was killed before or after that.
            None if base.is_some() && !marks.lacks_base() => Ok(()),
            chain => marks.check(
                *base.unwrap_or(&self.state.stamp),
                chain
                    .as_ref()
                    .map_or(self.state.stamp, |chain| chain.origin),
            ),
        }
    }
}
