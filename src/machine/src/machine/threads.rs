//! A machine's threads. Each is started early and confined, and then waits until all the others are.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use jumpjack_error::{Context, Error, Result};

use super::Parts;
use super::spawner::Spawner;
use crate::arch::cpu::{self, Vcpu};
use crate::arch::vm;
use crate::deadline::{PATIENCE, poll_until};
use crate::exit::Ending;
use crate::kick::{allow_kicks, kick};
use crate::memory::PageServer;
use crate::virtio::set::{DeviceSet, thread_for};
use crate::virtio::{Device, worker};
use crate::{Console, MachineConfig};

/// How long the devices get for their last work, after a guest that ended well and after a failure.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const FAILURE_PATIENCE: Duration = Duration::from_secs(1);
/// How long the owner gets to end the process after a page server's death.
const OWNER_PATIENCE: Duration = Duration::from_secs(3);

/// What a thread of a machine does, which decides the system calls that it needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ThreadKind {
    /// It has started the machine, and goes on to pause, change, save and stop it.
    Owner {
        /// Whether it also opens the devices that are plugged in later.
        can_hot_plug: bool,
    },
    /// It runs a vCPU, and the registers of every device.
    Vcpu {
        /// Whether those are on PCI.
        has_pci: bool,
        /// Whether it serves a balloon that frees RAM which another process has mapped too.
        frees_shared_memory: bool,
    },
    /// It starts the threads of hot-plugged devices, which inherit its confinement and add their own.
    Spawner,
    /// It feeds the console's input to the guest.
    Console,
    /// It serves a drive that is a file.
    Block,
    /// It serves a drive that is a file, through an io_uring.
    Uring,
    /// It hands the queues of a drive or a shared folder to a vhost-user back end.
    Vhost,
    /// It flushes a pmem device.
    Pmem,
    /// It serves a drive that is an NBD export, and connects to the server again when it must.
    Nbd,
    /// It serves a network interface, and the metadata service on it.
    Net,
    /// It serves the socket device.
    Vsock,
    /// It serves the entropy device.
    Entropy,
    /// It serves the balloon.
    Balloon {
        /// Whether another process has the RAM mapped too.
        shares_memory: bool,
    },
    /// It plugs and unplugs the guest's memory.
    Memory {
        /// Whether another process has the RAM mapped too.
        shares_memory: bool,
    },
    /// It changes one setting of KVM's timer soon after the start, and ends.
    Timer,
    /// It waits for the page server to die.
    Watcher,
    /// It frees a VM that was made ahead and is not wanted after all, and ends.
    Sweeper,
}

/// Takes rights away from the thread that calls it. See [`MachineConfig::confine`].
pub type Confine = Arc<dyn Fn(ThreadKind) -> Result<()> + Send + Sync>;

type Work = Box<dyn FnOnce(&Parts) -> Result<()> + Send>;

/// The threads that a machine will need, vCPUs first.
pub(super) struct ThreadPlan {
    jobs: Vec<(String, ThreadKind, Work)>,
    confine: Option<Confine>,
    can_hot_plug: bool,
}

fn device_job(device: &dyn Device, shares_memory: bool) -> (String, ThreadKind, Work) {
    let (id, (kind, mut worker)) = (device.description().id(), thread_for(device, shares_memory));
    let name = thread_name(&id);
    let serve = move |parts: &Parts| {
        let transport = parts
            .find(&id)
            .expect("a device stays until its thread has ended");
        worker::serve(transport.device(), &mut *worker, &parts.gate, &parts.ending)
    };
    (name, kind, Box::new(serve))
}

fn thread_name(device_id: &str) -> String {
    device_id.escape_default().to_string()
}

impl ThreadPlan {
    /// For a device that is plugged into a running machine.
    pub fn of_device(device: &dyn Device, confine: Option<Confine>) -> Self {
        Self {
            jobs: vec![device_job(device, false)],
            confine,
            can_hot_plug: false,
        }
    }

