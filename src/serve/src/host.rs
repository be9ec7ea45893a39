//! What all functions share: the plan, the log, the metrics, the memory budget, and the cells in
//! which monitors run.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use jumpjack_base::{TempFolder, lock};
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_sandbox::{Cells, HeldFile, Jailer, ScratchFolder, has_landlock};
use serde_json::json;
use tokio::sync::watch;

use crate::budget::Budget;
use crate::log::{Level, Log};
use crate::metrics::Metrics;
use crate::plan::{Config, Jailing, Plan};

pub struct Host {
    pub plan: Plan,
    pub cells: Cells,
    pub scratch: ScratchFolder,
    pub log: Log,
    pub metrics: Metrics,
    pub budget: Budget,
    /// Set when the server will wait no longer. Each pool has a receiver until it has ended.
    pub is_aborted: watch::Sender<bool>,
    /// Those that sandboxes have. A function's earlier pool may still be finishing its calls on some.
    pub taps: watch::Sender<HashSet<String>>,
    longest_timeout: Mutex<Duration>,
    last_id: AtomicU64,
    _boot_files: [HeldFile; 2],
}

impl Host {
    pub fn new(plan: Plan, config: &Config, state: TempFolder) -> Result<Self> {
        // Each client and each sandbox takes some descriptors.
        jumpjack_sandbox::raise_file_limit();
        let metrics = Metrics::new();
        let log = Log::start(metrics.dropped_lines.clone());
        let cells = make_cells(&plan, config, state, &log)?;
        metrics.jailed.set(cells.is_jailed().into());
        Ok(Self {
            _boot_files: [cells.hold(&plan.kernel)?, cells.hold(&plan.initramfs)?],
            plan,
            cells,
            scratch: ScratchFolder::new()?,
            is_aborted: watch::Sender::new(false),
            log,
            metrics,
            budget: Budget::default(),
            taps: watch::Sender::default(),
            longest_timeout: Mutex::default(),
            last_id: 0.into(),
        })
    }

    /// Of any sandbox so far, since one whose function has been changed or deleted may still have a call.
    pub fn longest_timeout(&self) -> Duration {
        *lock(&self.longest_timeout)
    }

    pub fn note_timeout(&self, timeout: Duration) {
        let mut longest = lock(&self.longest_timeout);
        *longest = timeout.max(*longest);
    }

    /// For a new sandbox.
    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }
}

/// They are jails if those can be had.
fn make_cells(plan: &Plan, config: &Config, state: TempFolder, log: &Log) -> Result<Cells> {
    let mut cells = Cells::new(state, plan.monitor.clone());
    let limited = config.all().find(|it| !it.cgroup.is_empty());
    match (jailer(plan).and_then(|it| cells.use_jailer(it)), limited) {
        (Ok(()), None) => {}
        (Ok(()), Some(_)) => cells.use_cgroups()?,
        (Err(error), Some(function)) => {
            return Err(error.context(format!("the cgroup of \"{}\" needs a jail", function.name)));
        }
        (Err(error), None) if plan.jailing == Jailing::Required => {
            return Err(error.context("a jail is required"));
        }
        (Err(error), None) => {
            let details = json!({"cause": error.in_one_line(), "landlock": has_landlock()});
            log.write(Level::Warning, "not_jailed", details);
        }
    }
    Ok(cells)
}

fn jailer(plan: &Plan) -> Result<Jailer> {
    if plan.jailing == Jailing::Off {
        return Err(Error::new("the jailer is turned off").help("leave that setting out"));
    }
    if !rustix::process::geteuid().is_root() {
        let error = Error::new("only root can make a jail").help("run the server as root");
        return Err(error.with_kind(ErrorKind::PermissionDenied));
    }
    let missing = || Error::new("jumpjack-jailer is not installed").help("put it beside jumpjack");
    Ok(Jailer {
        program: plan.jailer.clone().ok_or_else(missing)?,
        first_user: plan.first_jail_user,
    })
}
