//! containerd's task API, in terms of a [`Pod`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use containerd_shim_protos::api::*;
use containerd_shim_protos::events::task::{TaskPaused, TaskResumed};
use containerd_shim_protos::protobuf::MessageField;
use containerd_shim_protos::shim_async::Task;
use containerd_shim_protos::topics;
use containerd_shim_protos::ttrpc::asynchronous::TtrpcContext as Call;
use containerd_shim_protos::ttrpc::{self, Code};
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_sandbox::protocol::{Control, WindowSize};

use crate::events::pack;
use crate::pod::Pod;
use crate::process::State;
use crate::spec::{self, Resources};
use crate::statistics;

pub struct Service(pub Arc<Pod>);

fn status(error: Error) -> ttrpc::Error {
    let code = match error.kind() {
        ErrorKind::NotFound => Code::NOT_FOUND,
        ErrorKind::Invalid => Code::INVALID_ARGUMENT,
        ErrorKind::Busy => Code::FAILED_PRECONDITION,
        _ => Code::UNKNOWN,
    };
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, error.in_one_line()))
}

impl Service {
    /// On a task of its own, so that a caller who gives up leaves nothing half done.
    async fn run<T, F>(&self, work: impl FnOnce(Arc<Pod>) -> F) -> ttrpc::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let result = tokio::spawn(work(self.0.clone())).await;
        result
            .unwrap_or_else(|it| Err(Error::new(it)))
            .map_err(status)
    }

    async fn set_paused(&self, id: String, is_paused: bool) -> ttrpc::Result<Empty> {
        self.run(|pod| async move {
            let file = ("cgroup.freeze".into(), u8::from(is_paused).to_string());
            pod.control(&id, Control::Write(vec![file])).await?;
            pod.container(&id)?.is_paused.store(is_paused, Relaxed);
            if is_paused {
                let event = TaskPaused {
                    container_id: id,
                    ..Default::default()
                };
                pod.events.publish(topics::TASK_PAUSED_EVENT_TOPIC, &event);
            } else {
                let event = TaskResumed {
                    container_id: id,
                    ..Default::default()
                };
                pod.events.publish(topics::TASK_RESUMED_EVENT_TOPIC, &event);
            }
            Ok(Empty::new())
        })
        .await
    }
}

#[async_trait]
impl Task for Service {
    async fn create(
        &self,
        _: &Call,
        request: CreateTaskRequest,
    ) -> ttrpc::Result<CreateTaskResponse> {
        let pid = self
            .run(|pod| async move { pod.create(request).await })
            .await?;
        Ok(CreateTaskResponse {
            pid,
            ..Default::default()
        })
    }

    async fn exec(&self, _: &Call, request: ExecProcessRequest) -> ttrpc::Result<Empty> {
        self.run(|pod| async move { pod.add_exec(request).await })
            .await
            .map(|()| Empty::new())
    }

    async fn start(&self, _: &Call, request: StartRequest) -> ttrpc::Result<StartResponse> {
        let pid = self
            .run(|pod| async move { pod.start(&request.id, &request.exec_id).await })
            .await?;
        Ok(StartResponse {
            pid,
            ..Default::default()
        })
    }

    async fn state(&self, _: &Call, request: StateRequest) -> ttrpc::Result<StateResponse> {
        let container = self.0.container(&request.id).map_err(status)?;
        let process = container.process(&request.exec_id).map_err(status)?;
        let (state, exit) = match process.state() {
            State::Created => (Status::CREATED, None),
            State::Running(..) if container.is_paused.load(Relaxed) => (Status::PAUSED, None),
            State::Running(..) => (Status::RUNNING, None),
            State::Stopped(exit) => (Status::STOPPED, Some(exit)),
        };
        let paths = process.paths.clone();
        Ok(StateResponse {
            id: if request.exec_id.is_empty() {
                request.id
            } else {
                request.exec_id.clone()
            },
            exec_id: request.exec_id,
            bundle: container.bundle.clone(),
            pid: process.pid(),
            status: state.into(),
            stdin: paths.stdin,
            stdout: paths.stdout,
            stderr: paths.stderr,
            terminal: paths.is_terminal,
            exit_status: exit.map_or(0, |it| it.status),
            exited_at: exit.map(|it| it.at.into()).into(),
            ..Default::default()
        })
    }

