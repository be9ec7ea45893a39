//! Lambda's Telemetry API, and the Logs API before it: who has subscribed, and who gets which record.

mod delivery;
mod lines;
mod platform;
mod subscriber;
mod subscription;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

pub use lines::Lines;
pub use platform::{Ending, Status};
pub use subscriber::Subscriber;
use subscription::Schema;
pub use subscription::Subscription;

use super::Identity;
use super::reply::Reply;
use crate::lock;

/// Of the records from the start, which are kept for those who subscribe later in it.
const MAX_BACKLOG: usize = 256 << 10;

/// Where a record comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// Init.
    Platform,
    /// The output of the runtime's process.
    Function,
    /// The output of an external extension.
    Extension,
}

impl Source {
    fn name(self) -> &'static str {
        match self {
            Self::Platform => "platform",
            Self::Function => "function",
            Self::Extension => "extension",
        }
    }
}

#[derive(Clone)]
struct Record {
    source: Source,
    /// Those that have this kind of record.
    schemas: &'static [Schema],
    json: Arc<str>,
}

/// `record` is JSON.
fn envelope(kind: &str, record: &str) -> Arc<str> {
    let time = humantime::format_rfc3339_millis(SystemTime::now());
    format!(r#"{{"time":"{time}","type":"{kind}","record":{record}}}"#).into()
}

#[derive(Default)]
struct Audience {
    /// At most one for each extension.
    subscribers: Vec<Arc<Subscriber>>,
    backlog: Vec<Record>,
    /// Counts the records that did not fit, too.
    backlog_bytes: usize,
}

pub struct Telemetry {
    function: Identity,
    began: Instant,
    /// Off, it makes no records, so a function without subscribers pays nothing.
    is_on: AtomicBool,
    /// Nobody can subscribe once this is set.
    init_duration: OnceLock<Duration>,
    has_reported: AtomicBool,
    most_memory_mib: AtomicU64,
    audience: Mutex<Audience>,
}

impl Telemetry {
    pub fn new(function: Identity) -> Self {
        Self {
            function,
            began: Instant::now(),
            is_on: AtomicBool::new(false),
            init_duration: OnceLock::new(),
            has_reported: AtomicBool::new(false),
            most_memory_mib: AtomicU64::new(0),
            audience: Mutex::default(),
        }
    }

    fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    /// Call it as soon as there is an extension.
    pub fn turn_on(&self) {
        if self.init_duration.get().is_none() && !self.is_on.swap(true, Ordering::Relaxed) {
            self.init_started();
        }
    }

    fn close_subscriptions(&self) {
        let mut audience = lock(&self.audience);
        audience.backlog = Vec::new();
        (self.is_on).store(!audience.subscribers.is_empty(), Ordering::Relaxed);
    }

    /// The error is the reply where there is no new subscriber.
    pub fn subscribe(&self, name: &str, wanted: Subscription) -> Result<Arc<Subscriber>, Reply> {
        let is_logs_api = wanted.schema.is_of_logs_api();
        if self.init_duration.get().is_some() {
            let kind = match is_logs_api {
                true => "Logs.SubscriptionClosed",
                false => "Telemetry.SubscriptionClosed",
            };
            return Err(Reply::forbidden(kind, "The function has started"));
        }
        let mut audience = lock(&self.audience);
        if let Some(earlier) = audience.subscribers.iter().find(|it| it.name == name) {
            let message = "An extension cannot use both the Logs API and the Telemetry API";
            return Err(
                match earlier.wanted.schema.is_of_logs_api() == is_logs_api {
                    true => Reply::ok(r#""AlreadySubscribed""#),
                    false => Reply::bad_request("ValidationError", message),
                },
            );
        }
        let subscriber = Arc::new(Subscriber::new(name, wanted));
        audience.backlog.iter().for_each(|it| subscriber.offer(it));
        audience.subscribers.push(subscriber.clone());
        drop(audience);
        self.subscribed(&subscriber);
        Ok(subscriber)
    }

    fn publish(&self, source: Source, schemas: &'static [Schema], kind: &str, record: &str) {
        let record = Record {
            source,
            schemas,
            json: envelope(kind, record),
        };
        let mut audience = lock(&self.audience);
        audience.subscribers.iter().for_each(|it| it.offer(&record));
        if self.init_duration.get().is_none() {
            audience.backlog_bytes = audience.backlog_bytes.saturating_add(record.json.len());
            if audience.backlog_bytes <= MAX_BACKLOG {
                audience.backlog.push(record);
            }
        }
    }

    /// Has what is buffered sent now.
    fn hurry(&self) {
        lock(&self.audience)
            .subscribers
            .iter()
            .for_each(|it| it.hurry());
    }

    /// Waits, for at most `limit`, until every subscriber has taken what is buffered.
    pub fn drain(&self, limit: Duration) {
        self.hurry();
        let (began, subscribers) = (Instant::now(), lock(&self.audience).subscribers.clone());
        for subscriber in subscribers {
            subscriber.await_delivery(limit.saturating_sub(began.elapsed()));
        }
    }
}