    pub fn new(
        config: &MachineConfig,
        virtio: &DeviceSet,
        console: &Console,
        has_pit: bool,
    ) -> Self {
        let mut jobs: Vec<(_, _, Work)> = Vec::new();
        let shares_memory = config.shares_memory();
        let vcpu = ThreadKind::Vcpu {
            has_pci: virtio.has_pci,
            frees_shared_memory: shares_memory
                && config.balloon.is_some_and(|it| it.free_page_hinting),
        };
        for number in 0..usize::from(config.topology.vcpus) {
            let run = move |parts: &Parts| {
                Vcpu::run(
                    &parts.vcpus[number],
                    &parts.buses,
                    &parts.gate,
                    &parts.ending,
                    &parts.vcpu_counters,
                )
            };
            jobs.push((format!("fc_vcpu {number}"), vcpu, Box::new(run)));
        }
        jobs.extend(virtio.devices().map(|it| device_job(it, shares_memory)));
        if let Some(input) = console.input.clone() {
            let feed =
                move |parts: &Parts| parts.legacy.serial.feed(&input, &parts.gate, &parts.ending);
            jobs.push(("console".into(), ThreadKind::Console, Box::new(feed)));
        }
        if has_pit && cpu::host_is_amd() {
            let settle = |parts: &Parts| vm::stop_timer_reinjection(&parts.vm, &parts.ending);
            jobs.push(("timer".into(), ThreadKind::Timer, Box::new(settle)));
        }
        let confine = config.confine.clone();
        Self {
            jobs,
            confine,
            can_hot_plug: virtio.has_pci && config.allows_hot_plug,
        }
    }

    pub fn len(&self) -> usize {
        self.jobs.len() + usize::from(self.can_hot_plug)
    }

    /// The threads inherit the caller's affinity, so it must never have set its own: Linux would go
    /// on applying that mask when the cpuset grows.
    pub fn spawn(self) -> Result<Waiting> {
        allow_kicks()?;
        let spawner = self
            .can_hot_plug
            .then(|| Spawner::start(self.confine.clone()))
            .transpose()?;
        Ok(Waiting {
            spawner,
            ..self.spawn_jobs()?
        })
    }

    pub fn spawn_jobs(self) -> Result<Waiting> {
        let (report, reports) = mpsc::sync_channel(self.jobs.len());
        let spawn = |(name, kind, work): (String, ThreadKind, Work)| {
            let (start, started) = mpsc::sync_channel::<Arc<Parts>>(1);
            let (confine, report) = (self.confine.clone(), report.clone());
            let live = move || {
                let _ = report.send(confine.map_or(Ok(()), |confine| confine(kind)));
                drop(report);
                // Nothing comes if the machine could not be put together.
                if let Ok(parts) = started.recv() {
                    parts.ending.end_if_failed(work(&parts));
                }
            };
            Ok((kind, spawn_named(name, live)?, start))
        };
        Ok(Waiting {
            threads: self.jobs.into_iter().map(spawn).collect::<Result<_>>()?,
            reports,
            confine: self.confine,
            spawner: None,
        })
    }
}

pub(super) fn spawn_named(
    name: String,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    (thread::Builder::new().name(name).spawn(work))
        .context(|| "cannot start a thread")
        .help("raise this process's limit on threads")
}

/// Ends the machine when `server` dies. This starts before the other threads do, since restoring a
/// machine needs some of its pages.
pub(super) fn watch_page_server(
    server: PageServer,
    config: &MachineConfig,
    ending: Arc<Ending>,
) -> Result<()> {
    let on_stuck = config.on_stuck;
    let watch = move || {
        if let Err(error) = server.watch(&ending) {
            ending.end(Err(error.clone()));
            thread::sleep(OWNER_PATIENCE);
            on_stuck(error);
        }
    };
    spawn_confined("watcher", ThreadKind::Watcher, config, watch).map(drop)
}