    async fn wait(&self, _: &Call, request: WaitRequest) -> ttrpc::Result<WaitResponse> {
        let process = self
            .0
            .container(&request.id)
            .and_then(|it| it.process(&request.exec_id));
        let exit = process.map_err(status)?.wait().await;
        Ok(WaitResponse {
            exit_status: exit.status,
            exited_at: MessageField::some(exit.at.into()),
            ..Default::default()
        })
    }

    async fn kill(&self, _: &Call, request: KillRequest) -> ttrpc::Result<Empty> {
        self.run(|pod| async move {
            let signal = u8::try_from(request.signal).ok().filter(|&it| it <= 64);
            let signal = signal.ok_or_else(|| {
                Error::new("there is no such signal").with_kind(ErrorKind::Invalid)
            })?;
            pod.kill(&request.id, &request.exec_id, signal, request.all)
                .await
                .map(|()| Empty::new())
        })
        .await
    }

    async fn delete(&self, _: &Call, request: DeleteRequest) -> ttrpc::Result<DeleteResponse> {
        let (pid, exit) = self
            .run(|pod| async move { pod.delete(&request.id, &request.exec_id).await })
            .await?;
        Ok(DeleteResponse {
            pid,
            exit_status: exit.status,
            exited_at: MessageField::some(exit.at.into()),
            ..Default::default()
        })
    }

    async fn resize_pty(&self, _: &Call, request: ResizePtyRequest) -> ttrpc::Result<Empty> {
        let process = self
            .0
            .container(&request.id)
            .and_then(|it| it.process(&request.exec_id));
        let [rows, columns] =
            [request.height, request.width].map(|it| it.try_into().unwrap_or(u16::MAX));
        process
            .map_err(status)?
            .resize(self.0.guest(), WindowSize { rows, columns })
            .await;
        Ok(Empty::new())
    }

    async fn close_io(&self, _: &Call, request: CloseIORequest) -> ttrpc::Result<Empty> {
        let process = self
            .0
            .container(&request.id)
            .and_then(|it| it.process(&request.exec_id));
        let process = process.map_err(status)?;
        if request.stdin {
            process.close_input();
        }
        Ok(Empty::new())
    }

    async fn pause(&self, _: &Call, request: PauseRequest) -> ttrpc::Result<Empty> {
        self.set_paused(request.id, true).await
    }

    async fn resume(&self, _: &Call, request: ResumeRequest) -> ttrpc::Result<Empty> {
        self.set_paused(request.id, false).await
    }

    async fn update(&self, _: &Call, request: UpdateTaskRequest) -> ttrpc::Result<Empty> {
        self.run(|pod| async move {
            let resources: Resources = spec::from_json(&request.resources.value)?;
            pod.machine()?.check_room(resources.demand())?;
            let files = resources.files()?;
            pod.control(&request.id, Control::Write(files.into_iter().collect()))
                .await
                .map(|_| Empty::new())
        })
        .await
    }

    async fn stats(&self, _: &Call, request: StatsRequest) -> ttrpc::Result<StatsResponse> {
        let read = Control::Read(statistics::FILES.map(String::from).into());
        let texts = self
            .run(|pod| async move { pod.control(&request.id, read).await })
            .await?;
        Ok(StatsResponse {
            stats: MessageField::some(pack(&statistics::parse(&texts))),
            ..Default::default()
        })
    }

    /// A pid of the guest's would name some other process to a caller on the host.
    async fn pids(&self, _: &Call, request: PidsRequest) -> ttrpc::Result<PidsResponse> {
        let pid = self.0.container(&request.id).map_err(status)?.first.pid();
        Ok(PidsResponse {
            processes: vec![ProcessInfo {
                pid,
                ..Default::default()
            }],
            ..Default::default()
        })
    }

    async fn connect(&self, _: &Call, request: ConnectRequest) -> ttrpc::Result<ConnectResponse> {
        Ok(ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.0.container(&request.id).map_or(0, |it| it.first.pid()),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        })
    }

    async fn checkpoint(&self, _: &Call, _: CheckpointTaskRequest) -> ttrpc::Result<Empty> {
        let cause = "jumpjack makes no checkpoints, since their copies would share a layout";
        Err(ttrpc::Error::RpcStatus(ttrpc::get_status(
            Code::UNIMPLEMENTED,
            cause,
        )))
    }

    async fn shutdown(&self, _: &Call, _: ShutdownRequest) -> ttrpc::Result<Empty> {
        self.run(|pod| async move { pod.shut_down().await })
            .await
            .map(|()| Empty::new())
    }
}
