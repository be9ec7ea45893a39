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
pub(crate) mod schema;
mod state_file;
mod target;

use std::path::{Path, PathBuf};

pub(crate) use destination::Destination;
pub use inspect::{check_snapshot, describe_snapshot_file};
use journal::Journal;
use jumpjack_base::InputFile;
use jumpjack_error::{Context, Result};
pub(crate) use load::map_memory;
use marks::Marks;
pub use merge::merge_diffs;
pub(crate) use plan::History;
use schema::State;
pub use schema::VERSION as SNAPSHOT_VERSION;
pub use state_file::snapshot_version;

use crate::Randomization;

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
pub struct Snapshot {
    pub(crate) state: State,
    journal: Option<Journal>,
    /// In format 1, the state that this one was replacing when its monitor was killed.
    former: Option<Box<State>>,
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
        if let (Some(former), MemorySource::File(path)) = (self.former.take(), memory)
            && stamp_of(path) == Some(former.stamp)
        {
            self.state = *former;
        }
        self
    }

    /// How its guest's kernel was randomized.
    pub fn randomization(&self) -> Randomization {
        Randomization::restore(&self.state.randomization)
    }

    /// What was given to [`Machine::save`](crate::Machine::save), from which the caller sets up an
    /// equal machine.
    pub fn setup(&self) -> &serde_json::Value {
        &self.state.setup
    }
}