/// Returns once the thread is confined.
pub(super) fn spawn_confined(
    name: &str,
    kind: ThreadKind,
    config: &MachineConfig,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let (confine, (report, reported)) = (config.confine.clone(), mpsc::sync_channel(1));
    let thread = spawn_named(name.into(), move || {
        let _ = report.send(confine.map_or(Ok(()), |confine| confine(kind)));
        work();
    })?;
    reported.recv().map_err(Error::new)?.map(|()| thread)
}

/// Threads that have no machine yet. They end if this is dropped.
pub(super) struct Waiting {
    threads: Vec<(ThreadKind, JoinHandle<()>, mpsc::SyncSender<Arc<Parts>>)>,
    reports: mpsc::Receiver<Result<()>>,
    confine: Option<Confine>,
    spawner: Option<Spawner>,
}

impl Waiting {
    /// Fails unless every thread is confined.
    pub fn check(&self) -> Result<()> {
        for _ in &self.threads {
            self.reports.recv().map_err(Error::new)??;
        }
        self.spawner.as_ref().map_or(Ok(()), Spawner::check)
    }

    /// The caller is confined last, since it could not try again afterwards.
    pub fn start(mut self, parts: Parts) -> Result<Threads> {
        self.check()?;
        if let Some(confine) = &self.confine {
            confine(ThreadKind::Owner {
                can_hot_plug: self.spawner.is_some(),
            })?;
        }
        let mut threads = Threads {
            parts: Arc::new(parts),
            vcpus: Vec::new(),
            devices: Vec::new(),
            console: None,
            spawner: self.spawner.take(),
        };
        threads.release(self);
        Ok(threads)
    }
}

pub(super) struct Threads {
    pub parts: Arc<Parts>,
    pub vcpus: Vec<JoinHandle<()>>,
    devices: Vec<JoinHandle<()>>,
    console: Option<JoinHandle<()>>,
    pub spawner: Option<Spawner>,
}

impl Threads {
    /// Lets threads that have been checked begin their work.
    pub fn release(&mut self, waiting: Waiting) {
        for (kind, handle, start) in waiting.threads {
            let _ = start.send(self.parts.clone());
            match kind {
                ThreadKind::Vcpu { .. } => self.vcpus.push(handle),
                ThreadKind::Console => self.console = Some(handle),
                _ => self.devices.push(handle),
            }
        }
    }

    /// Returns whether the thread of an unplugged device has ended in time.
    pub fn join_device(&mut self, id: &str) -> bool {
        let name = thread_name(id);
        let Some(place) = self
            .devices
            .iter()
            .position(|it| it.thread().name() == Some(&name))
        else {
            return true;
        };
        poll_until(PATIENCE, || self.devices[place].is_finished().then_some(()))
            .map(|()| self.devices.swap_remove(place).join())
            .is_some()
    }

    /// Returns false if it gave up on a thread, which then ends with the process.
    pub fn stop(&mut self) -> bool {
        self.parts.ending.stop();
        self.parts.gate.abandon();
        self.spawner = None;
        // The console's thread is stuck in a read if another process took the input that woke it.
        self.vcpus.extend(self.console.take());
        let patience = match self.parts.ending.reason() {
            Some(Err(_)) => FAILURE_PATIENCE,
            _ => STOP_PATIENCE,
        };
        poll_until(patience, || {
            if !self.vcpus.iter().all(JoinHandle::is_finished) {
                kick(&self.vcpus);
                return None;
            }
            self.devices
                .iter()
                .all(JoinHandle::is_finished)
                .then_some(())
        });
        let mut all_ended = true;
        for handle in self.vcpus.drain(..).chain(self.devices.drain(..)) {
            if handle.is_finished() {
                // A thread that panicked has said so already.
                let _ = handle.join();
            } else {
                all_ended = false;
                let name = handle.thread().name().unwrap_or_default();
                log::warn!("the monitor ends without waiting any longer for {name}");
            }
        }
        all_ended
    }
}
