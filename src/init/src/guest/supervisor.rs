//! The processes that the host has started: their streams, their signals, and the one reaper.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Condvar, Mutex, Once};
use std::{io, thread};

use jumpjack_error::{Error, Result};
use jumpjack_init::lock;
use jumpjack_init::protocol::{
    Invocation, Link, Process, ProcessId, Report, Role, Root, Setup, Status, StreamId, WindowSize,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

use crate::function::{self, Runtime};
use crate::storage::Storage;
use crate::{memory, network, spawn};

pub struct Supervisor {
    link: Link,
    storage: Storage,
    root: Root,
    has_network: bool,
    /// It is held across each spawn and each reaping. So a listed pid is never another process's, and
    /// the reaper cannot take a child whose `exec` failed from `Command::spawn`, which waits for it.
    table: Mutex<Table>,
    spawned: Condvar,
    threads: Once,
}

#[derive(Default)]
struct Table {
    running: BTreeMap<ProcessId, Child>,
    has_main_ended: bool,
}

struct Child {
    pid: Pid,
    role: Role,
    terminal: Option<File>,
    runtime: Option<Arc<Runtime>>,
}

impl Supervisor {
    pub fn new(link: Link, storage: Storage, setup: Setup) -> Arc<Self> {
        Arc::new(Self {
            link,
            storage,
            root: setup.root,
            has_network: setup.network.is_some(),
            table: Mutex::default(),
            spawned: Condvar::new(),
            threads: Once::new(),
        })
    }

    /// A process that cannot start is reported, and is no error of init's.
    pub fn spawn(self: &Arc<Self>, id: ProcessId, process: Process) -> Result<()> {
        let role = process.role;
        if let Err(error) = self.start(id, process) {
            if role == Role::Main {
                self.finish()?;
            }
            self.link.send(Report::NotStarted(id, error), &[])?;
        }
        // Not before, so that they do not delay the first process.
        self.threads.call_once(|| self.start_threads());
        Ok(())
    }

    /// When a copy fails, both its ends close, and so the failure travels on as it would in a pipeline.
    fn start(&self, id: ProcessId, mut process: Process) -> Result<()> {
        let mut stdin = self.link.incoming(StreamId::Stdin(id));
        let [stdout, stderr] =
            [StreamId::Stdout(id), StreamId::Stderr(id)].map(|it| self.link.outgoing(it));
        let is_runtime = process.role == Role::Runtime;
        let listener = (is_runtime.then(|| function::prepare(&mut process))).transpose()?;
        let mut table = lock(&self.table);
        if table.has_main_ended {
            return Err(Error::new("the guest's main process has ended"));
        }
        let (pid, ends) = spawn::start(&process)?;
        let child = Child {
            pid,
            role: process.role,
            terminal: (process.streams.terminal).and_then(|_| ends.stdout.try_clone().ok()),
            runtime: match listener {
                Some(listener) => Some(Runtime::serve(listener, &self.link, ends.stdout, stdout)?),
                None => {
                    thread::spawn(move || stdout.send_all(ends.stdout));
                    None
                }
            },
        };
        table.running.insert(id, child);
        drop(table);
        self.spawned.notify_one();
        if let Some(mut pipe) = ends.stdin {
            thread::spawn(move || io::copy(&mut stdin, &mut pipe));
        }
        if let Some(pipe) = ends.stderr {
            thread::spawn(move || stderr.send_all(pipe));
        }
        Ok(())
    }

    fn start_threads(self: &Arc<Self>) {
        let (reaper, link) = (self.clone(), self.link.clone());
        thread::spawn(move || {
            let Err(error) = reaper.reap_for_ever();
            reaper.link.send(Report::Failed(error), &[])
        });
        if !matches!(self.root, Root::Host(_)) {
            thread::spawn(move || {
                memory::await_thrashing();
                link.send(Report::OutOfMemory, &[])
            });
        }
    }

    /// A process that has ended is no error: the host may not know yet.
    pub fn signal(&self, id: ProcessId, number: u8) {
        let table = lock(&self.table);
        let signal = Signal::from_named_raw(number.into());
        let _ = match (table.running.get(&id), signal) {
            // A terminal sends these to the whole job.
            (Some(child), Some(signal @ (Signal::INT | Signal::QUIT | Signal::HUP))) => {
                process::kill_process_group(child.pid, signal)
            }
            (Some(child), Some(signal)) => process::kill_process(child.pid, signal),
            _ => Ok(()),
        };
    }

    pub fn resize(&self, id: ProcessId, size: WindowSize) -> io::Result<()> {
        let table = lock(&self.table);
        let terminal = table.running.get(&id).and_then(|it| it.terminal.as_ref());
        terminal.map_or(Ok(()), |terminal| spawn::resize(terminal, size))
    }

    pub fn invoke(&self, invocation: Invocation, event: Vec<u8>) {
        let table = lock(&self.table);
        if let Some(runtime) = table.running.values().find_map(|it| it.runtime.as_ref()) {
            runtime.deliver(invocation, event);
        }
    }

    fn reap_for_ever(&self) -> Result<std::convert::Infallible> {
        loop {
            while self.reap_one()? {}
            let has_none = |table: &mut Table| table.running.is_empty();
            drop(self.spawned.wait_while(lock(&self.table), has_none));
        }
    }

    /// Waits for a child or an orphan to end. Returns false if there is none.
    fn reap_one(&self) -> Result<bool> {
        let peek = || process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        match retry_on_intr(peek) {
            Err(Errno::CHILD) => return Ok(false),
            result => result.map_err(io::Error::from)?,
        };
        let mut table = lock(&self.table);
        let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) else {
            return Ok(true);
        };
        let ended = table.running.extract_if(.., |_, it| it.pid == pid).next();
        drop(table);
        if let Some((id, child)) = ended {
            self.report_end(id, child, status_of(status))?;
        }
        Ok(true)
    }

    fn report_end(&self, id: ProcessId, child: Child, status: Status) -> Result<()> {
        let may_blame_memory = match child.role {
            Role::Ordinary => false,
            Role::Main => true,
            // A shell that wraps the runtime passes a kill on as a status.
            Role::Runtime => i32::from(status.code()) == 128 + libc::SIGKILL,
        };
        child.runtime.iter().for_each(|it| it.flush_output());
        if may_blame_memory && memory::has_run_out() {
            self.link.send(Report::OutOfMemory, &[])?;
        }
        if child.role == Role::Main {
            self.finish()?;
        }
        Ok(self.link.send(Report::Ended(id, status), &[])?)
    }

    /// Kills all that is left, which would hold the main process's output open, and flushes its writes.
    fn finish(&self) -> Result<()> {
        lock(&self.table).has_main_ended = true;
        // To Linux, "group 1" is every process but init. There may be none.
        let _ = process::kill_process_group(Pid::INIT, Signal::KILL);
        if matches!(&self.root, Root::Host(root) if root.writable_folder.is_some()) {
            rustix::fs::sync();
        }
        // A file system stays busy, and a connection open, until its last user is gone.
        while (self.storage.is_kept() || self.has_network) && self.reap_one()? {}
        let flushed = self.storage.flush();
        if self.has_network {
            network::await_delivery();
        }
        flushed
    }
}

fn status_of(status: WaitStatus) -> Status {
    let byte = |number: i32| number.to_le_bytes()[0];
    match status.terminating_signal() {
        Some(signal) => Status::Killed(byte(signal)),
        None => Status::Exited(byte(status.exit_status().unwrap_or_default())),
    }
}
