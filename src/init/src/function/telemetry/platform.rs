//! The platform's records, which tell of a function's start and of each call.

use std::fs;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::super::extensions::Extensions;
use super::super::lifecycle::Call;
use super::super::reply::quoted;
use super::{Schema, Source, Subscriber, Telemetry};

const INIT: &str = r#""initializationType":"on-demand","phase":"init""#;

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Success,
    /// The runtime has reported an error.
    Error,
    /// A process has failed.
    Failure,
    Timeout,
}

impl Status {
    fn name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Error => "error",
            Self::Failure => "failure",
            Self::Timeout => "timeout",
        }
    }
}

/// How a call went.
#[derive(Clone)]
pub struct Ending {
    pub status: Status,
    pub error_type: Option<String>,
    /// The size of the response.
    pub bytes: u64,
}

impl Ending {
    pub fn new(status: Status) -> Self {
        Self {
            status,
            error_type: None,
            bytes: 0,
        }
    }

    /// The members that the records of a call's end share.
    fn members(&self, call: &Call) -> String {
        let (id, status) = (quoted(&call.id), self.status.name());
        let kind = self.error_type.as_deref().map(quoted);
        let kind = kind.map_or(String::new(), |it| format!(r#","errorType":{it}"#));
        format!(
            r#""requestId":{id},"status":"{status}"{kind}{}"#,
            call.tracing()
        )
    }
}

/// Without floats, whose formatting would add to init's size.
fn millis(time: Duration) -> String {
    format!("{}.{:03}", time.as_millis(), time.subsec_micros() % 1000)
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    format!("[{}]", names.map(quoted).collect::<Vec<_>>().join(","))
}

/// What the guest cannot free now.
fn used_memory_mib() -> u64 {
    let text = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kib = |name| -> u64 {
        let value = text
            .lines()
            .find_map(|it| it.strip_prefix(name)?.strip_suffix("kB"));
        value.and_then(|it| it.trim().parse().ok()).unwrap_or(0)
    };
    kib("MemTotal:")
        .saturating_sub(kib("MemAvailable:"))
        .div_ceil(1024)
}

impl Telemetry {
    fn tell(&self, schemas: &'static [Schema], kind: &str, members: &str) {
        let (kind, record) = (format!("platform.{kind}"), format!("{{{members}}}"));
        self.publish(Source::Platform, schemas, &kind, &record);
    }

    pub(super) fn init_started(&self) {
        let (name, version) = (quoted(&self.function.name), quoted(&self.function.version));
        let members = format!(r#"{INIT},"functionName":{name},"functionVersion":{version}"#);
        self.tell(Schema::TELEMETRY, "initStart", &members);
    }

    pub(super) fn subscribed(&self, subscriber: &Subscriber) {
        let types = list(subscriber.wanted.sources.iter().map(|it| it.name()));
        let name = quoted(&subscriber.name);
        let members = format!(r#""name":{name},"state":"Subscribed","types":{types}"#);
        match subscriber.wanted.schema.is_of_logs_api() {
            true => self.tell(Schema::LOGS, "logsSubscription", &members),
            false => self.tell(Schema::TELEMETRY, "telemetrySubscription", &members),
        }
    }

    pub fn runtime_started(&self, status: Status) {
        if self.is_on() {
            let members = format!(r#"{INIT},"status":"{}""#, status.name());
            self.tell(Schema::TELEMETRY, "initRuntimeDone", &members);
        }
    }

    /// Only the first time counts.
    pub fn end_init(&self, status: Status, extensions: &Extensions) {
        let took = self.began.elapsed();
        if self.init_duration.set(took).is_err() {
            return;
        }
        self.close_subscriptions();
        if !self.is_on() {
            return;
        }
        for extension in extensions.0.iter().filter(|_| status == Status::Success) {
            let (name, wanted) = (quoted(&extension.name), extension.events);
            let events = [("INVOKE", wanted.invoke), ("SHUTDOWN", wanted.shutdown)];
            let events = list(events.iter().filter(|it| it.1).map(|it| it.0));
            let members = format!(r#""name":{name},"state":"Ready","events":{events}"#);
            self.tell(Schema::ALL, "extension", &members);
        }
        let (status, took) = (status.name(), millis(took));
        let members = format!(r#"{INIT},"status":"{status}","metrics":{{"durationMs":{took}}}"#);
        self.tell(Schema::TELEMETRY, "initReport", &members);
    }

    pub fn call_started(&self, call: &Call) {
        if self.is_on() {
            let (id, version) = (quoted(&call.id), quoted(&self.function.version));
            let members = format!(r#""requestId":{id},"version":{version}{}"#, call.tracing());
            self.tell(Schema::ALL, "start", &members);
        }
    }

    pub fn runtime_done(&self, call: &Call, ending: &Ending) {
        if !self.is_on() {
            return;
        }
        let (took, bytes) = (millis(call.taken.elapsed()), ending.bytes);
        let metrics = format!(r#","metrics":{{"durationMs":{took},"producedBytes":{bytes}}}"#);
        self.tell(
            Schema::TELEMETRY,
            "runtimeDone",
            &(ending.members(call) + &metrics),
        );
        // The Logs API knows no status for an error.
        let older = Ending::new(match ending.status {
            Status::Error => Status::Failure,
            status => status,
        });
        self.tell(&[Schema::Logs2021], "runtimeDone", &older.members(call));
        // Agents wait for this record before they ask for the next event.
        self.hurry();
    }

    pub fn call_ended(&self, call: &Call, ending: &Ending) {
        if !self.is_on() {
            return;
        }
        let (took, used) = (call.taken.elapsed(), used_memory_mib());
        let used = used.max(self.most_memory_mib.fetch_max(used, Ordering::Relaxed));
        let is_first = !self.has_reported.swap(true, Ordering::Relaxed);
        let init = self.init_duration.get().filter(|_| is_first);
        let init = init.map_or(String::new(), |it| {
            format!(r#","initDurationMs":{}"#, millis(*it))
        });
        let metrics = format!(
            r#","metrics":{{"durationMs":{},"billedDurationMs":{},"memorySizeMB":{},"maxMemoryUsedMB":{used}{init}}}"#,
            millis(took),
            took.as_micros().div_ceil(1000),
            self.function.memory_mib
        );
        self.tell(
            Schema::LOGS,
            "end",
            &format!(r#""requestId":{}"#, quoted(&call.id)),
        );
        self.tell(Schema::ALL, "report", &(ending.members(call) + &metrics));
    }
}
