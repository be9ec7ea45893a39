//! Taking a snapshot.

use std::io::Write;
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
        let snapshot = Snapshot {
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
        };
        let state = snapshot.encode()?;
        state_file.write(|mut file| file.write_all(&state))?;
        let changed = parts.memory.changed_pages(&parts.vm)?;
        let memory_file = save_memory(
            (&parts.memory, changed),
            (kind, snapshot.stamp),
            &mut self.bases,
            memory_path,
        )?;
        Replacement::commit(memory_file.into_iter().chain([state_file]).collect())?;
        changed.clear();
        self.bases = Bases::after(snapshot.stamp);
        Ok(())
    }
}
