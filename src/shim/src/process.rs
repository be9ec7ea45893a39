//! One process of a container, as containerd knows it: created, running, and then stopped.

use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use containerd_shim_protos::events::task::{TaskExecStarted, TaskExit, TaskStart};
use containerd_shim_protos::protobuf::MessageField;
use containerd_shim_protos::topics;
use jumpjack_base::lock;
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_sandbox::protocol::{Launch, ProcessId, Request, WindowSize};
use tokio::sync::{self, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::events::Publisher;
use crate::guest::{Guest, PATIENCE};
use crate::stdio::{Files, Paths, Relay};

/// The status of a process whose microVM or shim has died, as containerd has it for the unknown.
pub const LOST: u32 = 255;
const NOT_STARTED: u32 = 128;
const KILLED: u32 = 128 + 9;
/// A process may have left its output to children that never close it.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum State {
    Created,
    /// With its id for init, and its pid in the guest.
    Running(ProcessId, u32),
    Stopped(Exit),
}

#[derive(Clone, Copy)]
pub struct Exit {
    pub status: u32,
    pub at: SystemTime,
}

pub struct Process {
    pub container: String,
    /// Empty for the container's first process.
    pub exec: String,
    pub paths: Paths,
    /// Until it starts. The lock is held while it does.
    files: sync::Mutex<Option<Files>>,
    input_holder: Mutex<Option<File>>,
    relay: Mutex<Option<Arc<Relay>>>,
    /// The pid on the host that containerd knows it by.
    pid: Mutex<u32>,
    size: Mutex<Option<WindowSize>>,
    state: watch::Sender<State>,
    events: Publisher,
}

impl Process {
    pub async fn create(
        container: &str,
        exec: &str,
        paths: Paths,
        pid: u32,
        events: Publisher,
    ) -> Result<Arc<Self>> {
        let named = paths.clone();
        let opened = timeout(PATIENCE, spawn_blocking(move || named.open())).await;
        let opened = opened.map_err(|_| Error::new("nobody reads the FIFOs for the output"))?;
        let (files, input_holder) = opened.map_err(Error::new)??;
        Ok(Arc::new(Self {
            container: container.into(),
            exec: exec.into(),
            paths,
            files: Some(files).into(),
            input_holder: input_holder.into(),
            relay: None.into(),
            pid: pid.into(),
            size: None.into(),
            state: watch::Sender::new(State::Created),
            events,
        }))
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub fn pid(&self) -> u32 {
        *lock(&self.pid)
    }

    /// `prepare` gives the guest, what it is to start, and the pid to go by from now on.
    pub async fn start<'a>(
        self: &Arc<Self>,
        prepare: impl Future<Output = Result<(&'a Guest, Launch, u32)>>,
    ) -> Result<()> {
        let mut unstarted = self.files.lock().await;
        let files = unstarted
            .take()
            .ok_or_else(|| busy("the process has been started before"))?;
        let launch = async {
            let (guest, mut launch, pid) = prepare.await?;
            (launch.streams, *lock(&self.pid)) = (self.paths.streams(), pid);
            Ok((guest, guest.launch(launch).await?))
        };
        let (guest, launched) = launch
            .await
            .inspect_err(|_: &Error| _ = self.stop(NOT_STARTED))?;
        self.state
            .send_replace(State::Running(launched.process.id, launched.pid));
        let relay = Arc::new(files.relay(launched.process, launched.link));
        *lock(&self.relay) = Some(relay.clone());
        self.publish_start();
        let process = self.clone();
        tokio::spawn(async move {
            let status = launched.end.await.map_or(LOST, |it| it.code().into());
            if status == KILLED {
                // If that was for memory, containerd must know so before it looks for a reason.
                process.events.flush().await;
            }
            process.publish_exit(process.stop(status));
            if process.exec.is_empty() {
                relay.end_in_time().await;
            }
        });
        let size = *lock(&self.size);
        if let Some(size) = size {
            self.resize(Some(guest), size).await;
        }
        Ok(())
    }

    fn stop(&self, status: u32) -> Exit {
        let exit = Exit {
            status,
            at: SystemTime::now(),
        };
        self.state.send_replace(State::Stopped(exit));
        self.close_input();
        exit
    }

    /// Stops it as if by the signal, unless it has started. It waits for a start that is under way.
    pub async fn cancel(&self, signal: u8) -> bool {
        let was_created = self.files.lock().await.take().is_some();
        if was_created {
            self.publish_exit(self.stop(128 + u32::from(signal)));
        }
        was_created
    }

    pub async fn wait(&self) -> Exit {
        let mut states = self.state.subscribe();
        loop {
            if let State::Stopped(exit) = *states.borrow_and_update() {
                return exit;
            }
            states.changed().await.expect("this holds the sender");
        }
    }

    /// Fails if it runs. Otherwise it waits a little for the last of the output.
    pub async fn finish(&self) -> Result<Exit> {
        self.cancel(9).await;
        let State::Stopped(exit) = self.state() else {
            return Err(busy("the process runs"));
        };
        let relay = lock(&self.relay).take();
        if let Some(relay) = relay {
            let _ = timeout(DRAIN_TIMEOUT, relay.await_delivery()).await;
        }
        Ok(exit)
    }

    pub fn close_input(&self) {
        lock(&self.input_holder).take();
    }

    pub async fn resize(&self, guest: Option<&Guest>, size: WindowSize) {
        *lock(&self.size) = Some(size);
        if let (State::Running(id, _), Some(guest)) = (self.state(), guest) {
            guest.send(Request::Resize(id, size)).await;
        }
    }

    fn publish_start(&self) {
        let (container_id, exec_id, pid) = (self.container.clone(), self.exec.clone(), self.pid());
        if exec_id.is_empty() {
            let event = TaskStart {
                container_id,
                pid,
                ..Default::default()
            };
            self.events.publish(topics::TASK_START_EVENT_TOPIC, &event);
        } else {
            let event = TaskExecStarted {
                container_id,
                exec_id,
                pid,
                ..Default::default()
            };
            self.events
                .publish(topics::TASK_EXEC_STARTED_EVENT_TOPIC, &event);
        }
    }

    fn publish_exit(&self, exit: Exit) {
        let event = TaskExit {
            container_id: self.container.clone(),
            id: if self.exec.is_empty() {
                &self.container
            } else {
                &self.exec
            }
            .clone(),
            pid: self.pid(),
            exit_status: exit.status,
            exited_at: MessageField::some(exit.at.into()),
            ..TaskExit::default()
        };
        self.events.publish(topics::TASK_EXIT_EVENT_TOPIC, &event);
    }
}

/// For a request that does not fit the state.
pub fn busy(cause: &str) -> Error {
    Error::new(cause).with_kind(ErrorKind::Busy)
}
