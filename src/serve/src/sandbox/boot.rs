//! From nothing to a runtime that asks for its first event.

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_sandbox::api::RandomizationBody;
use jumpjack_sandbox::kernel::Randomization;
use jumpjack_sandbox::network::Uplink;
use jumpjack_sandbox::protocol::{self, Report};
use jumpjack_sandbox::{Connection, Vm};
use serde_json::json;
use tempfile::TempPath;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::guest::{Guest, out_of_turn, setup_fault};
use super::{Sandbox, log_monitor, settings};
use crate::call::Fault;
use crate::log::{Level, millis};

/// The most of a monitor's log that reaches ours. A sound monitor writes far less.
const MAX_MONITOR_LOG: usize = 64 << 10;

/// A guest that is set up, and has no runtime yet.
pub(super) struct Booted {
    pub connection: Connection,
    layout: RandomizationBody,
    pub began: Instant,
}

impl Sandbox {
    pub(super) async fn start(&mut self, uplink: Option<&Uplink>) -> Result<(), Fault> {
        let booted = self.boot(uplink).await?;
        self.start_runtime(booted).await
    }

    pub(super) async fn boot(&mut self, uplink: Option<&Uplink>) -> Result<Booted, Fault> {
        let revision = self.revision.clone();
        let (function, began) = (&revision.function, Instant::now());
        let scratch = self.start_monitor(uplink).await.map_err(Fault::Setup)?;
        let (limit, deadline) = (function.start_timeout, began + function.start_timeout);
        let too_slow = |_| {
            let error = Error::new(format!("its microVM was not up after {limit:?}"));
            Err(error
                .with_kind(ErrorKind::TimedOut)
                .help("raise start_timeout"))
        };
        let booted = timeout_at(deadline, self.await_init()).await;
        let (connection, layout) = booted.unwrap_or_else(too_slow).map_err(Fault::Setup)?;
        // With no name, what the function writes goes with its monitor, however that ends.
        drop(scratch);
        connection.send(protocol::Request::SetUp(settings::setup(function, uplink)));
        Ok(Booted {
            connection,
            layout,
            began,
        })
    }

    pub(super) async fn start_runtime(
        &mut self,
        Booted {
            mut connection,
            layout,
            began,
        }: Booted,
    ) -> Result<(), Fault> {
        let (deployment, revision) = (self.deployment.clone(), self.revision.clone());
        let (plan, function) = (&deployment.host.plan, &revision.function);
        let (limit, deadline) = (function.start_timeout, began + function.start_timeout);
        let runtime = connection.spawn(settings::runtime(plan, function, self.id));
        self.guest = Some(Guest::new(connection, runtime.stdout));
        (timeout_at(deadline, self.await_runtime()).await).map_err(|_| Fault::Overran(limit))??;
        (deployment.metrics.start_seconds).observe(began.elapsed().as_secs_f64());
        let pid = self.vm.as_ref().and_then(Vm::pid);
        let mut details = json!({"sandbox": self.id, "pid": pid, "start_ms": millis(began.elapsed()), "randomization": layout.mode, "fingerprint": layout.fingerprint});
        if let Some(signed) = &function.root.signed {
            details["image_version"] = signed.version.into();
        }
        deployment.log(Level::Info, "sandbox_ready", details);
        Ok(())
    }

    /// Gives the name of its scratch disk.
    async fn start_monitor(&mut self, uplink: Option<&Uplink>) -> Result<TempPath> {
        let (host, revision, id) = (self.deployment.host.clone(), self.revision.clone(), self.id);
        revision.check()?;
        let mut config = settings::config(&host.plan, &revision.function, uplink);
        let make = move || {
            let scratch = host.scratch.make(revision.function.scratch)?;
            let task = revision.task_disk(&host.cells)?;
            settings::add_disks(
                &mut config,
                &scratch,
                task.as_ref().map(|it| it.path.clone()),
            );
            let cell = host.cells.make(id, &mut config, &revision.function.cgroup);
            cell.map(|cell| (cell, config, scratch, task))
        };
        let (cell, config, scratch, task) = spawn_blocking(make).await.map_err(Error::new)??;
        self.task_disk = task;
        let (deployment, mut logged) = (self.deployment.clone(), 0);
        let on_warning = move |text: &str| {
            logged += text.len() + 1;
            if logged <= MAX_MONITOR_LOG {
                log_monitor(&deployment, id, text);
            }
        };
        // Not on the blocking thread, whose end would kill the monitor.
        if let Some(pid) = self.vm.insert(Vm::boot(cell, config, on_warning)?).pid() {
            self.deployment.usage.add(id, pid)?;
        }
        Ok(scratch)
    }

    /// The layout is asked for before the function starts: until then, the monitor can be trusted.
    async fn await_init(&mut self) -> Result<(Connection, RandomizationBody)> {
        let vm = self.vm.as_mut().expect("it has been started");
        let (api, connection) = (vm.api(), vm.connect().await);
        if matches!(&connection, Err(error) if error.kind() == ErrorKind::Unavailable) {
            return Err(self.end_vm().await.unwrap_or_else(|| {
                Error::new("its microVM ended before init was up")
                    .help("give it more memory; `jumpjack run` with the same --kernel and --memory shows the kernel's log")
            }));
        }
        let connection = connection?;
        self.vm.iter().try_for_each(Vm::seal_jail)?;
        let layout = (spawn_blocking(move || api.randomization())
            .await
            .map_err(Error::new)?)
        .context(|| "cannot ask the monitor for the layout")?;
        if layout.mode != "fgkaslr" && self.revision.function.replication.is_some() {
            return Err(Error::new(
                "its kernel has no fgkaslr, so one exploit could take all of its replicas",
            )
            .help(
                "use the microvm kernel, or one that `jumpjack kernel inspect` shows with fgkaslr",
            ));
        }
        if layout.mode == "none" && self.deployment.host.plan.randomization != Randomization::None {
            return Err(Error::new(
                "the kernel cannot be randomized, so all sandboxes would share a layout",
            )
            .help(
                "use a kernel with CONFIG_RANDOMIZE_BASE, or accept that with --randomization none",
            ));
        }
        Ok((connection, layout))
    }

    /// Returns once the runtime asks for its first event.
    async fn await_runtime(&mut self) -> Result<(), Fault> {
        loop {
            return match self.next().await? {
                (Report::Ready, _) => continue,
                (Report::Waiting, _) => Ok(()),
                (Report::Answered { is_error: true, .. }, why) => Err(Fault::Reported(why)),
                // The deployer has chosen the entry point, and is the one to be told.
                (Report::NotStarted(_, error), _) if self.deployment.is_deployed => {
                    let why = json!({"errorType": "Runtime.InvalidEntrypoint", "errorMessage": error.to_string()});
                    Err(Fault::Reported(why.to_string().into()))
                }
                (Report::Failed(error) | Report::NotStarted(_, error), _) => {
                    Err(setup_fault(error))
                }
                _ => Err(out_of_turn()),
            };
        }
    }
}
