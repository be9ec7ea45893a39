//! The processes that the host has started: their streams, their signals, and the one reaper.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Condvar, Mutex, Once, OnceLock};
use std::{io, thread};

use jumpjack_error::{Error, Result};
use jumpjack_init::function::Api;
use jumpjack_init::lock;
use jumpjack_init::protocol::{
    Incoming, Invocation, Link, Outgoing, Process, ProcessId, Report, Role, Root, Setup,
    ShutdownReason, Status, StreamId, WindowSize,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

use crate::function::Function;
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
    /// It outlives the runtime, for the sake of the extensions.
    function: OnceLock<(ProcessId, Arc<Api>)>,
}

#[derive(Default)]
struct Table {
    running: BTreeMap<ProcessId, Child>,
    extensions: Vec<(Pid, String)>,
    has_main_ended: bool,
}

struct Child {
    pid: Pid,
    role: Role,
    terminal: Option<File>,
}

/// A process's standard input and error, on the link to the host.
pub struct SideStreams(Incoming, Outgoing);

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
            function: OnceLock::new(),
        })
    }

    /// A process that cannot start is reported, and is no error of init's.
    pub fn spawn(self: &Arc<Self>, id: ProcessId, process: Process) -> Result<()> {
        let role = process.role;
        if let Err(error) = self.start_by_role(id, process) {
            if role == Role::Main {
                self.finish()?;
            }
            self.link.send(Report::NotStarted(id, error), &[])?;
        }
        // Not before, so that they do not delay the first process.
        self.threads.call_once(|| self.start_threads());
        Ok(())
    }

    fn start_by_role(self: &Arc<Self>, id: ProcessId, process: Process) -> Result<()> {
        let [stdout, stderr] =
            [StreamId::Stdout(id), StreamId::Stderr(id)].map(|it| self.link.outgoing(it));
        let streams = SideStreams(self.link.incoming(StreamId::Stdin(id)), stderr);
        if process.role != Role::Runtime {
            return self.start(id, &process, streams, |pipe| {
                thread::spawn(move || stdout.send_all(pipe));
                Ok(())
            });
        }
        let function = Function::prepare(process, &self.link, stdout, self.storage.scratch())?;
        (self.function.set((id, function.api.clone())))
            .map_err(|_| Error::new("the guest has had a runtime already"))?;
        function.start(self, id, streams)
    }

    /// `relay` gets the standard output, before the process's end can be reported. When a copy fails,
    /// both its ends close, and so the failure travels on as it would in a pipeline.
    pub fn start(
        &self,
        id: ProcessId,
        process: &Process,
        SideStreams(mut stdin, stderr): SideStreams,
        relay: impl FnOnce(File) -> io::Result<()>,
    ) -> Result<()> {
        let mut table = lock(&self.table);
        if table.has_main_ended {
            return Err(Error::new("the guest's main process has ended"));
        }
        let (pid, ends) = spawn::start(process)?;
        let child = Child {
            pid,
            role: process.role,
            terminal: (process.streams.terminal).and_then(|_| ends.stdout.try_clone().ok()),
        };
        relay(ends.stdout)?;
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

    /// The host does not know this process, so its end is told to the function's API.
    pub fn start_extension(
        &self,
        name: String,
        process: &Process,
        relay: impl FnOnce(File) -> io::Result<()>,
    ) -> Result<()> {
        let mut table = lock(&self.table);
        let (pid, ends) = spawn::start(process)?;
        table.extensions.push((pid, name));
        self.spawned.notify_one();
        Ok(relay(ends.stdout)?)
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

    fn api(&self) -> Option<&Api> {
        self.function.get().map(|it| &*it.1)
    }

    pub fn invoke(&self, invocation: Invocation, event: Vec<u8>) -> io::Result<()> {
        (self.api()).map_or(Ok(()), |api| api.deliver(invocation, event))
    }

    /// On a thread of its own, since the output only flows while the host's frames are read.
    pub fn shut_down_function(self: &Arc<Self>, reason: ShutdownReason) {
        let supervisor = self.clone();
        thread::spawn(move || {
            let Some((id, api)) = supervisor.function.get() else {
                return supervisor.link.send(Report::ShutDown, &[]);
            };
            // To its whole group, as the runtime is often the child of a shell.
            api.shut_down(reason, &|signal| {
                if let Some(child) = lock(&supervisor.table).running.get(id) {
                    let _ = process::kill_process_group(child.pid, signal);
                }
            })
        });
    }

    fn reap_for_ever(&self) -> Result<std::convert::Infallible> {
        loop {
            while self.reap_one()? {}
            let has_none =
                |table: &mut Table| table.running.is_empty() && table.extensions.is_empty();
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
        let extension = table.extensions.extract_if(.., |it| it.0 == pid).next();
        drop(table);
        if let (Some((_, name)), Some(api)) = (extension, self.api()) {
            self.report_extension_end(api, &name, status_of(status))?;
        }
        if let Some((id, child)) = ended {
            self.report_end(id, child, status_of(status))?;
        }
        Ok(true)
    }

    fn report_extension_end(&self, api: &Api, name: &str, status: Status) -> io::Result<()> {
        if was_killed(status) && memory::has_run_out() {
            api.flush_output();
            self.link.send(Report::OutOfMemory, &[])?;
        }
        api.on_extension_exit(name, status)
    }

    fn report_end(&self, id: ProcessId, child: Child, status: Status) -> Result<()> {
        let may_blame_memory = match child.role {
            Role::Ordinary => false,
            Role::Main => true,
            Role::Runtime => was_killed(status),
        };
        let api = self.api().filter(|_| child.role == Role::Runtime);
        api.inspect(|it| it.flush_output());
        if may_blame_memory && memory::has_run_out() {
            self.link.send(Report::OutOfMemory, &[])?;
        }
        if child.role == Role::Main {
            self.finish()?;
        }
        self.link.send(Report::Ended(id, status), &[])?;
        // Only now, so that the end of a shutdown is reported after this.
        Ok(api.map_or(Ok(()), |it| it.set_runtime_running(false))?)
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

/// A shell that wraps a program passes a kill on as a status.
fn was_killed(status: Status) -> bool {
    i32::from(status.code()) == 128 + libc::SIGKILL
}

pub fn status_of(status: WaitStatus) -> Status {
    let byte = |number: i32| number.to_le_bytes()[0];
    match status.terminating_signal() {
        Some(signal) => Status::Killed(byte(signal)),
        None => Status::Exited(byte(status.exit_status().unwrap_or_default())),
    }
}
