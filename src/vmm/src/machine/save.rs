//! Taking a snapshot.

use std::os::unix::fs::FileExt;
use std::path::Path;

use jumpjack_error::{Context, Error, Result};

use super::Machine;
use crate::cpu::VcpuState;
use crate::devices::virtio::block::{self, Block};
use crate::kvm::VmState;
use crate::snapshot::{Bases, Replacement, Stamp, save_memory};
use crate::{Snapshot, SnapshotKind, lock};

impl Machine {
    /// Writes a snapshot of a paused machine, which can go on afterwards as if nothing had happened.
    /// `setup` is kept in it for [`Snapshot::setup`].
    pub fn save(
        &mut self,
        kind: SnapshotKind,
        setup: serde_json::Value,
        state_path: &Path,
        memory_path: &Path,
    ) -> Result<()> {
        if !self.is_paused() {
            return Err(
                Error::new("the microVM is running").help("pause it before taking a snapshot")
            );
        }
        let parts = &self.threads.parts;
        Replacement::check_apart([state_path, memory_path])?;
        let state_file = Replacement::begin(state_path)?;
        // The snapshot counts on the drives, so what is durable must be so before it is.
        for drive in parts
            .bus
            .virtio()
            .iter()
            .filter(|device| device.group() == block::GROUP)
        {
            drive
                .with_device(|drive: &mut Block| drive.flush_if_durable())
                .context(|| format!("cannot flush {}", drive.name()))?;
        }
        let mut snapshot = Snapshot {
            setup,
            stamp: Stamp::new()?,
            randomization: self.randomization.clone(),
            vcpus: parts
                .vcpus
                .iter()
                .map(|vcpu| VcpuState::save(&parts.kvm, &lock(vcpu)))
                .collect::<Result<_>>()?,
            vm: VmState::save(&parts.vm)?,
            devices: parts.bus.save(),
            former: None,
        };
        let state = snapshot.encode()?;
        state_file.write(|file| file.write_all_at(&state, 0))?;
        let changed = parts.memory.changed_pages(&parts.vm)?;
        let memory_file = save_memory(
            (&parts.memory, changed),
            (kind, snapshot.stamp),
            &mut self.bases,
            memory_path,
        )?;
        // Two files cannot be renamed in one step. So the state file goes first, and serves both the
        // old memory file and the new until that is in place too.
        if memory_file.is_some() {
            snapshot.former = Snapshot::standing(state_path, memory_path).map(Box::new);
        }
        if snapshot.former.is_some() {
            let both = snapshot.encode()?;
            state_file.write(|file| file.write_all_at(&both, 0))?;
        }
        let mut files: Vec<_> = memory_file.into_iter().chain([state_file]).collect();
        if snapshot.former.is_some() {
            files.reverse();
        }
        Replacement::commit(files)?;
        changed.clear();
        self.bases = Bases::after(snapshot.stamp);
        if snapshot.former.is_some()
            && let Err(error) = replace(state_path, &state)
        {
            log::warn!(
                "the snapshot is whole, but its state file still holds the former one too: {error}"
            );
        }
        Ok(())
    }
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let new = Replacement::begin(path)?;
    new.write(|file| file.write_all_at(bytes, 0))?;
    Replacement::commit(vec![new])
}
