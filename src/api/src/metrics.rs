//! The metrics: one line of JSON for each report, in Firecracker's format.

mod line;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{Metrics, SnapshotKind};
use jumpjack_telemetry::{Counter, LineSink, logger};
pub(crate) use line::Labels;
use line::Line;
use rustix::time::{ClockId, clock_gettime};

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
            ("hotplug", "hotplug_memory"),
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
            ("hotplug", "hotplug_memory"),
            ("logger", "logger"),
            ("machine-config", "machine_cfg"),
            ("metrics", "metrics"),
            ("mmds", "mmds"),
            ("network-interfaces", "network"),
            ("pmem", "pmem"),
            ("serial", "serial"),
            ("vsock", "vsock"),
        ],
    ),
    (
        "PATCH",
        "patch_api_requests",
        &[
            ("drives", "drive"),
            ("hotplug", "hotplug_memory"),
            ("machine-config", "machine_cfg"),
            ("mmds", "mmds"),
            ("network-interfaces", "network"),
            ("pmem", "pmem"),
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

/// Lines of the log and of the metrics that were lost, until a report of that gets through.
#[derive(Default)]
struct Losses {
    log_lines: u64,
    suppressed_log_lines: u64,
    reports: u64,
    failed_reports: u64,
}

#[derive(Default)]
pub(crate) struct Reporter {
    sink: Option<LineSink>,
    labels: Labels,
    /// From the first report on.
    due: Option<Instant>,
    requests: RequestCounts,
    pub deprecated_calls: Counter,
    losses: Losses,
    /// From the request's arrival and from the start of its work.
    latencies: BTreeMap<&'static str, [Duration; 2]>,
    /// On the clock, and of CPU time.
    start_up: [u64; 2],
}

impl Reporter {
    pub fn open(&mut self, path: &Path, labels: Labels) -> Result<()> {
        if self.sink.is_some() {
            return Err(Error::new("the metrics have a file already").help("name it once"));
        }
        self.sink = Some(
            LineSink::open(path)
                .context(|| format!("cannot open the metrics file \"{}\"", path.display()))?,
        );
        self.labels = labels;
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
        self.start_up = [since(ClockId::Monotonic, times.clock), cpu];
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
        let Some(mut sink) = self.sink.take() else {
            return;
        };
        let mut metrics = Metrics::default();
        gather(&mut metrics);
        self.losses.log_lines += missed_log_lines();
        self.losses.suppressed_log_lines += logger::SUPPRESSED.take();

        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut line = Line::new(microseconds(now) / 1000, &self.labels);
        self.add_own(&mut line);
        self.add_requests(&mut line);
        for (key, counts) in metrics.groups() {
            line.group(key, counts);
        }
        if sink.write(line.finish().as_bytes()) {
            self.losses = Losses::default();
        } else {
            self.losses.reports += 1;
        }
        self.losses.failed_reports += u64::from(sink.has_failed());
        (self.sink, self.due) = (Some(sink), Some(Instant::now() + INTERVAL));
    }

    fn add_own(&self, line: &mut Line) {
        let mut group = |key, fields: &[(&str, u64)]| {
            line.open_group(key);
            for &(name, count) in fields {
                line.field([name, ""], count);
            }
            line.close_group();
        };
        let ([clock, cpu], losses) = (self.start_up, &self.losses);
        group(
            "api_server",
            &[
                ("process_startup_time_us", clock),
                ("process_startup_time_cpu_us", cpu),
            ],
        );
        group(
            "deprecated_api",
            &[("deprecated_http_api_calls", self.deprecated_calls.take())],
        );
        group(
            "logger",
            &[
                ("missed_log_count", losses.log_lines),
                ("rate_limited_log_count", losses.suppressed_log_lines),
                ("missed_metrics_count", losses.reports),
                ("metrics_fails", losses.failed_reports),
            ],
        );
    }

    fn add_requests(&mut self, line: &mut Line) {
        for (method, group, routes) in COUNTED {
            line.open_group(group);
            for &(_, stem) in routes {
                let [came, failed] = self.requests.remove(&(group, stem)).unwrap_or_default();
                line.field([stem, "_count"], came);
                if method != "GET" {
                    line.field([stem, "_fails"], failed);
                }
            }
            line.close_group();
        }
        line.open_group("latencies_us");
        for name in TIMED {
            let [whole, work] = self.latencies.get(name).copied().unwrap_or_default();
            line.field(["", name], microseconds(whole));
            line.field(["vmm_", name], microseconds(work));
        }
        line.close_group();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn reports_that_a_full_disk_refused_are_counted_in_the_next_that_gets_through() {
        let mut reporter = Reporter::default();
        reporter
            .open("/dev/full".as_ref(), Labels::default())
            .unwrap();
        (0..2).for_each(|_| reporter.report(|| 3, |_| {}));
        let folder = jumpjack_base::TempFolder::new().unwrap();
        let file = folder.path().join("metrics");
        reporter.sink = Some(LineSink::open(&file).unwrap());
        (0..2).for_each(|_| reporter.report(|| 0, |_| {}));
        let losses = |line| {
            let line: Value = serde_json::from_str(line).unwrap();
            json!(
                ["metrics_fails", "missed_metrics_count", "missed_log_count"]
                    .map(|name| &line["logger"][name])
            )
        };
        let text = std::fs::read_to_string(&file).unwrap();
        assert_eq!(
            Vec::from_iter(text.lines().map(losses)),
            [json!([2, 2, 6]), json!([0, 0, 0])]
        );
    }
}
