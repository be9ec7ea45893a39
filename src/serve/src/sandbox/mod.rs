//! One microVM's life: its boot, its calls, and its end. Every wait on the guest has a timer of the host's.

mod allowance;
mod job;
mod link;
mod machine;
mod output;

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use jumpjack_error::{Context, Error};
use jumpjack_init::function::Kind;
use link::{Link, out_of_turn};
use machine::Machine;
use output::Output;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::call::{Answer, Call, Fault, Outcome};
use crate::log::{Level, millis};
use crate::pool::{News, Served};

/// For init to read an event, which the runtime has asked for already. The call's own limit comes after.
const DELIVERY_LIMIT: Duration = Duration::from_secs(30);

/// A sandbox's last news.
pub struct End {
    pub fault: Option<Fault>,
    pub was_ready: bool,
    pub calls: u64,
    /// A call that the runtime never saw.
    pub untaken: Option<Call>,
    pub tail: Vec<u8>,
}

pub struct Sandbox {
    served: Arc<Served>,
    id: u64,
    machine: Option<Machine>,
    output: Output,
    was_ready: bool,
    calls: u64,
    call: Option<Call>,
    /// When the runtime took `call`.
    taken: Option<Instant>,
}

impl Sandbox {
    /// Serves the calls from `inbox` until that closes.
    pub async fn live(
        served: Arc<Served>,
        id: u64,
        uplink: Option<usize>,
        mut inbox: mpsc::Receiver<Call>,
    ) {
        let mut is_aborted = served.is_aborted.subscribe();
        let output = Output::new(served.clone(), id);
        let mut sandbox = Self {
            served,
            id,
            machine: None,
            output,
            was_ready: false,
            calls: 0,
            call: None,
            taken: None,
        };
        let fault = tokio::select! {
            result = sandbox.serve(uplink, &mut inbox) => result.err(),
            _ = is_aborted.wait_for(|&it| it) => None,
        };
        inbox.close();
        sandbox.machine.iter_mut().for_each(Machine::kill);
        if sandbox.taken.is_some() {
            let fault = fault
                .clone()
                .unwrap_or_else(|| Fault::Setup(Error::new("the server has stopped")));
            let id = sandbox.output.request.clone().unwrap_or_default();
            sandbox.answer(fault.answer(&id, Vec::new()), None);
        }
        sandbox.output.flush();
        if let Some(machine) = sandbox.machine {
            machine.destroy().await;
        }
        let untaken = sandbox.call.or_else(|| inbox.try_recv().ok());
        let end = End {
            fault,
            was_ready: sandbox.was_ready,
            calls: sandbox.calls,
            untaken,
            tail: sandbox.output.take_tail(),
        };
        sandbox.served.tell(News::Ended(id, end));
    }

    async fn serve(
        &mut self,
        uplink: Option<usize>,
        inbox: &mut mpsc::Receiver<Call>,
    ) -> Result<(), Fault> {
        // No call comes until it is ready, so this only sees it retired.
        let mut link = tokio::select! { link = self.start(uplink) => link?, _ = inbox.recv() => return Ok(()) };
        self.was_ready = true;
        loop {
            self.served.tell(News::Waiting(self.id));
            self.call = tokio::select! {
                call = inbox.recv() => call,
                frame = self.next(&mut link) => return frame.and(Err(out_of_turn())),
            };
            if self.call.is_none() {
                return Ok(());
            }
            self.invoke(&mut link).await?;
        }
    }

    async fn start(&mut self, uplink: Option<usize>) -> Result<Link, Fault> {
        let (served, began) = (self.served.clone(), Instant::now());
        let (plan, function) = (&served.server.plan, &served.function);
        let (uplink, limit) = (
            uplink.map(|index| &function.uplinks[index]),
            function.start_timeout,
        );
        let machine = Machine::start(&served, self.id, uplink).await;
        let machine = self.machine.insert(machine.map_err(Fault::Setup)?);
        let boot = async {
            let link = Link::new(machine.await_init().await?);
            let layout = machine
                .layout()
                .await
                .context(|| "cannot ask the monitor for the layout")?;
            if layout.mode == "none" && plan.randomization != "none" {
                return Err(Error::new("the kernel cannot be randomized, so all sandboxes would share a layout")
                    .help("use a kernel with CONFIG_RANDOMIZE_BASE, or accept that with --randomization none"));
            }
            Ok((link, layout))
        };
        let too_slow = |_| {
            Err(
                Error::new(format!("its microVM was not up after {limit:?}"))
                    .help("raise start_timeout"),
            )
        };
        let (mut link, layout) = timeout_at(began + limit, boot)
            .await
            .unwrap_or_else(too_slow)
            .map_err(Fault::Setup)?;
        let pid = machine.pid();

        let first_frame = async {
            link.send(
                Kind::Start,
                &job::start_frame(plan, function, self.id, uplink),
                &[],
            )
            .await?;
            self.next(&mut link).await
        };
        match timeout_at(began + limit, first_frame)
            .await
            .map_err(|_| Fault::Overran(limit))??
        {
            (Kind::Waiting, _) => {}
            (Kind::Error, frame) => return Err(Fault::Reported(frame.slice(4..))),
            (Kind::Failed, why) => {
                let why = String::from_utf8_lossy(&why);
                let error = why.split_once('\n').map_or_else(
                    || Error::new(&why),
                    |(cause, help)| Error::new(cause).help(help),
                );
                return Err(Fault::Setup(error));
            }
            _ => return Err(out_of_turn()),
        }
        served
            .metrics
            .start_seconds
            .observe(began.elapsed().as_secs_f64());
        let details = json!({"sandbox": self.id, "pid": pid, "start_ms": millis(began.elapsed()), "randomization": layout.mode, "fingerprint": layout.fingerprint});
        served.log(Level::Info, "sandbox_ready", details);
        Ok(link)
    }

