//! Taking a snapshot.

use std::path::Path;

use jumpjack_error::{Error, Result};

use super::Machine;
use super::hot_plug::flush;
use crate::arch::{cpu, vm};
use crate::snapshot::Destination;
use crate::snapshot::schema::virtio::Attached;
use crate::snapshot::schema::{Stamp, State};
use crate::virtio::vhost;
use crate::{SnapshotKind, lock};

impl Machine {
    /// Writes a snapshot of a paused machine, and lets go of its drives for a clone to use. If none
    /// does, it can go on as if nothing had happened. `setup` is kept for [`crate::Snapshot::setup`].
    pub fn save(
        &mut self,
        kind: SnapshotKind,
        setup: serde_json::Value,
        state_path: &Path,
        memory_path: &Path,
    ) -> Result<()> {
        let parts = &self.threads.parts;
        let transports = parts.transports();
        if let Some(folder) =
            (transports.iter()).find(|it| it.device().group() == vhost::FOLDER.group)
        {
            return Err(Error::new(format!(
                "a snapshot cannot hold {}, whose open files are in its back end",
                folder.device().id()
            ))
            .help("boot the microVM without shared folders, and give it the files on a drive"));
        }
        if !self.is_paused() {
            return Err(
                Error::new("the microVM is running").help("pause it before taking a snapshot")
            );
        }
        let (drives, mapped) = (self.drive_locks.files(), self.mapped.as_ref());
        let destination = Destination::open(state_path, memory_path, drives, mapped)?;
        // The snapshot counts on the drives, so what is durable must be so before it is.
        for device in transports.iter().map(|it| it.device()) {
            if device.is_revoked()? {
                return Err(Error::new(format!("{} is half unplugged", device.id()))
                    .help("repeat its DELETE first"));
            }
            flush(device)?;
        }
        let vcpus = (parts.vcpus.iter()).map(|vcpu| cpu::save_vcpu(&parts.kvm, &lock(vcpu)));
        let virtio = transports.iter().map(|transport| Attached {
            id: transport.device().id(),
            core: transport.device().save(),
            transport: transport.save(),
        });
        let state = State {
            setup,
            stamp: Stamp::new()?,
            randomization: self.randomization.save(),
            vcpus: vcpus.collect::<Result<_>>()?,
            vm: vm::save(&parts.vm)?,
            devices: parts.legacy.save(),
            pci: parts.pci.as_ref().map(|it| it.save()),
            virtio: virtio.collect(),
            chain: None,
            journal_bases: Vec::new(),
        };
        let changed = parts.memory.changed_pages(&parts.vm)?;
        destination.write(state, kind, (&parts.memory, changed), &mut self.history)?;
        changed.clear();
        self.drive_locks.let_go();
        Ok(())
    }
}
