//! The metrics: one line of JSON for each report, in Firecracker's format.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{Metrics, SnapshotKind};
use jumpjack_telemetry::{Counter, Counts, LineSink};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use crate::request::{Command, Preparation, Request};

const INTERVAL: Duration = Duration::from_secs(60);

/// For each method, its group and the routes that it counts, by the first part of their path.
type Counted = (
    &'static str,
    &'static str,
    &'static [(&'static str, &'static str)],
);
const COUNTED: [Counted; 3] = [
    (
        "GET",
        "get_api_requests",
        &[
            ("", "instance_info"),
            ("machine-config", "machine_cfg"),
            ("mmds", "mmds"),
            ("version", "vmm_version"),
        ],
    ),
    (
        "PUT",
        "put_api_requests",
        &[
            ("actions", "actions"),
            ("boot-source", "boot_source"),
            ("cpu-config", "cpu_cfg"),
            ("drives", "drive"),
            ("logger", "logger"),
            ("machine-config", "machine_cfg"),
            ("metrics", "metrics"),
            ("mmds", "mmds"),
            ("network-interfaces", "network"),
            ("serial", "serial"),
            ("vsock", "vsock"),
        ],
    ),
    (
        "PATCH",
        "patch_api_requests",
        &[
            ("drives", "drive"),
            ("machine-config", "machine_cfg"),
            ("mmds", "mmds"),
            ("network-interfaces", "network"),
        ],
    ),
];
const TIMED: [&str; 5] = [
    "pause_vm",
    "resume_vm",
    "full_create_snapshot",
    "diff_create_snapshot",
    "load_snapshot",
];

pub(crate) fn counter_of(method: &str, route: &str) -> Option<(&'static str, &'static str)> {
    let (_, group, routes) = COUNTED.iter().find(|(counted, ..)| *counted == method)?;
    routes
        .iter()
        .find(|(counted, _)| *counted == route)
        .map(|(_, stem)| (*group, *stem))
}

pub(crate) fn latency_of(request: &Request) -> Option<&'static str> {
    let [pause, resume, full, diff, load] = TIMED;
    match request {
        Request::AfterBoot(Command::Pause) => Some(pause),
        Request::AfterBoot(Command::Resume) => Some(resume),
        Request::AfterBoot(Command::Snapshot(SnapshotKind::Full, _)) => Some(full),
        Request::AfterBoot(Command::Snapshot(SnapshotKind::Diff, _)) => Some(diff),
        Request::BeforeBoot(Preparation::LoadSnapshot(_)) => Some(load),
        _ => None,
    }
}

pub(crate) fn microseconds(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

/// What a jailer says of its own start, in microseconds.
#[derive(Debug, Default, Clone, Copy)]
#[non_exhaustive]
pub struct StartTimes {
    /// The monotonic clock.
    pub clock: Option<u64>,
    /// This process's CPU time.
    pub cpu: Option<u64>,
    /// The CPU time of the processes that it was forked from.
    pub parents_cpu: Option<u64>,
}

/// How many requests came and how many failed, by group and stem.
pub(crate) type RequestCounts = BTreeMap<(&'static str, &'static str), [u64; 2]>;

#[derive(Default)]
pub(crate) struct Reporter {
    sink: Option<LineSink>,
    /// From the first report on.
    due: Option<Instant>,
    requests: RequestCounts,
    pub deprecated_calls: Counter,
    /// Lines of the log and of the metrics that were dropped, until a report of that gets through.
    missed: (u64, u64),
    /// From the request's arrival and from the start of its work.
    latencies: BTreeMap<&'static str, [Duration; 2]>,
    start_up: Counts,
}

impl Reporter {
    pub fn open(&mut self, path: &Path) -> Result<()> {
        if self.sink.is_some() {
            return Err(Error::new("the metrics have a file already").help("name it once"));
        }
        self.sink = Some(
            LineSink::open(path)
                .context(|| format!("cannot open the metrics file \"{}\"", path.display()))?,
        );
        jumpjack_telemetry::start_timing();
        Ok(())
    }

    /// The start-up ends now. A time is 0 unless a jailer has said when it began.
    pub fn note_start(&mut self, times: StartTimes) {
        let since = |clock, start: Option<u64>| {
            start.map_or(0, |start| {
                microseconds(clock_gettime(clock).try_into().unwrap_or_default())
                    .saturating_sub(start)
            })
        };
        let cpu = since(ClockId::ProcessCPUTime, times.cpu)
            .saturating_add(times.parents_cpu.unwrap_or(0));
        self.start_up = [
            (
                "process_startup_time_us",
                since(ClockId::Monotonic, times.clock),
            ),
            ("process_startup_time_cpu_us", cpu),
        ]
        .into();
    }

    pub fn count(&mut self, counter: (&'static str, &'static str), has_failed: bool) {
        self.requests.entry(counter).or_default()[usize::from(has_failed)] += 1;
    }

    pub fn add_counts(&mut self, counts: RequestCounts) {
        for (counter, [came, failed]) in counts {
            let totals = self.requests.entry(counter).or_default();
            *totals = [totals[0] + came, totals[1] + failed];
        }
    }

    pub fn time(&mut self, name: &'static str, since: [Instant; 2]) {
        self.latencies
            .insert(name, since.map(|start| start.elapsed()));
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Writes a line, if there is a file. `gather` adds what others have counted.
    pub fn report(
        &mut self,
        missed_log_lines: impl FnOnce() -> u64,
        gather: impl FnOnce(&mut Metrics),
    ) {
        if self.sink.is_none() {
            return;
        }
        let mut metrics = Metrics::default();
        gather(&mut metrics);
        metrics.add("api_server", self.start_up.clone());
        metrics.add(
            "deprecated_api",
            [("deprecated_http_api_calls", self.deprecated_calls.take())].into(),
        );
        self.missed.0 += missed_log_lines();
        metrics.add(
            "logger",
            [
                ("missed_log_count", self.missed.0),
                ("missed_metrics_count", self.missed.1),
            ]
            .into(),
        );
        let mut line = json!({});
        for (group, counts) in metrics.groups() {
            for (name, &count) in counts {
                let field = (name.split('.')).fold(&mut line[group], |outer, key| &mut outer[key]);
                *field = count.into();
            }
        }
        self.add_requests(&mut line);
        line["utc_timestamp_ms"] =
            (microseconds(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()) / 1000).into();
        if self
            .sink
            .as_mut()
            .is_some_and(|sink| !sink.write(format!("{line}\n").as_bytes()))
        {
            self.missed.1 += 1;
        } else {
            self.missed = (0, 0);
        }
        self.due = Some(Instant::now() + INTERVAL);
    }

    fn add_requests(&mut self, line: &mut Value) {
        for (method, group, routes) in COUNTED {
            for &(_, stem) in routes {
                let [came, failed] = self.requests.remove(&(group, stem)).unwrap_or_default();
                line[group][format!("{stem}_count")] = came.into();
                if method != "GET" {
                    line[group][format!("{stem}_fails")] = failed.into();
                }
            }
        }
        for name in TIMED {
            let [whole, work] = self
                .latencies
                .get(name)
                .copied()
                .unwrap_or_default()
                .map(microseconds);
            line["latencies_us"][name] = whole.into();
            line["latencies_us"][format!("vmm_{name}")] = work.into();
        }
    }
}
