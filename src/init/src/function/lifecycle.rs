//! Whose turn it is: the states of a sandbox from its start to its shutdown. Nothing here blocks.

use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use super::extensions::{Events, Extensions};
use super::reply::{Reply, error_body, quoted};
use super::telemetry::{Ending, Status, Telemetry};
use crate::protocol::{Invocation, Outgoing, Report, ShutdownReason};

/// An event that the runtime has taken.
pub struct Call {
    pub id: String,
    /// Each ends in CRLF.
    pub headers: String,
    pub event: Vec<u8>,
    pub taken: Instant,
}

impl Call {
    fn header(&self, name: &str) -> Option<&str> {
        (self.headers.lines()).find_map(|it| it.strip_prefix(name)?.strip_prefix(": "))
    }

    /// A member of a JSON object, with a comma before it, or nothing.
    pub fn tracing(&self) -> String {
        let member = |id| format!(r#","tracing":{{"type":"X-Amzn-Trace-Id","value":{id}}}"#);
        let id = self.header("Lambda-Runtime-Trace-Id").map(quoted);
        id.map(member).unwrap_or_default()
    }

    fn for_extensions(&self, deadline: u128) -> String {
        let arn = self.header("Lambda-Runtime-Invoked-Function-Arn");
        let (id, arn) = (quoted(&self.id), quoted(arn.unwrap_or_default()));
        format!(
            r#"{{"eventType":"INVOKE","deadlineMs":{deadline},"requestId":{id},"invokedFunctionArn":{arn}{}}}"#,
            self.tracing()
        )
    }
}

/// By the guest's clock, which is the one that the function reads.
fn deadline_ms(left: Duration) -> u128 {
    (UNIX_EPOCH.elapsed().unwrap_or_default() + left).as_millis()
}

/// The state of the Runtime API's client, which may be an extension.
enum Turn {
    Starting,
    /// It asks for an event. Its last call is not over until the extensions do too.
    Waiting(Option<(Arc<Call>, Ending)>),
    Running(Arc<Call>),
    /// Its answer is on the way to the host.
    Answering(Arc<Call>),
    Answered(Arc<Call>, Ending),
}

pub struct Lifecycle {
    pub extensions: Extensions,
    /// What the host has yet to be told, with its payloads.
    pub reports: Vec<(Report, String)>,
    /// It grows with each change that another thread may be waiting for.
    pub version: u64,
    pub is_runtime_running: bool,
    telemetry: Arc<Telemetry>,
    turn: Turn,
    delivered: Option<(Invocation, Vec<u8>)>,
    /// The stream for the call's response, if its caller wants one.
    response: Option<Outgoing>,
    /// The host has been told that all wait, and has sent no event since.
    is_idle: bool,
    /// Something has failed, or the shutdown has begun.
    is_ending: bool,
}

impl Lifecycle {
    pub fn new(telemetry: Arc<Telemetry>) -> Self {
        Self {
            extensions: Extensions::default(),
            reports: Vec::new(),
            version: 0,
            is_runtime_running: false,
            telemetry,
            turn: Turn::Starting,
            delivered: None,
            response: None,
            is_idle: false,
            is_ending: false,
        }
    }

    /// Whether the runtime has yet to ask for its first event.
    pub fn is_starting(&self) -> bool {
        matches!(self.turn, Turn::Starting)
    }

    pub fn is_ending(&self) -> bool {
        self.is_ending
    }

    pub fn set_runtime_running(&mut self, is_running: bool) {
        self.is_runtime_running = is_running;
        self.version += 1;
        self.settle();
    }

    pub fn deliver(&mut self, invocation: Invocation, event: Vec<u8>, response: Option<Outgoing>) {
        (self.delivered, self.response) = (Some((invocation, event)), response);
        self.is_idle = false;
        self.version += 1;
    }

    /// A runtime that asks again without answering gets the same event, as on Lambda.
    pub fn next_call(&mut self) -> Option<Arc<Call>> {
        match &self.turn {
            Turn::Running(call) => return Some(call.clone()),
            Turn::Answering(_) => return None,
            Turn::Waiting(_) => {}
            Turn::Starting => {
                self.telemetry.runtime_started(Status::Success);
                self.turn = Turn::Waiting(None);
            }
            Turn::Answered(call, ending) => {
                self.telemetry.runtime_done(call, ending);
                self.turn = Turn::Waiting(Some((call.clone(), ending.clone())));
            }
        }
        self.settle();
        let (invocation, event) = self.delivered.take_if(|_| !self.is_ending)?;
        Some(self.begin_call(invocation, event))
    }

