//! Snapshots: a state file, and the guest's RAM in a file of its own. docs/snapshots.md has the format.

mod chain;
mod contents;
mod destination;
mod inspect;
mod journal;
mod load;
mod marks;
mod merge;
mod plan;
mod replacement;
mod state_file;
mod target;

use std::path::{Path, PathBuf};

use chain::Chain;
pub(crate) use destination::Destination;
pub use inspect::{check_snapshot, describe_snapshot_file};
use journal::Journal;
use jumpjack_base::InputFile;
use jumpjack_error::{Context, Result};
pub(crate) use load::map_memory;
use marks::Marks;
pub(crate) use marks::Stamp;
pub use merge::merge_diffs;
pub(crate) use plan::History;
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
    /// A memory file, mapped privately, and locked against snapshots for as long as the guest lives.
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
    /// Set for a diff in a file of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) chain: Option<Chain>,
    /// The memory files that the journal completes. With none, it holds all of the RAM.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) journal_bases: Vec<Stamp>,
    #[serde(skip)]
    pub(crate) journal: Option<Journal>,
    /// In format 1, the snapshot that this one was replacing when its monitor was killed.
    #[serde(default, skip_serializing)]
    pub(crate) former: Option<Box<Snapshot>>,
}

impl Snapshot {
    /// Reads a state file, and checks that it is whole.
    pub fn read(path: &Path) -> Result<Self> {
        state_file::read(path)
            .context(|| format!("cannot use the state file \"{}\"", path.display()))
    }

    /// Of the two states that a file of format 1 may hold, this takes the one that goes with `memory`.
    #[must_use]
    pub fn matching(mut self, memory: &MemorySource) -> Self {
        let stamp_of = |path| Some(Marks::found_in(&InputFile::open(path).ok()?.into())?.stamp());
        match (self.former.take(), memory) {
            (Some(former), MemorySource::File(path)) if stamp_of(path) == Some(former.stamp) => {
                *former
            }
            _ => self,
        }
    }

    /// How its guest's kernel was randomized.
    pub fn randomization(&self) -> &Randomization {
        &self.randomization
    }

    /// What was given to [`Machine::save`](crate::Machine::save), from which the caller sets up an
    /// equal machine.
    pub fn setup(&self) -> &serde_json::Value {
        &self.setup
    }
}
