//! Snapshots: a state file, and the guest's RAM in a file of its own. docs/snapshots.md has the format.

mod memory_file;
mod replacement;
mod state_file;

use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Result};
pub(crate) use memory_file::{Bases, Stamp, map_memory, save_memory};
pub(crate) use replacement::Replacement;
use serde::{Deserialize, Serialize};
pub use state_file::{SNAPSHOT_VERSION, snapshot_version};

use crate::Randomization;
use crate::cpu::VcpuState;
use crate::devices::BusState;
use crate::kvm::VmState;

/// How much of the guest's RAM a snapshot holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SnapshotKind {
    /// All of it.
    Full,
    /// The pages that have changed since the last snapshot. They are merged into the memory file if
    /// it is that snapshot's, and otherwise lie in a sparse one.
    Diff,
}

/// Where a restored guest's RAM comes from.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum MemorySource {
    /// A memory file, mapped privately. It must not change while the guest lives.
    File(PathBuf),
    /// The socket of a process that serves page faults through userfaultfd.
    PageServer(PathBuf),
}

/// A state file that has been read.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub(crate) setup: serde_json::Value,
    pub(crate) stamp: Stamp,
    pub(crate) randomization: Randomization,
    pub(crate) vm: VmState,
    pub(crate) vcpus: Vec<VcpuState>,
    pub(crate) devices: BusState,
    /// The snapshot that this one replaces, for as long as the memory file may still be its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) former: Option<Box<Snapshot>>,
}

impl Snapshot {
    /// Reads a state file, and checks that it is whole.
    pub fn read(path: &Path) -> Result<Self> {
        state_file::read(path)
            .context(|| format!("cannot use the state file \"{}\"", path.display()))
    }

    /// A monitor that is killed as it replaces a snapshot can leave a state file that holds both
    /// the old state and the new. This takes the one that goes with `memory`.
    #[must_use]
    pub fn matching(mut self, memory: &MemorySource) -> Self {
        match (self.former.take(), memory) {
            (Some(former), MemorySource::File(path)) if Stamp::of(path) == Some(former.stamp) => {
                *former
            }
            _ => self,
        }
    }

    /// The whole snapshot that these two files hold now, if they hold one.
    pub(crate) fn standing(state_path: &Path, memory_path: &Path) -> Option<Self> {
        let stamp = Stamp::of(memory_path)?;
        let found = state_file::read(state_path).ok()?;
        Some(found.matching(&MemorySource::File(memory_path.into()))).filter(|it| it.stamp == stamp)
    }

    /// What was given to [`Machine::save`](crate::Machine::save), from which the caller sets up an
    /// equal machine.
    pub fn setup(&self) -> &serde_json::Value {
        &self.setup
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        state_file::encode(self)
    }
}
