//! What Prometheus is told.

use std::sync::atomic::AtomicU64;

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

const GAUGES: [(&str, &str); 4] = [
    ("queued_calls", "Calls that wait for a sandbox"),
    ("pending_events", "Events that have yet to succeed"),
    ("dead_letters", "Events that failed at every attempt"),
    ("memory_bytes", "Resident memory of the sandboxes"),
];
const TIMES: [(&str, &str); 4] = [
    ("call", "From a call's arrival to its answer"),
    ("queue", "From a call's arrival until a sandbox has it"),
    ("runtime", "The runtime's part of a call, by the guest"),
    ("start", "From a sandbox's start until it is ready"),
];

const STATES: [&str; 4] = ["starting", "idle", "busy", "leaving"];
/// Why a sandbox that has not failed ends.
const RETIREMENTS: [&str; 6] = ["age", "calls", "idle", "trial", "update", "drain"];

/// Why a replica does, besides.
const REPLACEMENTS: [&str; 3] = ["epoch", "outvoted", "undecided"];
const ALARMS: [&str; 5] = ["answer", "state", "stall", "crash", "no_quorum"];

type Seconds = Counter<f64, AtomicU64>;

pub struct Metrics {
    registry: Registry,
    pub dropped_lines: Counter,
    pub jailed: Gauge,
    calls: Labelled<Counter>,
    ended: Labelled<Counter>,
    alarms: Labelled<Counter>,
    logged_calls: Labelled<Gauge>,
    sandboxes: Labelled<Gauge>,
    gauges: [Labelled<Gauge>; 4],
    cpu_seconds: Labelled<Seconds>,
    times: [Times; 4],
}

/// One function's.
#[derive(Clone)]
pub struct FunctionMetrics {
    calls: Vec<(&'static str, Counter)>,
    ended: Vec<(&'static str, Counter)>,
    alarms: Vec<(&'static str, Counter)>,
    pub logged_calls: Gauge,
    /// By [`STATES`].
    pub sandboxes: [Gauge; 4],
    pub queued: Gauge,
    pub pending_events: Gauge,
    pub dead_letters: Gauge,
    pub memory_bytes: Gauge,
    pub cpu_seconds: Seconds,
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
            alarms: add(
                all,
                "replica_alarms",
                "Signs of an intruder, or of a function that is not deterministic",
            ),
            logged_calls: add(
                all,
                "logged_calls",
                "Calls since a replicated function's checkpoint",
            ),
            sandboxes: add(all, "sandboxes", "Sandboxes, by state"),
            gauges: GAUGES.map(|(name, help)| add(all, name, help)),
            cpu_seconds: add(all, "cpu_seconds", "Processor time of the sandboxes"),
            times: TIMES.map(|(name, help)| {
                let family = Family::new_with_constructor(buckets);
                all.register(format!("{name}_seconds"), help, family.clone());
                family
            }),
            registry,
        }
    }

    pub fn of(&self, function: &str, is_replicated: bool) -> FunctionMetrics {
        let own = vec![("function", function.to_owned())];
        let [call_seconds, queue_seconds, runtime_seconds, start_seconds] =
            self.times.each_ref().map(|it| it.get_or_create_owned(&own));
        let [queued, pending_events, dead_letters, memory_bytes] = self
            .gauges
            .each_ref()
            .map(|it| it.get_or_create_owned(&own));
        // A series that appears only with its first event shows no rise.
        let counter = |family: &Labelled<Counter>, label, value| {
            let labels = labels(function, label, value);
            (value, family.get_or_create_owned(&labels))
        };
        let in_state = |it| (self.sandboxes).get_or_create_owned(&labels(function, "state", it));
        FunctionMetrics {
            calls: OUTCOMES
                .map(|it| counter(&self.calls, "outcome", it))
                .into(),
            ended: (reasons(is_replicated).map(|it| counter(&self.ended, "reason", it))).collect(),
            alarms: (ALARMS
                .into_iter()
                .filter(|_| is_replicated)
                .map(|it| counter(&self.alarms, "alarm", it)))
            .collect(),
            logged_calls: match is_replicated {
                true => self.logged_calls.get_or_create_owned(&own),
                false => Gauge::default(),
            },
            sandboxes: STATES.map(in_state),
            queued,
            pending_events,
            dead_letters,
            memory_bytes,
            cpu_seconds: self.cpu_seconds.get_or_create_owned(&own),
            call_seconds,
            queue_seconds,
            runtime_seconds,
            start_seconds,
        }
    }

    /// What its last sandboxes count after this is not shown.
    pub fn forget(&self, function: &str) {
        let own = vec![("function", function.to_owned())];
        for (times, gauges) in self.times.iter().zip(&self.gauges) {
            times.remove(&own);
            gauges.remove(&own);
        }
        self.cpu_seconds.remove(&own);
        for outcome in OUTCOMES {
            self.calls.remove(&labels(function, "outcome", outcome));
        }
        self.logged_calls.remove(&own);
        for alarm in ALARMS {
            self.alarms.remove(&labels(function, "alarm", alarm));
        }
        for reason in reasons(true) {
            self.ended.remove(&labels(function, "reason", reason));
        }
        for state in STATES {
            self.sandboxes.remove(&labels(function, "state", state));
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

fn reasons(is_replicated: bool) -> impl Iterator<Item = &'static str> {
    let faults = OUTCOMES.into_iter();
    (faults.filter(|it| !matches!(*it, "success" | "throttled")))
        .chain(RETIREMENTS)
        .chain(REPLACEMENTS.into_iter().filter(move |_| is_replicated))
}

fn count(counters: &[(&str, Counter)], value: &str) {
    let counter = counters.iter().find(|it| it.0 == value);
    counter.expect("each value has a series").1.inc();
}

impl FunctionMetrics {
    pub fn count_call(&self, outcome: &str) {
        count(&self.calls, outcome);
    }

    pub fn count_alarm(&self, alarm: &str) {
        count(&self.alarms, alarm);
    }

    pub fn count_end(&self, reason: &str) {
        count(&self.ended, reason);
    }
}
