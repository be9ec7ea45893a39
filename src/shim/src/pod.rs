//! The containers of one microVM, and what containerd can do with them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use containerd_shim_protos::api::{CreateTaskRequest, ExecProcessRequest};
use containerd_shim_protos::events::task::{
    TaskCreate, TaskDelete, TaskExecAdded, TaskIO, TaskOOM,
};
use containerd_shim_protos::protobuf::MessageField;
use containerd_shim_protos::topics;
use jumpjack_base::lock;
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_sandbox::protocol::{ContainerId, Control, Launch, Request};
use tokio::sync::{self, Notify};
use tokio::time::timeout;

use crate::container::{Container, StandIn, share_mounts};
use crate::events::Publisher;
use crate::guest::{Guest, Observer, PATIENCE};
use crate::log;
use crate::machine::Machine;
use crate::process::{Exit, Process, State, busy};
use crate::settings::Settings;
use crate::spec::{self, Spec, refusal};
use crate::stdio::Paths;

const SIGKILL: u8 = 9;

pub struct Pod {
    /// That of its first container, with which the microVM begins and ends.
    id: String,
    pub events: Publisher,
    machine: OnceLock<Machine>,
    containers: Mutex<BTreeMap<String, Arc<Container>>>,
    /// The last container's number. It is held while a container or a process is added or removed.
    changing: sync::Mutex<ContainerId>,
    shutdown: Notify,
}

fn not_found(cause: impl std::fmt::Display) -> Error {
    Error::new(cause).with_kind(ErrorKind::NotFound)
}

impl Pod {
    pub fn new(id: String, events: Publisher) -> Self {
        Self {
            id,
            events,
            machine: OnceLock::new(),
            containers: Mutex::default(),
            changing: sync::Mutex::default(),
            shutdown: Notify::new(),
        }
    }

    pub fn container(&self, id: &str) -> Result<Arc<Container>> {
        let found = lock(&self.containers).get(id).cloned();
        found.ok_or_else(|| not_found(format!("there is no container {id:?}")))
    }

    pub fn machine(&self) -> Result<&Machine> {
        self.machine
            .get()
            .ok_or_else(|| busy("the pod's microVM has ended").help("make the pod anew"))
    }

    pub fn guest(&self) -> Option<&Guest> {
        Some(&self.machine.get()?.booted()?.guest)
    }

    pub async fn create(&self, request: CreateTaskRequest) -> Result<u32> {
        let mut last = self.changing.lock().await;
        let (id, bundle) = (&request.id, Path::new(&request.bundle));
        if self.container(id).is_ok() {
            return Err(busy("the container exists"));
        }
        if !request.checkpoint.is_empty() {
            return Err(refusal("a checkpoint", "start it afresh"));
        }
        let mut spec = Spec::read(bundle)?;
        spec.check()?;
        let stand_in = (*id != self.id).then(StandIn::start).transpose()?;
        let pid = stand_in.as_ref().map_or(std::process::id(), |it| it.pid);
        let paths = Paths {
            stdin: request.stdin.clone(),
            stdout: request.stdout.clone(),
            stderr: request.stderr.clone(),
            is_terminal: request.terminal,
        };
        spec.process.terminal = paths.is_terminal;
        let first = Process::create(id, "", paths, pid, self.events.clone()).await?;
        if *id == self.id && self.machine.get().is_none() {
            let settings = Settings::from_options(request.options.as_ref())?;
            let _ = self
                .machine
                .set(Machine::prepare(id, bundle, &spec, &settings)?);
        }
        let (folder, root) = (bundle.to_owned(), request.rootfs.clone());
        let share = move |share: &mut _| {
            share_mounts(&mut spec, &folder, &root, share).map(|it| (spec, it))
        };
        let (spec, shares) = self.machine()?.with_share(share).await?;
        *last += 1;
        let container = Container {
            number: *last,
            bundle: request.bundle.clone(),
            spec,
            shares,
            first,
            execs: Mutex::default(),
            is_paused: false.into(),
            oom_kills: Mutex::default(),
            _stand_in: stand_in,
        };
        lock(&self.containers).insert(id.clone(), container.into());
        let io = TaskIO {
            stdin: request.stdin,
            stdout: request.stdout,
            stderr: request.stderr,
            terminal: request.terminal,
            ..TaskIO::default()
        };
        let event = TaskCreate {
            container_id: request.id,
            bundle: request.bundle,
            rootfs: request.rootfs,
            io: MessageField::some(io),
            pid,
            ..TaskCreate::default()
        };
        self.events.publish(topics::TASK_CREATE_EVENT_TOPIC, &event);
        Ok(pid)
    }

    pub async fn add_exec(&self, request: ExecProcessRequest) -> Result<()> {
        let _changing = self.changing.lock().await;
        let container = self.running(&request.id)?;
        if container.process(&request.exec_id).is_ok() {
            return Err(busy("the process exists"));
        }
        let mut spec: spec::Process = spec::from_json(&request.spec.value)?;
        spec.check()?;
        spec.terminal = request.terminal;
        let paths = Paths {
            stdin: request.stdin,
            stdout: request.stdout,
            stderr: request.stderr,
            is_terminal: request.terminal,
        };
        let (pid, events) = (container.first.pid(), self.events.clone());
        let process = Process::create(&request.id, &request.exec_id, paths, pid, events).await?;
        let spec = serde_json::to_string(&spec).map_err(Error::new)?;
        lock(&container.execs).insert(request.exec_id.clone(), (process, spec));
        let event = TaskExecAdded {
            container_id: request.id,
            exec_id: request.exec_id,
            ..Default::default()
        };
        self.events
            .publish(topics::TASK_EXEC_ADDED_EVENT_TOPIC, &event);
        Ok(())
    }

