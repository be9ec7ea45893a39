//! What Prometheus is told.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

/// Function names need no escaping, and the other values are our own words.
type Labelled<M> = Family<Vec<(&'static str, String)>, M>;
type Times = Family<Vec<(&'static str, String)>, Histogram, fn() -> Histogram>;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const OUTCOMES: [&str; 7] = [
    "success",
    "error",
    "timeout",
    "crash",
    "out_of_memory",
    "failed",
    "throttled",
];

const TIMES: [(&str, &str); 4] = [
    ("call", "From a call's arrival to its answer"),
    ("queue", "From a call's arrival until a sandbox has it"),
    ("runtime", "The runtime's part of a call, by the guest"),
    ("start", "From a sandbox's start until it is ready"),
];

pub struct Metrics {
    registry: Registry,
    pub dropped_lines: Counter,
    pub jailed: Gauge,
    calls: Labelled<Counter>,
    ended: Labelled<Counter>,
    sandboxes: Labelled<Gauge>,
    queued: Labelled<Gauge>,
    pending_events: Labelled<Gauge>,
    dead_letters: Labelled<Gauge>,
    times: [Times; 4],
}

/// One function's.
pub struct FunctionMetrics {
    name: String,
    calls: Labelled<Counter>,
    ended: Labelled<Counter>,
    /// Starting, idle, busy and leaving.
    pub sandboxes: [Gauge; 4],
    pub queued: Gauge,
    pub pending_events: Gauge,
    pub dead_letters: Gauge,
    pub call_seconds: Histogram,
    pub queue_seconds: Histogram,
    pub runtime_seconds: Histogram,
    pub start_seconds: Histogram,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("jumpjack");
        let all = &mut registry;
        let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(0.000_25, 2.0, 22));
        Self {
            dropped_lines: add(all, "dropped_log_lines", "Lines past a limit, or unread"),
            jailed: add(all, "jailed", "1 if the monitors run in jails"),
            calls: add(all, "calls", "Calls, by how they ended"),
            ended: add(all, "ended_sandboxes", "Sandboxes, by why they ended"),
            sandboxes: add(all, "sandboxes", "Sandboxes, by state"),
            queued: add(all, "queued_calls", "Calls that wait for a sandbox"),
            pending_events: add(all, "pending_events", "Events that have yet to succeed"),
            dead_letters: add(all, "dead_letters", "Events that failed at every attempt"),
            times: TIMES.map(|(name, help)| {
                let family = Family::new_with_constructor(buckets);
                all.register(format!("{name}_seconds"), help, family.clone());
                family
            }),
            registry,
        }
    }

    pub fn of(&self, function: &str) -> FunctionMetrics {
        let own = vec![("function", function.to_owned())];
        let [call_seconds, queue_seconds, runtime_seconds, start_seconds] =
            self.times.each_ref().map(|it| it.get_or_create_owned(&own));
        // A series that appears only with its first event shows no rise.
        for outcome in OUTCOMES {
            (self.calls).get_or_create_owned(&labels(function, "outcome", outcome));
        }
        let in_state = |it| (self.sandboxes).get_or_create_owned(&labels(function, "state", it));
        FunctionMetrics {
            name: function.into(),
            calls: self.calls.clone(),
            ended: self.ended.clone(),
            sandboxes: ["starting", "idle", "busy", "leaving"].map(in_state),
            queued: self.queued.get_or_create_owned(&own),
            pending_events: self.pending_events.get_or_create_owned(&own),
            dead_letters: self.dead_letters.get_or_create_owned(&own),
            call_seconds,
            queue_seconds,
            runtime_seconds,
            start_seconds,
        }
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("it is in memory");
        text
    }
}

fn labels(function: &str, name: &'static str, value: &str) -> Vec<(&'static str, String)> {
    vec![("function", function.into()), (name, value.into())]
}

impl FunctionMetrics {
    pub fn count_call(&self, outcome: &str) {
        let labels = labels(&self.name, "outcome", outcome);
        self.calls.get_or_create(&labels).inc();
    }

    pub fn count_end(&self, reason: &str) {
        let labels = labels(&self.name, "reason", reason);
        self.ended.get_or_create(&labels).inc();
    }
}
