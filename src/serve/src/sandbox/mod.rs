//! One microVM's life: its boot, its calls, and its end. Every wait on the guest has a timer of the host's.

mod output;
mod settings;
mod token_bucket;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_sandbox::api::RandomizationBody;
use jumpjack_sandbox::kernel::Randomization;
use jumpjack_sandbox::network::Uplink;
use jumpjack_sandbox::protocol::{self, Incoming, Invocation, Report, Status};
use jumpjack_sandbox::{Connection, Event, Vm};
use output::Output;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use crate::call::{Answer, Call, Fault, Outcome};
use crate::deployment::Deployment;
use crate::log::{Level, millis};

/// For init to read an event, which the runtime has asked for already. The call's own limit comes after.
const DELIVERY_LIMIT: Duration = Duration::from_secs(30);
/// The most of a monitor's log that reaches ours. A sound monitor writes far less.
const MAX_MONITOR_LOG: usize = 64 << 10;

/// Room for the few small frames that may follow an event.
const MAX_BACKLOG: usize = 64 << 10;
/// Of a guest's account of a failed start, which is logged at each try.
const MAX_ERROR: usize = 64 << 10;

/// What a sandbox tells its pool.
pub enum Progress {
    /// Its runtime asks for an event.
    Waiting,
    Answered,
    Ended(Box<End>),
}

/// How a sandbox ended.
pub struct End {
    pub fault: Option<Fault>,
    pub was_ready: bool,
    pub calls: u64,
    /// A call that the runtime never saw.
    pub untaken: Option<Call>,
    pub tail: Vec<u8>,
}

pub struct Sandbox {
    deployment: Arc<Deployment>,
    id: u64,
    report: Box<dyn Fn(Progress) + Send + Sync>,
    vm: Option<Vm>,
    output: Output,
    was_ready: bool,
    calls: u64,
    call: Option<Call>,
    /// When the runtime took `call`.
    taken: Option<Instant>,
}

/// The connection to init, and the runtime's output on it.
struct Guest {
    connection: Connection,
    stdout: Incoming,
}

impl Sandbox {
    pub fn new(
        deployment: Arc<Deployment>,
        id: u64,
        report: Box<dyn Fn(Progress) + Send + Sync>,
    ) -> Self {
        Self {
            output: Output::new(deployment.clone(), id),
            deployment,
            id,
            report,
            vm: None,
            was_ready: false,
            calls: 0,
            call: None,
            taken: None,
        }
    }

    /// Serves the calls from `inbox` until that closes.
    pub async fn run(mut self, uplink: Option<usize>, mut inbox: mpsc::Receiver<Call>) {
        let mut is_aborted = self.deployment.is_aborted.subscribe();
        let fault = tokio::select! {
            result = self.serve(uplink, &mut inbox) => result.err(),
            _ = is_aborted.wait_for(|&it| it) => None,
        };
        inbox.close();
        self.vm.iter_mut().for_each(Vm::kill);
        if self.taken.is_some() {
            let stopped = || Fault::Setup(Error::new("the server has stopped"));
            let id = self.output.request.clone().unwrap_or_default();
            self.answer(
                fault
                    .clone()
                    .unwrap_or_else(stopped)
                    .answer(&id, Vec::new()),
                None,
            );
        }
        self.output.flush();
        self.end_vm().await;
        let end = End {
            fault,
            was_ready: self.was_ready,
            calls: self.calls,
            untaken: self.call.or_else(|| inbox.try_recv().ok()),
            tail: self.output.take_tail(),
        };
        (self.report)(Progress::Ended(end.into()));
    }

    /// Returns once the monitor, its files and its hold on a TAP are gone. Logs and gives its error.
    async fn end_vm(&mut self) -> Option<Error> {
        let error = self.vm.as_mut()?.end(Duration::ZERO).await.error?;
        log_monitor(&self.deployment, self.id, &error.in_one_line());
        Some(error)
    }

    async fn serve(
        &mut self,
        uplink: Option<usize>,
        inbox: &mut mpsc::Receiver<Call>,
    ) -> Result<(), Fault> {
        // No call comes until it is ready, so this only sees it retired.
        let mut guest = tokio::select! {
            guest = self.start(uplink) => guest?,
            _ = inbox.recv() => return Ok(()),
        };
        self.was_ready = true;
        loop {
            (self.report)(Progress::Waiting);
            self.call = tokio::select! {
                call = inbox.recv() => call,
                report = self.next(&mut guest) => return report.and(Err(out_of_turn())),
            };
            if self.call.is_none() {
                return Ok(());
            }
            self.invoke(&mut guest).await?;
        }
    }