    fn running(&self, id: &str) -> Result<Arc<Container>> {
        let container = self.container(id)?;
        match container.first.state() {
            State::Running(..) => Ok(container),
            _ => Err(busy("the container does not run")),
        }
    }

    pub async fn start(self: &Arc<Self>, id: &str, exec: &str) -> Result<u32> {
        let container = self.container(id)?;
        let process = container.process(exec)?;
        let prepare = async {
            let launch = match exec {
                "" => Launch {
                    shares: container.shares.clone(),
                    ..container
                        .spec
                        .clone()
                        .into_launch(container.number, |it| self.guest_pid(it))?
                },
                _ if container.is_paused.load(Relaxed) => {
                    return Err(busy("the container is paused"));
                }
                _ => Launch {
                    container: self.running(id)?.number,
                    is_exec: true,
                    spec: lock(&container.execs)
                        .get(exec)
                        .map(|it| it.1.clone())
                        .unwrap_or_default(),
                    ..Launch::default()
                },
            };
            let booted = self.machine()?.boot(Arc::downgrade(self)).await?;
            Ok((
                &booted.guest,
                launch,
                if id == self.id {
                    booted.pid
                } else {
                    process.pid()
                },
            ))
        };
        process.start(prepare).await.map(|()| process.pid())
    }

    fn guest_pid(&self, host: u32) -> Option<u32> {
        lock(&self.containers)
            .values()
            .find_map(|it| match it.first.state() {
                State::Running(_, pid) if it.first.pid() == host => Some(pid),
                _ => None,
            })
    }

    pub async fn kill(&self, id: &str, exec: &str, signal: u8, is_for_all: bool) -> Result<()> {
        let container = self.container(id)?;
        let process = container.process(exec)?;
        if signal != 0 && process.cancel(signal).await {
            return Ok(());
        }
        let (State::Running(number, _), Some(guest)) = (process.state(), self.guest()) else {
            return Err(not_found("the process does not run"));
        };
        if signal == SIGKILL && exec.is_empty() {
            tokio::spawn(enforce_kill(guest.clone(), process));
        }
        if is_for_all && exec.is_empty() {
            return guest
                .control(container.number, Control::SignalAll(signal))
                .await
                .map(drop);
        }
        guest.send(Request::Signal(number, signal)).await;
        Ok(())
    }

    /// For a container that has started. Its cgroup stays until it is deleted.
    pub async fn control(&self, id: &str, control: Control) -> Result<Vec<String>> {
        let (container, guest) = (self.container(id)?, self.guest());
        let guest = guest.filter(|_| !matches!(container.first.state(), State::Created));
        guest
            .ok_or_else(|| busy("the container has not started"))?
            .control(container.number, control)
            .await
    }

    /// Gives the process's pid and its end.
    pub async fn delete(&self, id: &str, exec: &str) -> Result<(u32, Exit)> {
        let process = self.container(id)?.process(exec)?;
        let (exit, pid) = (process.finish().await?, process.pid());
        let _changing = self.changing.lock().await;
        let container = self.container(id)?;
        if !exec.is_empty() {
            lock(&container.execs).remove(exec);
            return Ok((pid, exit));
        }
        if id == self.id {
            self.machine()?.end().await?;
        }
        lock(&self.containers).remove(id);
        let execs = std::mem::take(&mut *lock(&container.execs));
        for (process, _) in execs.values() {
            process.cancel(SIGKILL).await;
        }
        let shares = container.shares.clone();
        let released = self
            .machine()?
            .with_share(move |it| it.release(&shares))
            .await?;
        if let Some(guest) = self.guest()
            && let Err(error) = guest
                .control(container.number, Control::Remove(released))
                .await
            && error.kind() != ErrorKind::NotFound
        {
            log::warn(&self.id, &error);
        }
        let event = TaskDelete {
            container_id: id.into(),
            pid,
            exit_status: exit.status,
            exited_at: MessageField::some(exit.at.into()),
            ..TaskDelete::default()
        };
        self.events.publish(topics::TASK_DELETE_EVENT_TOPIC, &event);
        Ok((pid, exit))
    }

    /// containerd asks for this after each container, and it is meant for the last.
    pub async fn shut_down(&self) -> Result<()> {
        let _changing = self.changing.lock().await;
        if !lock(&self.containers).is_empty() {
            return Ok(());
        }
        let ended = match self.machine.get() {
            Some(machine) => machine.end().await,
            None => Ok(()),
        };
        self.shutdown.notify_one();
        ended
    }

    pub async fn await_shutdown(&self) {
        self.shutdown.notified().await;
    }
}

/// A guest that ignored SIGKILL could keep its pod from ever being removed.
async fn enforce_kill(guest: Guest, process: Arc<Process>) {
    if timeout(PATIENCE, process.wait()).await.is_err() {
        guest
            .end(Some(Error::new(format!(
                "a process still ran {PATIENCE:?} after SIGKILL"
            ))))
            .await;
    }
}

impl Observer for Weak<Pod> {
    fn on_oom_kill(&self, number: ContainerId) {
        let Some(pod) = self.upgrade() else { return };
        for (id, container) in lock(&pod.containers)
            .iter()
            .filter(|it| it.1.number == number)
        {
            let event = TaskOOM {
                container_id: id.clone(),
                ..TaskOOM::default()
            };
            let repeats = &mut lock(&container.oom_kills);
            pod.events
                .publish_repeated(repeats, topics::TASK_OOM_EVENT_TOPIC, &event);
        }
    }

    fn on_failure(&self, cause: &Error) {
        self.upgrade().inspect(|pod| log::warn(&pod.id, cause));
    }
}
