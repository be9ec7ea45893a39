//! Taking a snapshot.

use std::path::Path;

use jumpjack_error::{Context, Error, Result};

use super::Machine;
use crate::cpu::VcpuState;
use crate::devices::virtio::block::{self, Block};
use crate::kvm::VmState;
use crate::snapshot::{Destination, Stamp};
use crate::{Snapshot, SnapshotKind, lock};

impl Machine {
    /// Writes a snapshot of a paused machine, and lets go of its drives for a clone to use. If none
    /// does, it can go on as if nothing had happened. `setup` is kept for [`Snapshot::setup`].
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
        let (drives, mapped) = (self.drive_locks.files(), self.mapped.as_ref());
        let destination = Destination::open(state_path, memory_path, drives, mapped)?;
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
            chain: None,
            journal_bases: Vec::new(),
            journal: None,
            former: None,
        };
        let changed = parts.memory.changed_pages(&parts.vm)?;
        destination.write(snapshot, kind, (&parts.memory, changed), &mut self.history)?;
        changed.clear();
        self.drive_locks.let_go();
        Ok(())
    }
}
