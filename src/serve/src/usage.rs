//! The memory and the processor time of a function's monitors, as the host's kernel counts them.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use jumpjack_base::lock;
use jumpjack_error::{Context, Result};

use crate::metrics::FunctionMetrics;

/// By sandbox.
pub struct Usage {
    monitors: Mutex<HashMap<u64, Monitor>>,
    metrics: FunctionMetrics,
}

struct Monitor {
    /// Open, so that it can never be of another process with the same id.
    stat: File,
    /// The clock ticks that the metrics have already.
    counted: u64,
}

impl Usage {
    pub fn new(metrics: FunctionMetrics) -> Self {
        Self {
            monitors: Mutex::default(),
            metrics,
        }
    }

    pub fn add(&self, sandbox: u64, pid: u32) -> Result<()> {
        let path = format!("/proc/{pid}/stat");
        let stat = File::open(&path).context(|| format!("cannot open {path}"))?;
        lock(&self.monitors).insert(sandbox, Monitor { stat, counted: 0 });
        Ok(())
    }

    /// Call it before the monitor is waited for.
    pub fn remove(&self, sandbox: u64) {
        if let Some(mut monitor) = lock(&self.monitors).remove(&sandbox) {
            self.measure(&mut monitor);
        }
    }

    /// In bytes. A monitor gives back no page that its guest has touched, so this is also its peak.
    pub fn memory_of(&self, sandbox: u64) -> u64 {
        (lock(&self.monitors).get_mut(&sandbox)).map_or(0, |it| self.measure(it))
    }

    /// Brings the metrics up to date.
    pub fn publish(&self) {
        let mut monitors = lock(&self.monitors);
        let bytes: u64 = monitors.values_mut().map(|it| self.measure(it)).sum();
        (self.metrics.memory_bytes).set(bytes.try_into().unwrap_or(i64::MAX));
    }

    /// Counts its time, and gives its resident bytes. One that has ended has neither.
    fn measure(&self, monitor: &mut Monitor) -> u64 {
        let mut line = [0; 1024];
        let length = monitor.stat.read_at(&mut line, 0).unwrap_or(0);
        let (ticks, pages) = parse(&line[..length]).unwrap_or_default();
        let new = ticks.saturating_sub(monitor.counted);
        monitor.counted += new;
        let seconds = new as f64 / rustix::param::clock_ticks_per_second() as f64;
        self.metrics.cpu_seconds.inc_by(seconds);
        pages * rustix::param::page_size() as u64
    }
}

/// The ticks in user and kernel mode, and the resident pages: fields 14, 15 and 24 in proc_pid_stat(5).
fn parse(stat: &[u8]) -> Option<(u64, u64)> {
    // The second field is the name, which the process chooses.
    let rest = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let field = |number: usize| rest.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
    Some((field(14)? + field(15)?, field(24)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_cannot_forge_its_figures_with_its_name() {
        let stat =
            b"7 (a\xff) S 1 2 3) S 1 7 7 0 -1 4 90 0 0 0 30 12 5 5 20 0 3 0 100 99999 640 18";
        assert_eq!(parse(stat), Some((42, 640)));
    }
}
