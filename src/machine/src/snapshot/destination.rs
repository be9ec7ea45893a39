//! Writing the two files of a snapshot, so that at every moment the older one loads or the new one does.

use std::path::Path;

use jumpjack_error::{Context, Result};

use super::contents::{Contents, Gaps};
use super::marks::Marks;
use super::plan::{History, Plan};
use super::replacement::{Replacement, is_descriptor};
use super::state_file::Record;
use super::target::{Readers, Target};
use super::{SnapshotKind, State};
use crate::FileLock;
use crate::file_lock::FileId;
use crate::memory::{Memory, PageSet};

/// The files, open and locked. Those that were made for it are removed unless it is written.
pub(crate) struct Destination {
    state: Target,
    memory: Target,
    /// Of the snapshot that the memory file holds now.
    held: Option<Marks>,
    /// Where the memory goes instead, because others are running from that file.
    replacement: Option<Replacement>,
}

impl Destination {
    /// `mapped` is the memory file that the guest itself runs from.
    pub fn open(
        state_path: &Path,
        memory_path: &Path,
        mut drives: Vec<FileId>,
        mapped: Option<&FileLock>,
    ) -> Result<Self> {
        let state = Target::open(state_path, &drives, None)?;
        if state.readers == Readers::Guests {
            return Err(state.in_use());
        }
        let memory = Target::open(memory_path, &drives, mapped)?;
        let held = Marks::found_in(&memory.file);
        let replacement = match (memory.readers, &held) {
            (Readers::None, _) | (Readers::Others, None) => None,
            // The reader is the caller, which is waiting for the bytes.
            (Readers::Others, _) if is_descriptor(memory_path) => None,
            (Readers::Guests, None) => return Err(memory.in_use()),
            (_, Some(_)) => {
                drives.extend(FileId::of_open(&state.file));
                Some(Replacement::begin(&memory, &drives)?)
            }
        };
        Ok(Self {
            state,
            memory,
            held,
            replacement,
        })
    }

    pub fn write(
        mut self,
        mut snapshot: State,
        kind: SnapshotKind,
        ram: (&Memory, &PageSet),
        history: &mut History,
    ) -> Result<()> {
        let plan = Plan::choose(kind, ram, history, (&self.memory.file, self.held.as_ref()))
            .context(|| {
                format!(
                    "cannot merge a diff into \"{}\"",
                    self.memory.path.display()
                )
            })?;
        let overwrites = self.held.is_some() && self.replacement.is_none();
        let contents = plan.mark(&mut snapshot, ram, overwrites)?;
        let record = Record::of(&snapshot)?;

        // A full disk shows here, or as the journal is written, and the older snapshot stands.
        match &self.replacement {
            Some(new) => new.change(|file| fill_replacement(file, &plan, contents))?,
            None if overwrites => self.memory.change(|file| contents.reserve_in(file))?,
            None => {}
        }
        if self.held.is_some() {
            (self.state).change(|file| record.store(file, Some(&contents)))?;
            self.state.keep();
        }
        if !self.memory.is_new() {
            *history = History::Lost;
        }
        match self.replacement.take() {
            Some(new) => new.commit()?,
            None => (self.memory).change(|file| contents.write_to(file, plan.gaps()))?,
        }
        if self.held.is_none() {
            self.state.change(|file| record.store(file, None))?;
        }
        self.state.keep();
        self.memory.keep();
        *history = History::After(snapshot.stamp, snapshot.chain);
        if let Err(error) = self.state.change(|file| record.compact(file)) {
            log::warn!(
                "the snapshot is whole, but its state file is larger than it need be: {error}"
            );
        }
        Ok(())
    }
}

fn fill_replacement(file: &std::fs::File, plan: &Plan, contents: Contents) -> std::io::Result<()> {
    let Plan::Merge(_) = plan else {
        return contents.write_to(file, Gaps::Kept);
    };
    // The guest has every page that the old file would have given.
    let all = Contents {
        pages: &contents.memory.used_pages(),
        skips_zeros: true,
        ..contents
    };
    all.write_to(file, Gaps::Kept)
}
