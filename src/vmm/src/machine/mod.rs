//! A running machine, and its threads.

mod control;
mod save;
mod start;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use jumpjack_error::{Context, Result};
use kvm_ioctls::{Kvm, VmFd};
use rustix::event::PollFlags;

use crate::cpu::{self, Vcpu};
use crate::devices::Bus;
use crate::exit::Ending;
use crate::gate::{Gate, HURRY_AGAIN};
use crate::memory::Memory;
use crate::snapshot::Bases;
use crate::{Console, Exit, Metrics, Randomization, wait};

/// A microVM that has started. Dropping it stops the guest.
pub struct Machine {
    threads: Threads,
    randomization: Randomization,
    bases: Bases,
}

/// What the machine's threads share.
struct Parts {
    kvm: Kvm,
    vm: Arc<VmFd>,
    vcpus: Vec<Mutex<Vcpu>>,
    vcpu_counters: cpu::Counters,
    bus: Bus,
    gate: Gate,
    ending: Arc<Ending>,
    /// Last, so that it outlives all that KVM could write to it through.
    memory: Arc<Memory>,
}

type Work = Box<dyn FnOnce(&Parts) -> Result<()> + Send>;

struct Threads {
    parts: Arc<Parts>,
    vcpus: Vec<JoinHandle<()>>,
    devices: Vec<JoinHandle<()>>,
    console: Option<JoinHandle<()>>,
}

impl Threads {
    fn start(parts: Parts, console: Console) -> Result<Self> {
        let parts = Arc::new(parts);
        let spawn = |name: String, work: Work| {
            let parts = parts.clone();
            thread::Builder::new()
                .name(name)
                .spawn(move || parts.ending.end_if_failed(work(&parts)))
                .context(|| "cannot start a thread")
                .help("raise this process's limit on threads")
        };
        let mut threads = Self {
            parts: parts.clone(),
            vcpus: Vec::new(),
            devices: Vec::new(),
            console: None,
        };
        cpu::allow_interruption()?;
        // The guest needs nothing else for its first milliseconds, and a doorbell keeps ringing.
        for number in 0..parts.vcpus.len() {
            let run = move |parts: &Parts| {
                Vcpu::run(
                    &parts.vcpus[number],
                    &parts.bus,
                    (&parts.gate, &parts.ending),
                    &parts.vcpu_counters,
                )
            };
            threads
                .vcpus
                .push(spawn(format!("fc_vcpu {number}"), Box::new(run))?);
        }
        for (number, device) in parts.bus.virtio().iter().enumerate() {
            let serve =
                move |parts: &Parts| parts.bus.virtio()[number].serve(&parts.gate, &parts.ending);
            threads.devices.push(spawn(device.name(), Box::new(serve))?);
        }
        if let Some(input) = console.input {
            let feed =
                move |parts: &Parts| parts.bus.serial().feed(&input, &parts.gate, &parts.ending);
            threads.console = Some(spawn("console".into(), Box::new(feed))?);
        }
        Ok(threads)
    }

    fn stop(&mut self) {
        self.parts.ending.stop();
        self.parts.gate.abandon();
        // The console's thread is stuck in a read if another process took the input that woke it.
        self.vcpus.extend(self.console.take());
        while !self.vcpus.iter().all(JoinHandle::is_finished) {
            cpu::interrupt(&self.vcpus);
            thread::sleep(HURRY_AGAIN);
        }
        for thread in self.vcpus.drain(..).chain(self.devices.drain(..)) {
            // A thread that panicked has said so already.
            let _ = thread.join();
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop();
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

    /// Stops the guest, and waits for the devices' last work, which is then in the next report.
    pub fn stop(&mut self) {
        self.threads.stop();
    }

    /// Adds what the vCPUs and the devices have counted since the last report.
    pub fn report(&self, metrics: &mut Metrics) {
        metrics.add("vcpu", self.parts().vcpu_counters.take());
        self.parts().bus.report(metrics);
    }
}

impl AsFd for Machine {
    /// Readable once the guest has ended.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.parts().ending.as_fd()
    }
}