    fn begin_call(&mut self, invocation: Invocation, event: Vec<u8>) -> Arc<Call> {
        let (id, left) = (invocation.id, invocation.timeout);
        let deadline =
            (invocation.time).map_or_else(|| deadline_ms(left), |it| (it + left).as_millis());
        let call = Arc::new(Call {
            headers: format!(
                "Lambda-Runtime-Aws-Request-Id: {id}\r\nLambda-Runtime-Deadline-Ms: {deadline}\r\n{}",
                invocation.headers
            ),
            id,
            event,
            taken: Instant::now(),
        });
        self.telemetry.call_started(&call);
        (self.extensions).announce(|it| it.invoke, || call.for_extensions(deadline));
        self.reports.push((Report::Taken, String::new()));
        self.turn = Turn::Running(call.clone());
        self.version += 1;
        call
    }

    /// Gives the call, if it awaits an answer, and the stream that this is to go to.
    pub fn begin_answer(&mut self, id: &str) -> Option<(Arc<Call>, Option<Outgoing>)> {
        let call = match &self.turn {
            Turn::Running(call) if call.id == id => call.clone(),
            _ => return None,
        };
        self.turn = Turn::Answering(call.clone());
        Some((call, self.response.take()))
    }

    /// Without an `ending`, nothing has reached the host, and the runtime may try again.
    pub fn end_answer(&mut self, ending: Option<Ending>) {
        if let Turn::Answering(call) = &self.turn {
            self.turn = match ending {
                Some(ending) => Turn::Answered(call.clone(), ending),
                None => Turn::Running(call.clone()),
            };
            self.version += 1;
        }
    }

    pub fn register(&mut self, name: &str, events: Events, id: &str) -> Result<(), Reply> {
        (self.extensions).register(name, events, id, self.is_starting())?;
        if self.extensions.registered() == 1 {
            self.telemetry.turn_on();
            self.reports.push((Report::Extended, String::new()));
        }
        self.version += 1;
        Ok(())
    }

    /// An extension asks for an event. Gives its index.
    pub fn ask(&mut self, id: &str) -> Result<usize, Reply> {
        let index = self.extensions.find(id)?;
        self.extensions.0[index].ask()?;
        self.version += u64::from(self.is_ending);
        self.settle();
        Ok(index)
    }

    /// Only the first failure is reported, since later ones are mostly its effects.
    pub fn fail_extension(&mut self, kind: &str, message: &str) {
        if !self.is_ending {
            (self.reports).push((Report::ExtensionFailed, error_body(kind, message)));
        }
        self.stop_serving();
    }

    pub fn stop_serving(&mut self) {
        self.is_ending = true;
        self.version += 1;
    }

    /// Accounts for the start or the call that a shutdown has cut short.
    pub fn abandon(&mut self, reason: ShutdownReason) {
        let status = match reason {
            ShutdownReason::Timeout => Status::Timeout,
            ShutdownReason::Failure | ShutdownReason::Spindown => Status::Failure,
        };
        let cut_short = Ending::new(status);
        let last = match std::mem::replace(&mut self.turn, Turn::Waiting(None)) {
            Turn::Starting => {
                self.telemetry.runtime_started(status);
                None
            }
            Turn::Waiting(last) => last.map(|it| it.0),
            Turn::Running(call) | Turn::Answering(call) | Turn::Answered(call, _) => {
                self.telemetry.runtime_done(&call, &cut_short);
                Some(call)
            }
        };
        self.telemetry.end_init(status, &self.extensions);
        last.inspect(|call| self.telemetry.call_ended(call, &cut_short));
    }

    pub fn announce_shutdown(&mut self, reason: ShutdownReason, left: Duration) {
        let reason = match reason {
            ShutdownReason::Spindown => "spindown",
            ShutdownReason::Timeout => "timeout",
            ShutdownReason::Failure => "failure",
        };
        let deadline = deadline_ms(left);
        let event = || {
            format!(
                r#"{{"eventType":"SHUTDOWN","deadlineMs":{deadline},"shutdownReason":"{reason}"}}"#
            )
        };
        self.extensions.announce(|it| it.shutdown, event);
        self.version += 1;
    }

    /// Tells the host once the runtime and every extension wait.
    fn settle(&mut self) {
        let Turn::Waiting(last) = &mut self.turn else {
            return;
        };
        let is_news = !self.is_idle && !self.is_ending && self.delivered.is_none();
        if is_news && self.is_runtime_running && self.extensions.are_idle() {
            match last.take() {
                Some((call, ending)) => self.telemetry.call_ended(&call, &ending),
                None => self.telemetry.end_init(Status::Success, &self.extensions),
            }
            self.is_idle = true;
            self.reports.push((Report::Waiting, String::new()));
        }
    }
}
