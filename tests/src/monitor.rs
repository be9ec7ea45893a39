//! A monitor with an API socket. A stage can have several.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Api, Outcome, Running, Stage, names_in, programs, status_field};

/// A monitor that is killed if the test ends first.
pub struct Monitor<'a> {
    /// Its API.
    pub api: Api,
    /// Its process, console and log.
    pub running: Running<'a>,
    /// Not on the stage, which may be shared from another host and so hold no sockets.
    sockets: TempDir,
}

impl<'a> Monitor<'a> {
    /// Starts it on the stage with `--api-sock` and `flags`, and waits until it listens.
    pub fn start(stage: &'a Stage, flags: &[&str]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("monitor{}.", COUNT.fetch_add(1, Ordering::Relaxed));
        let sockets = tempfile::tempdir().expect("a temporary folder");
        let api = Api::at(sockets.path().join("api"));
        let mut command = Command::new(&programs().monitor);
        command.arg("--api-sock").arg(api.socket()).args(flags);
        let mut running = Running::spawn(stage, &prefix, &mut command);
        let mut is_listening = false;
        let outcome = running.until(|_| {
            is_listening = UnixStream::connect(api.socket()).is_ok();
            is_listening
        });
        assert!(is_listening, "the monitor never listened: {outcome}");
        Self {
            api,
            running,
            sockets,
        }
    }

    /// A path at which a socket or a FIFO can be made. It is removed with the monitor.
    pub fn socket_path(&self, name: &str) -> PathBuf {
        self.sockets.path().join(name)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.running.child.id()
    }

    /// Makes [`Monitor::metric`] work. Call it before the boot.
    pub fn keep_metrics(&self) {
        let metrics = json!({"metrics_path": self.socket_path("metrics")});
        self.api.put("/metrics", metrics).done();
    }

    /// A counter's total, such as that of `/block/read_bytes`.
    #[track_caller]
    pub fn metric(&self, pointer: &str) -> usize {
        self.api.action("FlushMetrics").done();
        let text = fs::read_to_string(self.socket_path("metrics")).expect("it was put");
        let count = |line| {
            let metrics: Value = serde_json::from_str(line).expect("a line is JSON");
            let count = metrics.pointer(pointer).and_then(Value::as_u64);
            count.unwrap_or_else(|| panic!("no counter {pointer} in {line}"))
        };
        usize::try_from(text.lines().map(count).sum::<u64>()).expect("64 bits")
    }

    /// A size in its `/proc/PID/status`, such as `VmRSS`.
    pub fn status_mib(&self, field: &str) -> u64 {
        let size = status_field(self.pid(), field);
        let kib: u64 = size.trim_end_matches(" kB").parse().expect("a size");
        kib >> 10
    }

    /// How many descriptors it has open.
    pub fn descriptors(&self) -> usize {
        names_in(format!("/proc/{}/fd", self.pid())).len()
    }

    /// The id and the name of each of its threads, without those that KVM adds, or that soon end.
    pub fn threads(&self) -> Vec<(u32, String)> {
        let ids = names_in(format!("/proc/{}/task", self.pid()));
        let named = ids.iter().filter_map(|id| {
            let name = fs::read_to_string(format!("/proc/{id}/comm")).ok()?;
            Some((id.parse().ok()?, name.trim().to_owned()))
        });
        let is_lasting = |name: &str| !name.starts_with("kvm-") && name != "timer";
        named.filter(|it| is_lasting(&it.1)).collect()
    }

    /// Its console and log so far, and its status if it has ended.
    pub fn outcome(&mut self) -> Outcome {
        self.running.outcome()
    }

    /// Waits for it to end.
    pub fn wait(mut self) -> Outcome {
        self.running.until(|_| false)
    }
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("monitor {}: {}", self.pid(), self.outcome());
        }
    }
}
