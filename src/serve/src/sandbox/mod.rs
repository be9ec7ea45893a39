//! One microVM's life: its boot, its calls, and its end. Every wait on the guest has a timer of the host's.

mod boot;
mod guest;
mod output;
mod replica;
mod settings;
mod token_bucket;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use guest::{Guest, out_of_turn, setup_fault};
use jumpjack_error::Error;
use jumpjack_sandbox::Vm;
use jumpjack_sandbox::network::Uplink;
use jumpjack_sandbox::protocol::{self, Invocation, Report, ShutdownReason};
use output::Output;
pub use replica::{Order, Orders};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout_at};

use crate::call::{Answer, Call, Fault, Outcome};
use crate::deployment::Deployment;
use crate::log::{Level, millis};
use crate::revision::{Revision, TaskDisk};

/// For init to read an event, which the runtime has asked for already. The call's own limit comes after.
const DELIVERY_LIMIT: Duration = Duration::from_secs(30);
/// Room for the few small frames that may follow an event.
const MAX_BACKLOG: usize = 64 << 10;
/// A sandbox is frozen after this long without a call, so that calls in a row pay nothing for it.
const FREEZE_DELAY: Duration = Duration::from_millis(10);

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
    revision: Arc<Revision>,
    id: u64,
    report: Box<dyn Fn(Progress) + Send + Sync>,
    vm: Option<Vm>,
    guest: Option<Guest>,
    task_disk: Option<Arc<TaskDisk>>,
    is_frozen: bool,
    output: Output,
    was_ready: bool,
    calls: u64,
    call: Option<Call>,
    /// When the runtime took `call`.
    taken: Option<Instant>,
}

impl Sandbox {
    pub fn new(
        deployment: Arc<Deployment>,
        revision: Arc<Revision>,
        id: u64,
        report: Box<dyn Fn(Progress) + Send + Sync>,
    ) -> Self {
        deployment.host.note_timeout(revision.function.timeout);
        Self {
            output: Output::new(deployment.clone(), id),
            deployment,
            id,
            report,
            revision,
            vm: None,
            guest: None,
            task_disk: None,
            is_frozen: false,
            was_ready: false,
            calls: 0,
            call: None,
            taken: None,
        }
    }