    async fn start(&mut self, uplink: Option<usize>) -> Result<Guest, Fault> {
        let (deployment, began) = (self.deployment.clone(), Instant::now());
        let (plan, function) = (&deployment.host.plan, &deployment.function);
        let uplink = uplink.map(|index| &function.uplinks[index]);
        let pid = self.start_monitor(uplink).await.map_err(Fault::Setup)?;
        let (limit, deadline) = (function.start_timeout, began + function.start_timeout);
        let too_slow = |_| {
            let error = Error::new(format!("its microVM was not up after {limit:?}"));
            Err(error
                .with_kind(ErrorKind::TimedOut)
                .help("raise start_timeout"))
        };
        let booted = timeout_at(deadline, self.await_init()).await;
        let (mut connection, layout) = booted.unwrap_or_else(too_slow).map_err(Fault::Setup)?;
        connection.send(protocol::Request::SetUp(settings::setup(uplink)));
        let stdout = connection
            .spawn(settings::runtime(plan, function, self.id))
            .stdout;
        let mut guest = Guest { connection, stdout };
        (timeout_at(deadline, self.await_runtime(&mut guest)).await)
            .map_err(|_| Fault::Overran(limit))??;
        (deployment.metrics.start_seconds).observe(began.elapsed().as_secs_f64());
        let details = json!({"sandbox": self.id, "pid": pid, "start_ms": millis(began.elapsed()), "randomization": layout.mode, "fingerprint": layout.fingerprint});
        deployment.log(Level::Info, "sandbox_ready", details);
        Ok(guest)
    }

