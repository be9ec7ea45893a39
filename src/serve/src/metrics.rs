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

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("jumpjack");
        let all = &mut registry;
        let times = [
            ("call_seconds", "From a call's arrival to its answer"),
            (
                "queue_seconds",
                "From a call's arrival until a sandbox has it",
            ),
            (
                "runtime_seconds",
                "The runtime's part of a call, as the guest reports it",
            ),
            (
                "start_seconds",
                "From starting a sandbox until its runtime asks for an event",
            ),
        ];
        let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(0.000_25, 2.0, 22));
        Self {
            dropped_lines: add(
                all,
                "dropped_log_lines",
                "Lines that were past a limit or had no reader",
                Counter::default(),
            ),
            jailed: add(
                all,
                "jailed",
                "1 if the monitors run in jails",
                Gauge::default(),
            ),
            calls: add(all, "calls", "Calls, by how they ended", Family::default()),
            ended: add(
                all,
                "ended_sandboxes",
                "Sandboxes, by why they were destroyed",
                Family::default(),
            ),
            sandboxes: add(all, "sandboxes", "Sandboxes, by state", Family::default()),
            queued: add(
                all,
                "queued_calls",
                "Calls that wait for a sandbox",
                Family::default(),
            ),
            pending_events: add(
                all,
                "pending_events",
                "Events that were accepted and have yet to succeed",
                Family::default(),
            ),
            dead_letters: add(
                all,
                "dead_letters",
                "Events that have failed at every attempt",
                Family::default(),
            ),
            times: times
                .map(|(name, help)| add(all, name, help, Family::new_with_constructor(buckets))),
            registry,
        }
    }

    pub fn of(&self, function: &str) -> FunctionMetrics {
        let own = vec![("function", function.to_owned())];
        let [call_seconds, queue_seconds, runtime_seconds, start_seconds] =
            self.times.each_ref().map(|it| it.get_or_create_owned(&own));
        // A series that appears only with its first event shows no rise.
        for outcome in OUTCOMES {
            self.calls
                .get_or_create_owned(&labels(function, "outcome", outcome));
        }
        let in_state = |state| {
            self.sandboxes
                .get_or_create_owned(&labels(function, "state", state))
        };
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
        self.calls
            .get_or_create(&labels(&self.name, "outcome", outcome))
            .inc();
    }

    pub fn count_end(&self, reason: &str) {
        self.ended
            .get_or_create(&labels(&self.name, "reason", reason))
            .inc();
    }
}
