//! Laying a boot's groundwork while its owner is still choosing the devices.
//!
//! Only the time that a start takes may show it. So the work logs nothing, its errors are left for
//! the start to meet again, and it is thrown away if anything that went into it has changed.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use jumpjack_base::{InputFile, spare_cores, wiping_stack};
use jumpjack_error::Result;
use jumpjack_rando::{Mode, Seed};
use rustix::time::{ClockId, clock_gettime};

use super::ThreadKind;
use super::groundwork::{self, Groundwork};
use super::threads::spawn_confined;
use crate::file_lock::{FileId, may_have_writers};
use crate::{
    BootSource, CpuTemplate, HugePages, MachineConfig, MemoryHotplug, MemoryMap, Topology,
};

/// Work done ahead for [`Machine::start_from`](crate::Machine::start_from). It serves one start at most.
#[derive(Default)]
pub struct HeadStart {
    work: Option<Work>,
    /// Closing a VM takes longer than a whole start, so nothing waits for that but the next closing.
    sweeper: Option<JoinHandle<()>>,
}

struct Work {
    inputs: Inputs,
    /// A message says that the start has come. Hanging up says that it never will.
    hurry: Sender<()>,
    /// What holds a secret goes to a thread and comes back in a box: the top of a stack is never wiped.
    thread: JoinHandle<Option<Box<Groundwork>>>,
}

/// All that groundwork depends on.
#[derive(PartialEq)]
struct Inputs {
    machine: (Topology, CpuTemplate, MemoryMap, HugePages, bool),
    memory_hotplug: Option<MemoryHotplug>,
    files: [Option<FileState>; 3],
    arguments: Option<String>,
    randomization: (Option<Mode>, Mode, Option<Seed>, bool),
}

#[derive(PartialEq)]
struct FileState {
    path: PathBuf,
    id: FileId,
    size: u64,
    /// Any write moves this, and no program can set it.
    changed: Duration,
}

impl HeadStart {
    /// Begins the work for this machine and kernel, unless that is under way or done.
    pub fn update(&mut self, config: &MachineConfig, source: &BootSource) {
        let inputs = Inputs::of(config, source);
        if self.work.as_ref().map(|work| &work.inputs) != inputs.as_ref() {
            // If a sweeper cannot be confined, neither can the threads of the start.
            let _ = self.discard(config);
            // Pages from the host's pool would be missed by a guest that starts sooner.
            let inputs = inputs.filter(|_| config.huge_pages != HugePages::Reserved);
            self.work = inputs.and_then(|inputs| Work::begin(inputs, config, source));
        }
    }

    /// Waits for the work, if it is still good. Afterwards every thread of it is gone or confined.
    pub(super) fn take(
        &mut self,
        config: &MachineConfig,
        source: &BootSource,
    ) -> Result<Option<Groundwork>> {
        let is_good = |work: &mut Work| Inputs::of(config, source).as_ref() == Some(&work.inputs);
        let Some(work) = self.work.take_if(is_good) else {
            return self.discard(config).map(|()| None);
        };
        let _ = work.hurry.send(());
        let laid = work.finish();
        if laid.is_none() {
            config.trace.forget_phases();
        }
        Ok(laid.map(|laid| *laid))
    }

    fn discard(&mut self, config: &MachineConfig) -> Result<()> {
        let Some(stale) = self.work.take().map(Work::finish) else {
            return Ok(());
        };
        config.trace.forget_phases();
        let Some(stale) = stale else { return Ok(()) };
        self.sweeper.take().map(JoinHandle::join);
        // The layout goes now, since closing the VM may outlast the start of another with the same seed.
        let Groundwork {
            new,
            memory,
            loaded,
            ..
        } = *stale;
        drop(loaded);
        let sweep = move || drop((new, memory));
        self.sweeper = Some(spawn_confined(
            "sweeper",
            ThreadKind::Sweeper,
            config,
            sweep,
        )?);
        Ok(())
    }
}

impl Drop for HeadStart {
    fn drop(&mut self) {
        self.work.take().and_then(Work::finish);
    }
}

impl Work {
    fn begin(inputs: Inputs, config: &MachineConfig, source: &BootSource) -> Option<Self> {
        // Without the devices, which this thread must not keep open.
        let config = MachineConfig {
            cpu_template: config.cpu_template.clone(),
            trace: config.trace.clone(),
            drives: Vec::new(),
            interfaces: Vec::new(),
            pmem: Vec::new(),
            shared_folders: Vec::new(),
            vsock: None,
            confine: None,
            ..*config
        };
        let (source, (hurry, hurried)) = (Box::new(source.try_clone().ok()?), mpsc::channel());
        let settles = inputs
            .files
            .iter()
            .flatten()
            .map(FileState::settles)
            .max()?;
        let cores = spare_cores();
        let work = move || {
            wait_for_file_clock(settles, &hurried)?;
            // A long write stamps the file only as it begins, and a mapping only as it first dirties a page.
            if (source.files().iter().flatten()).any(|file| may_have_writers(file.as_file())) {
                return None;
            }
            let traits = groundwork::traits(&config, &source);
            Groundwork::lay(&config, &source, traits, cores, || {})
                .ok()
                .map(Box::new)
        };
        let thread = thread::Builder::new().name("head start".into());
        let thread = thread.spawn(move || wiping_stack(work)).ok()?;
        Some(Self {
            inputs,
            hurry,
            thread,
        })
    }

    fn finish(self) -> Option<Box<Groundwork>> {
        drop(self.hurry);
        (self.thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// Waits until files are stamped later than `time`, or until the start comes.
fn wait_for_file_clock(time: Duration, hurried: &Receiver<()>) -> Option<()> {
    const LEAST_TICK: Duration = Duration::from_millis(1);
    let now = || Duration::try_from(clock_gettime(ClockId::RealtimeCoarse)).unwrap_or_default();
    while let Some(left) = time.checked_sub(now()) {
        match hurried.recv_timeout(left + LEAST_TICK) {
            Ok(()) => break,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
    Some(())
}

impl Inputs {
    fn of(config: &MachineConfig, source: &BootSource) -> Option<Self> {
        // The work is done without the drives, and so in RAM that no back end could map.
        if config.shares_memory() {
            return None;
        }
        let [kernel, table, initrd] = source.files().map(|file| match file {
            Some(file) => FileState::of(file).map(Some),
            None => Some(None),
        });
        Some(Self {
            machine: (
                config.topology,
                config.cpu_template.clone(),
                config.memory,
                config.huge_pages,
                config.track_dirty_pages,
            ),
            memory_hotplug: config.memory_hotplug,
            files: [kernel?, table?, initrd?],
            arguments: source.arguments.clone(),
            randomization: (
                source.randomization,
                source.least_randomization,
                source.seed.clone(),
                source.expose_symbols,
            ),
        })
    }
}

impl FileState {
    fn of(file: &InputFile) -> Option<Self> {
        let status: Metadata = file.as_file().metadata().ok()?;
        let (seconds, fraction) = (status.ctime().try_into(), status.ctime_nsec().try_into());
        Some(Self {
            path: file.path().into(),
            id: FileId::of(&status),
            size: status.len(),
            changed: Duration::new(seconds.ok()?, fraction.ok()?),
        })
    }

    /// Until this time another write could get the same stamp, and so pass unseen.
    fn settles(&self) -> Duration {
        /// Some file systems keep no fractions, and FAT only even seconds.
        const COARSEST: Duration = Duration::from_secs(2);
        match self.changed.subsec_nanos() {
            0 => self.changed + COARSEST,
            _ => self.changed,
        }
    }
}
