//! A guest that takes commands, under a monitor with an API and metrics.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::{Api, Guest, Monitor, Shell, Stage};

/// A running or paused guest. Dropping it kills the monitor.
pub struct Vm<'a> {
    /// The monitor's API.
    pub api: Api,
    /// The way to give the guest commands.
    pub shell: Shell,
    /// The monitor.
    pub monitor: Monitor<'a>,
    stage: &'a Stage,
}

/// The two files of a snapshot.
pub struct Snapshot {
    /// `snapshot_path`.
    pub state: PathBuf,
    /// `mem_file_path`.
    pub memory: PathBuf,
}

impl Snapshot {
    /// Paths that no other snapshot has.
    pub fn new(stage: &Stage) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        Self {
            state: stage.local(&format!("state{number}")),
            memory: stage.local(&format!("memory{number}")),
        }
    }
}

impl<'a> Vm<'a> {
    /// Boots `guest` with a vsock device and the stage's `probe`, and waits until it takes commands.
    pub fn boot(guest: Guest<'a>) -> Self {
        let guest = guest.script_with("/probe shell", &["probe"]);
        let vm = Self::around(guest.configure(), guest.stage);
        let vsock = json!({"guest_cid": 3, "uds_path": vm.shell.socket()});
        vm.api.put("/vsock", vsock).done();
        vm.api.action("InstanceStart").done();
        vm.shell.run("true");
        vm
    }

    /// Resumes a snapshot in a new monitor, which gets a vsock path of its own.
    pub fn restore(stage: &'a Stage, snapshot: &Snapshot) -> Self {
        Self::restore_with(stage, snapshot, json!({}))
    }

    /// As [`Vm::restore`], with `fields` over those of the request.
    pub fn restore_with(stage: &'a Stage, snapshot: &Snapshot, fields: Value) -> Self {
        let vm = Self::around(Monitor::start(stage, &[]), stage);
        let mut request = json!({
            "snapshot_path": snapshot.state,
            "mem_backend": {"backend_type": "File", "backend_path": snapshot.memory},
            "vsock_override": {"uds_path": vm.shell.socket()},
            "resume_vm": true,
        });
        for (field, value) in fields.as_object().expect("an object") {
            request[field] = value.clone();
        }
        vm.api.put("/snapshot/load", request).done();
        vm
    }

    fn around(monitor: Monitor<'a>, stage: &'a Stage) -> Self {
        monitor.keep_metrics();
        Self {
            api: monitor.api.clone(),
            shell: Shell::at(monitor.socket_path("vsock")),
            monitor,
            stage,
        }
    }

    /// Pauses the guest and takes a snapshot of that `snapshot_type`. The guest stays paused.
    pub fn save(&self, kind: &str, to: &Snapshot) {
        self.api.pause();
        let request =
            json!({"snapshot_type": kind, "snapshot_path": to.state, "mem_file_path": to.memory});
        self.api.put("/snapshot/create", request).done();
    }

    /// Takes a full snapshot, and kills the monitor.
    pub fn into_snapshot(self) -> Snapshot {
        let snapshot = Snapshot::new(self.stage);
        self.save("Full", &snapshot);
        snapshot
    }

    /// The same guest in a new monitor, by way of a snapshot. The old monitor is killed first.
    #[must_use]
    pub fn moved(self) -> Self {
        let stage = self.stage;
        Self::restore(stage, &self.into_snapshot())
    }

    /// See [`Monitor::metric`].
    #[track_caller]
    pub fn metric(&self, pointer: &str) -> usize {
        self.monitor.metric(pointer)
    }
}