    /// Gives its process id.
    async fn start_monitor(&mut self, uplink: Option<&Uplink>) -> Result<Option<u32>> {
        let (deployment, id) = (self.deployment.clone(), self.id);
        let mut config = settings::config(&deployment.host.plan, &deployment.function, uplink);
        let make = move || {
            let cell = deployment
                .host
                .cells
                .make(id, &mut config, &deployment.function.cgroup);
            cell.map(|cell| (cell, config))
        };
        let (cell, config) = spawn_blocking(make).await.map_err(Error::new)??;
        let (deployment, mut logged) = (self.deployment.clone(), 0);
        let on_warning = move |text: &str| {
            logged += text.len() + 1;
            if logged <= MAX_MONITOR_LOG {
                log_monitor(&deployment, id, text);
            }
        };
        // Not on the blocking thread, whose end would kill the monitor.
        Ok(self.vm.insert(Vm::boot(cell, config, on_warning)?).pid())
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
        let layout = (spawn_blocking(move || api.randomization())
            .await
            .map_err(Error::new)?)
        .context(|| "cannot ask the monitor for the layout")?;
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
    async fn await_runtime(&mut self, guest: &mut Guest) -> Result<(), Fault> {
        loop {
            return match self.next(guest).await? {
                (Report::Ready, _) => continue,
                (Report::Waiting, _) => Ok(()),
                (Report::Answered { is_error: true, .. }, why) => Err(Fault::Reported(why)),
                (Report::Failed(error) | Report::NotStarted(_, error), _)
                    if error.in_one_line().len() <= MAX_ERROR =>
                {
                    Err(Fault::Setup(error))
                }
                _ => Err(out_of_turn()),
            };
        }
    }

    /// The next report, with the runtime's output up to there logged. Nothing is lost if this is cancelled.
    async fn next(&mut self, guest: &mut Guest) -> Result<(Report, Bytes), Fault> {
        loop {
            match guest.connection.next().await.map_err(lost)? {
                Event::Readable(_) => self.output.add(&guest.stdout.take_buffered()),
                Event::Report(Report::OutOfMemory, _) => return Err(Fault::OutOfMemory),
                Event::Report(Report::Ended(_, status), _) => return Err(exited(status)),
                Event::Report(report, payload) => return Ok((report, payload)),
            }
        }
    }

    async fn next_by(
        &mut self,
        guest: &mut Guest,
        deadline: Instant,
    ) -> Result<(Report, Bytes), Fault> {
        let limit = self.deployment.function.timeout;
        (timeout_at(deadline, self.next(guest)).await).map_err(|_| Fault::Overran(limit))?
    }

    /// Returns once the runtime asks for the next event. What it does after its answer counts for the limit.
    async fn invoke(&mut self, guest: &mut Guest) -> Result<(), Fault> {
        let call = self.call.as_ref().expect("it has a call");
        let (id, timeout) = (call.request.id.clone(), self.deployment.function.timeout);
        (self.deployment.metrics.queue_seconds).observe(call.arrived.elapsed().as_secs_f64());
        let request = protocol::Request::Invoke(Invocation {
            id: id.clone(),
            headers: call.request.headers.clone(),
            timeout,
        });
        guest
            .connection
            .send_with(request, call.request.event.clone());
        let (report, _) = self.next_by(guest, Instant::now() + DELIVERY_LIMIT).await?;
        // An event that the guest claims but has not read would stay in memory, outside the budget.
        if report != Report::Taken || guest.connection.backlog() > MAX_BACKLOG {
            return Err(out_of_turn());
        }
        let deadline = *self.taken.insert(Instant::now()) + timeout;
        self.output.flush();
        // The first caller's tail has the start too, as on Lambda. No caller sees what another has caused.
        if self.calls > 0 {
            self.output.take_tail();
        }
        self.calls += 1;
        self.output
            .add_to_tail(format!("START RequestId: {id} Version: $LATEST\n").as_bytes());
        self.output.request = Some(id);

        let (report, payload) = self.next_by(guest, deadline).await?;
        let Report::Answered {
            is_error,
            microseconds,
        } = report
        else {
            return Err(out_of_turn());
        };
        let answer = Answer {
            outcome: if is_error {
                Outcome::Error
            } else {
                Outcome::Success
            },
            payload,
            tail: Vec::new(),
        };
        self.answer(answer, Some(Duration::from_micros(microseconds.into())));
        match self.next_by(guest, deadline).await?.0 {
            Report::Waiting => Ok(()),
            _ => Err(out_of_turn()),
        }
    }

    fn answer(&mut self, mut answer: Answer, runtime: Option<Duration>) {
        let (call, taken) = self
            .call
            .take()
            .zip(self.taken.take())
            .expect("the runtime has a call");
        let (id, took, memory) = (
            &call.request.id,
            taken.elapsed(),
            self.deployment.function.memory_mib,
        );
        self.output.flush();
        self.output.request = None;
        let (exact, billed) = (took.as_secs_f64() * 1e3, took.as_micros().div_ceil(1000));
        let report = format!(
            "END RequestId: {id}\nREPORT RequestId: {id}\tDuration: {exact:.2} ms\tBilled Duration: {billed} ms\tMemory Size: {memory} MB\t\n"
        );
        self.output.add_to_tail(report.as_bytes());
        answer.tail = self.output.take_tail();
        runtime.inspect(|time| {
            self.deployment
                .metrics
                .runtime_seconds
                .observe(time.as_secs_f64())
        });
        // First, so that the caller's next call finds this one's place free.
        (self.report)(Progress::Answered);
        let details = json!({"sandbox": self.id, "duration_ms": millis(took), "runtime_ms": runtime.map(millis)});
        self.deployment.finish(call, answer, details);
    }
}

fn log_monitor(deployment: &Deployment, sandbox: u64, text: &str) {
    deployment.log(
        Level::Warning,
        "monitor",
        json!({"sandbox": sandbox, "text": text}),
    );
}

fn out_of_turn() -> Fault {
    Fault::Lost("broke the protocol".into())
}

fn lost(error: Error) -> Fault {
    match error.kind() {
        ErrorKind::Guest => out_of_turn(),
        _ => Fault::Lost("has ended, as it does when its kernel panics".into()),
    }
}

/// In Lambda's words.
fn exited(status: Status) -> Fault {
    let how = match status {
        Status::Exited(0) => {
            return Fault::Exited("Runtime exited without providing a reason".into());
        }
        Status::Exited(code) => format!("exit status {code}"),
        Status::Killed(signal) => match signal.into() {
            libc::SIGKILL => "signal: killed".into(),
            libc::SIGSEGV => "signal: segmentation fault".into(),
            libc::SIGABRT => "signal: aborted".into(),
            number => format!("signal: {number}"),
        },
    };
    Fault::Exited(format!("Runtime exited with error: {how}"))
}
