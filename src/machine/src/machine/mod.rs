//! A running machine.

mod control;
mod drive_locks;
mod groundwork;
mod head_start;
mod hot_plug;
mod save;
mod spawner;
mod start;
mod threads;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use drive_locks::DriveLocks;
pub use head_start::HeadStart;
pub use hot_plug::Pluggable;
use jumpjack_error::Result;
use kvm_ioctls::{Kvm, VmFd};
use rustix::event::PollFlags;
use threads::Threads;
pub use threads::{Confine, ThreadKind};

use crate::arch::cpu::{self, Vcpu};
use crate::arch::legacy::LegacyDevices;
use crate::bus::Buses;
use crate::exit::Ending;
use crate::gate::Gate;
use crate::memory::Memory;
use crate::pci::PciBus;
use crate::snapshot::History;
use crate::virtio::transport::Transport;
use crate::{Exit, FileLock, Metrics, Randomization, Vsock, lock, wait};

/// A microVM that has started. Dropping it stops the guest.
pub struct Machine {
    threads: Threads,
    randomization: Randomization,
    history: History,
    /// On the memory file that the guest runs from.
    mapped: Option<FileLock>,
    drive_locks: DriveLocks,
    vsock: Option<Vsock>,
    /// The last counts of the devices that have been unplugged.
    unreported: Option<Metrics>,
    /// The devices that the next request to unplug takes by force.
    refused_unplugs: Vec<String>,
}

/// What the machine's threads share.
struct Parts {
    kvm: Kvm,
    vm: Arc<VmFd>,
    vcpus: Vec<Mutex<Vcpu>>,
    vcpu_counters: cpu::Counters,
    buses: Buses,
    legacy: Arc<LegacyDevices>,
    pci: Option<Arc<PciBus>>,
    virtio: Mutex<Vec<Arc<dyn Transport>>>,
    gate: Gate,
    ending: Arc<Ending>,
    /// Last, so that it outlives all that KVM could write to it through.
    memory: Arc<Memory>,
}

impl Parts {
    fn transports(&self) -> Vec<Arc<dyn Transport>> {
        lock(&self.virtio).clone()
    }

    fn find(&self, id: &str) -> Option<Arc<dyn Transport>> {
        lock(&self.virtio)
            .iter()
            .find(|it| it.device().id() == id)
            .cloned()
    }
}

impl Machine {
    fn parts(&self) -> &Parts {
        &self.threads.parts
    }

    /// How its kernel was randomized.
    pub fn randomization(&self) -> &Randomization {
        &self.randomization
    }

    /// How the guest ended, if it has. One that crashes the machine, as by a triple fault, is an error.
    pub fn exit(&self) -> Option<Result<Exit>> {
        self.parts().ending.reason()
    }

    /// Waits for [`Machine::exit`].
    pub fn wait(&self) -> Result<Exit> {
        loop {
            if let Some(exit) = self.exit() {
                return exit;
            }
            wait([(self.as_fd(), PollFlags::IN)], None)?;
        }
    }

    /// Stops the guest, and waits a few seconds at most for the devices' last work, which is then in
    /// the next report.
    pub fn stop(&mut self) {
        if !self.threads.stop() {
            // A write may still be on its way, so the images stay locked until the process is gone.
            std::mem::forget(std::mem::take(&mut self.drive_locks));
            // The thread that is stuck keeps the devices from being dropped.
            self.vsock.take().inspect(|it| it.endpoint.unlink());
        }
    }

    /// Adds what the vCPUs and the devices have counted since the last report.
    pub fn report(&mut self, metrics: &mut Metrics) {
        for (group, counts) in self.unreported.take().iter().flat_map(Metrics::groups) {
            metrics.add(group, counts.clone());
        }
        metrics.add("vcpu", self.parts().vcpu_counters.take());
        self.parts().legacy.report(metrics);
        (self.parts().transports().iter()).for_each(|it| it.device().report(metrics));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stop();
    }
}

impl AsFd for Machine {
    /// Readable once the guest has ended.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.parts().ending.as_fd()
    }
}
