//! The processes in a pod's containers: their streams, their signals and their ends.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::File;
use std::sync::{Arc, Condvar, Mutex};
use std::{io, thread};

use jumpjack_error::Result;
use jumpjack_init::lock;
use jumpjack_init::protocol::{
    ContainerId, Incoming, Launch, Link, Outgoing, ProcessId, Report, Status, StreamId, WindowSize,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, WaitId, WaitIdOptions, WaitOptions};

use super::cgroup::{self, MemoryEvents};
use super::launch::Runtime;
use crate::spawn;
use crate::supervisor::status_of;

pub struct Processes {
    link: Link,
    /// It is held across each spawn and each reaping, so a listed pid is never another process's.
    table: Mutex<Table>,
    spawned: Condvar,
}

#[derive(Default)]
struct Table {
    starting: BTreeMap<ProcessId, Starting>,
    running: BTreeMap<ProcessId, Running>,
    /// The ends of unknown processes while any runtime runs. It may yet name one of them.
    unclaimed: BTreeMap<i32, Status>,
    /// For each container that runs: how many kills for memory have been reported.
    oom_kills: BTreeMap<ContainerId, u64>,
}

struct Starting {
    runtime: Runtime,
    launch: Launch,
    streams: (Incoming, Outgoing, Outgoing),
}

struct Running {
    pid: Pid,
    /// The container that ends with it.
    leads: Option<ContainerId>,
    terminal: Option<File>,
}

/// Any signal, real-time ones too. A process that has ended is no error.
pub fn signal(pid: i32, number: u8) {
    // SAFETY: this takes no pointer.
    unsafe { libc::kill(pid, number.into()) };
}

impl Processes {
    pub fn watch(link: Link) -> Result<Arc<Self>> {
        let processes = Arc::new(Self {
            link,
            table: Mutex::default(),
            spawned: Condvar::new(),
        });
        let (reaper, watcher) = (processes.clone(), processes.clone());
        let events = MemoryEvents::open()?;
        thread::spawn(move || {
            let Err(error) = reaper.reap_for_ever();
            reaper.link.send(Report::Failed(error), &[])
        });
        thread::spawn(move || -> io::Result<()> {
            loop {
                events.await_change()?;
                watcher.report_oom_kills(&mut lock(&watcher.table))?;
            }
        });
        Ok(processes)
    }

    /// A process that cannot start is reported, and is no error of init's.
    pub fn launch(&self, id: ProcessId, launch: Launch) -> io::Result<()> {
        let streams = (
            self.link.incoming(StreamId::Stdin(id)),
            self.link.outgoing(StreamId::Stdout(id)),
            self.link.outgoing(StreamId::Stderr(id)),
        );
        let mut table = lock(&self.table);
        let runtime = match Runtime::start(id, &launch) {
            Ok(runtime) => runtime,
            Err(error) => return self.link.send(Report::NotStarted(id, error), &[]),
        };
        let starting = Starting {
            runtime,
            launch,
            streams,
        };
        table.starting.insert(id, starting);
        self.spawned.notify_one();
        Ok(())
    }

    pub fn signal(&self, id: ProcessId, number: u8) {
        if let Some(process) = lock(&self.table).running.get(&id) {
            signal(process.pid.as_raw_pid(), number);
        }
    }

    pub fn resize(&self, id: ProcessId, size: WindowSize) {
        let table = lock(&self.table);
        if let Some(terminal) = table.running.get(&id).and_then(|it| it.terminal.as_ref()) {
            // The process may have hung it up.
            let _ = spawn::resize(terminal, size);
        }
    }

    fn reap_for_ever(&self) -> Result<Infallible> {
        let peek = || process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        loop {
            if let Err(Errno::CHILD) = retry_on_intr(peek) {
                let has_none = |it: &mut Table| it.starting.is_empty() && it.running.is_empty();
                drop(self.spawned.wait_while(lock(&self.table), has_none));
            }
            let mut table = lock(&self.table);
            if let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                self.on_end(&mut table, pid, status_of(status))?;
            }
        }
    }

    fn on_end(&self, table: &mut Table, pid: Pid, status: Status) -> Result<()> {
        let runtime = (table.starting.extract_if(.., |_, it| it.runtime.pid == pid)).next();
        let process = table.running.extract_if(.., |_, it| it.pid == pid).next();
        if let Some((id, starting)) = runtime {
            self.adopt(table, id, starting, status)?;
        } else if let Some((id, process)) = process {
            self.report_oom_kills(table)?;
            if let Some(container) = process.leads {
                table.oom_kills.remove(&container);
                // In a pid namespace that is shared, the others would go on.
                cgroup::write(container, "cgroup.kill", "1")?;
            }
            self.link.send(Report::Ended(id, status), &[])?;
        } else {
            table.unclaimed.insert(pid.as_raw_pid(), status);
        }
        if table.starting.is_empty() {
            table.unclaimed.clear();
        }
        Ok(())
    }

    /// Takes over the process of a runtime that has ended with `status`.
    fn adopt(&self, table: &mut Table, id: ProcessId, it: Starting, status: Status) -> Result<()> {
        let (pid, ends) = match it.runtime.finish(status) {
            Ok(left) => left,
            Err(error) => return Ok(self.link.send(Report::NotStarted(id, error), &[])?),
        };
        let process = Running {
            pid,
            leads: (!it.launch.is_exec).then_some(it.launch.container),
            terminal: (it.launch.streams.terminal).and_then(|_| ends.stdout.try_clone().ok()),
        };
        table.oom_kills.extend(process.leads.map(|it| (it, 0)));
        table.running.insert(id, process);
        let number = pid.as_raw_pid();
        self.link
            .send(Report::Started(id, number.cast_unsigned()), &[])?;
        let (mut stdin, stdout, stderr) = it.streams;
        thread::spawn(move || stdout.send_all(ends.stdout));
        if let Some(pipe) = ends.stderr {
            thread::spawn(move || stderr.send_all(pipe));
        }
        if let Some(mut pipe) = ends.stdin {
            thread::spawn(move || io::copy(&mut stdin, &mut pipe));
        }
        match table.unclaimed.remove(&number) {
            Some(status) => self.on_end(table, pid, status),
            None => Ok(()),
        }
    }

    fn report_oom_kills(&self, table: &mut Table) -> io::Result<()> {
        for (&container, reported) in &mut table.oom_kills {
            let count = cgroup::oom_kills(container);
            if count > *reported {
                *reported = count;
                self.link.send(Report::OomKilled(container), &[])?;
            }
        }
        Ok(())
    }
}