    /// The next frame that is not output. Nothing is lost if this is cancelled.
    async fn next(&mut self, link: &mut Link) -> Result<(Kind, Bytes), Fault> {
        loop {
            match link.receive().await? {
                (Kind::Output, bytes) => self.output.add(&bytes),
                (Kind::Ended, bytes) => return Err(ending(bytes)),
                frame => return Ok(frame),
            }
        }
    }

    async fn next_by(
        &mut self,
        link: &mut Link,
        deadline: Instant,
    ) -> Result<(Kind, Bytes), Fault> {
        let limit = self.served.function.timeout;
        timeout_at(deadline, self.next(link))
            .await
            .map_err(|_| Fault::Overran(limit))?
    }

    /// Returns once the runtime asks for the next event. What it does after its answer counts for the limit.
    async fn invoke(&mut self, link: &mut Link) -> Result<(), Fault> {
        let (call, limit) = (
            self.call.as_ref().expect("it has a call"),
            self.served.function.timeout,
        );
        let (id, delivery) = (call.request.id.clone(), Instant::now() + DELIVERY_LIMIT);
        self.served
            .metrics
            .queue_seconds
            .observe(call.arrived.elapsed().as_secs_f64());
        let limit_ms = u32::try_from(limit.as_millis())
            .unwrap_or(u32::MAX)
            .to_le_bytes();
        let start = [
            &limit_ms,
            id.as_bytes(),
            b"\n",
            call.request.headers.as_bytes(),
            b"\0",
        ]
        .concat();
        timeout_at(
            delivery,
            link.send(Kind::Event, &start, &call.request.event),
        )
        .await
        .map_err(|_| Fault::Overran(DELIVERY_LIMIT))??;
        if self.next_by(link, delivery).await?.0 != Kind::Taken {
            return Err(out_of_turn());
        }
        let deadline = *self.taken.insert(Instant::now()) + limit;
        self.output.flush();
        // The first caller's tail has the start too, as on Lambda. No caller sees what another has caused.
        if self.calls > 0 {
            self.output.take_tail();
        }
        self.calls += 1;
        self.output
            .add_to_tail(format!("START RequestId: {id} Version: $LATEST\n").as_bytes());
        self.output.request = Some(id);

        let (outcome, mut payload) = match self.next_by(link, deadline).await? {
            (Kind::Response, frame) => (Outcome::Success, frame),
            (Kind::Error, frame) => (Outcome::Error, frame),
            _ => return Err(out_of_turn()),
        };
        let runtime = Duration::from_micros(payload.get_u32_le().into());
        self.answer(
            Answer {
                outcome,
                payload,
                tail: Vec::new(),
            },
            Some(runtime),
        );
        match self.next_by(link, deadline).await?.0 {
            Kind::Waiting => Ok(()),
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
            self.served.function.memory_mib,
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
            self.served
                .metrics
                .runtime_seconds
                .observe(time.as_secs_f64())
        });
        // First, so that the caller's next call finds this one's place free.
        self.served.tell(News::Answered(self.id));
        let details = json!({"sandbox": self.id, "duration_ms": millis(took), "runtime_ms": runtime.map(millis)});
        call.finish(answer, &self.served, details);
    }
}

fn ending(mut frame: Bytes) -> Fault {
    let (status, ran_out_of_memory) = (
        ExitStatus::from_raw(frame.get_i32_le()),
        frame.get_u8() != 0,
    );
    let how = match (status.code(), status.signal().unwrap_or_default()) {
        _ if ran_out_of_memory => return Fault::OutOfMemory,
        (Some(0), _) => return Fault::Exited("Runtime exited without providing a reason".into()),
        (Some(code), _) => format!("exit status {code}"),
        (_, libc::SIGKILL) => "signal: killed".into(),
        (_, libc::SIGSEGV) => "signal: segmentation fault".into(),
        (_, libc::SIGABRT) => "signal: aborted".into(),
        (_, number) => format!("signal: {number}"),
    };
    Fault::Exited(format!("Runtime exited with error: {how}"))
}