    /// Serves the calls from `inbox` until that closes.
    pub async fn run(mut self, uplink: Option<Uplink>, mut inbox: mpsc::Receiver<Call>) {
        let mut is_aborted = self.deployment.host.is_aborted.subscribe();
        let fault = tokio::select! {
            result = self.serve(uplink.as_ref(), &mut inbox) => result.err(),
            _ = is_aborted.wait_for(|&it| it) => None,
        };
        inbox.close();
        // Read while the monitor still has it.
        let memory = self.memory_used();
        let has_extensions = self.guest.as_ref().is_some_and(Guest::has_extensions);
        if !has_extensions {
            self.vm.iter_mut().for_each(Vm::kill);
        }
        if self.taken.is_some() {
            let stopped = || Fault::Setup(Error::new("the server has stopped"));
            let id = self.output.request.clone().unwrap_or_default();
            self.answer(
                fault
                    .clone()
                    .unwrap_or_else(stopped)
                    .answer(&id, Vec::new()),
                None,
                memory,
            );
        }
        if has_extensions {
            tokio::select! {
                () = self.shut_down(fault.as_ref()) => {}
                _ = is_aborted.wait_for(|&it| it) => {}
            }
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

    async fn shut_down(&mut self, fault: Option<&Fault>) {
        let reason = match fault {
            None => ShutdownReason::Spindown,
            Some(Fault::Overran(_)) => ShutdownReason::Timeout,
            Some(_) => ShutdownReason::Failure,
        };
        self.set_frozen(false);
        if let Some(guest) = &mut self.guest {
            guest.shut_down(reason, &mut self.output).await;
        }
    }

    fn set_frozen(&mut self, is_frozen: bool) {
        if std::mem::replace(&mut self.is_frozen, is_frozen) != is_frozen {
            self.vm.iter().for_each(|it| it.set_frozen(is_frozen));
        }
    }

    /// Returns once the monitor, its files and its hold on a TAP are gone. Logs and gives its error.
    async fn end_vm(&mut self) -> Option<Error> {
        self.deployment.usage.remove(self.id);
        let error = self.vm.as_mut()?.end(Duration::ZERO).await.error?;
        log_monitor(&self.deployment, self.id, &error.in_one_line());
        Some(error)
    }

    async fn serve(
        &mut self,
        uplink: Option<&Uplink>,
        inbox: &mut mpsc::Receiver<Call>,
    ) -> Result<(), Fault> {
        // No call comes until it is ready, so this only sees it retired.
        tokio::select! {
            started = self.start(uplink) => started?,
            _ = inbox.recv() => return Ok(()),
        }
        self.was_ready = true;
        loop {
            (self.report)(Progress::Waiting);
            self.call = loop {
                let is_frozen = self.is_frozen;
                tokio::select! {
                    call = inbox.recv() => break call,
                    report = self.next() => return report.and(Err(out_of_turn())),
                    () = sleep(FREEZE_DELAY), if !is_frozen => self.set_frozen(true),
                }
            };
            if self.call.is_none() {
                return Ok(());
            }
            self.invoke().await?;
        }
    }

    async fn next(&mut self) -> Result<(Report, Bytes), Fault> {
        let guest = self.guest.as_mut().expect("init has connected");
        guest.next(&mut self.output).await
    }

    async fn next_by(&mut self, deadline: Instant) -> Result<(Report, Bytes), Fault> {
        let limit = self.revision.function.timeout;
        (timeout_at(deadline, self.next()).await).map_err(|_| Fault::Overran(limit))?
    }

    /// Gives its id.
    fn send_call(&mut self) -> String {
        let (call, guest) = (self.call.as_ref().zip(self.guest.as_mut())).expect("it has a call");
        (self.deployment.metrics.queue_seconds).observe(call.arrived.elapsed().as_secs_f64());
        let number = u32::try_from(self.calls % (1 << 32)).expect("it is in range");
        let is_streamed = (call.stream.clone())
            .is_some_and(|to| guest.stream_response(number, to, self.deployment.clone()));
        let request = protocol::Request::Invoke(Invocation {
            id: call.request.id.clone(),
            headers: call.request.headers.clone(),
            timeout: self.revision.function.timeout,
            stream: is_streamed.then_some(number),
            time: None,
        });
        (guest.connection).send_with(request, call.request.event.clone());
        call.request.id.clone()
    }

    /// In MiB, for a caller that reads the report line.
    fn memory_used(&self) -> Option<u64> {
        self.call.as_ref().filter(|it| it.request.wants_tail)?;
        let mib = self.deployment.usage.memory_of(self.id).div_ceil(1 << 20);
        Some(mib.min(self.revision.function.memory_mib.into()))
    }

    /// Returns once the runtime asks for the next event. What it does after its answer counts for the limit.
    async fn invoke(&mut self) -> Result<(), Fault> {
        // The event goes first, so that it is there when the monitor wakes.
        let id = self.send_call();
        self.set_frozen(false);
        self.await_taken().await?;
        let deadline = *self.taken.insert(Instant::now()) + self.revision.function.timeout;
        self.output.flush();
        // The first caller's tail has the start too, as on Lambda. No caller sees what another has caused.
        if self.calls > 0 {
            self.output.take_tail();
        }
        self.calls += 1;
        self.output
            .add_to_tail(format!("START RequestId: {id} Version: $LATEST\n").as_bytes());
        self.output.request = Some(id);

        let (is_error, payload, microseconds) = self.await_answer(deadline).await?;
        let answer = Answer {
            outcome: if is_error {
                Outcome::Error
            } else {
                Outcome::Success
            },
            payload,
            tail: Vec::new(),
        };
        let runtime = Duration::from_micros(microseconds.into());
        self.answer(answer, Some(runtime), self.memory_used());
        match self.next_by(deadline).await?.0 {
            Report::Waiting => Ok(()),
            _ => Err(out_of_turn()),
        }
    }

    async fn await_taken(&mut self) -> Result<(), Fault> {
        let (report, _) = self.next_by(Instant::now() + DELIVERY_LIMIT).await?;
        // An event that the guest claims but has not read would stay in memory, outside the budget.
        let has_backlog = (self.guest.iter()).any(|it| it.connection.backlog() > MAX_BACKLOG);
        if report != Report::Taken || has_backlog {
            return Err(out_of_turn());
        }
        Ok(())
    }

    /// Whether it is an error, its payload, and the microseconds that it took.
    async fn await_answer(&mut self, deadline: Instant) -> Result<(bool, Bytes, u32), Fault> {
        match self.next_by(deadline).await? {
            (
                Report::Answered {
                    is_error,
                    microseconds,
                },
                payload,
            ) => Ok((is_error, payload, microseconds)),
            // Writes to `/tmp` have been lost, as they are when the host's disk is full.
            (Report::Failed(error), _) => Err(setup_fault(error)),
            _ => Err(out_of_turn()),
        }
    }

    fn answer(&mut self, mut answer: Answer, runtime: Option<Duration>, used: Option<u64>) {
        self.guest.iter_mut().for_each(Guest::end_response);
        let (call, taken) = self
            .call
            .take()
            .zip(self.taken.take())
            .expect("the runtime has a call");
        let (id, took, memory) = (
            &call.request.id,
            taken.elapsed(),
            self.revision.function.memory_mib,
        );
        self.output.flush();
        self.output.request = None;
        if let Some(used) = used {
            let (exact, billed) = (took.as_secs_f64() * 1e3, took.as_micros().div_ceil(1000));
            let report = format!(
                "END RequestId: {id}\nREPORT RequestId: {id}\tDuration: {exact:.2} ms\tBilled Duration: {billed} ms\tMemory Size: {memory} MB\tMax Memory Used: {used} MB\t\n"
            );
            self.output.add_to_tail(report.as_bytes());
        }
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
