//! Confinement, hostile guests, and faults of the host.

mod driver;
mod floods;
mod flushes;
mod frame_socket;
mod full_disk;
mod hot_plug;
mod jailer;
mod kills;
mod landlock;
mod leaks;
mod memory;
mod metadata;
mod nbd;
mod platforms;
mod puppet;
mod queues;
mod seccomp;
mod secrets;
mod shared_folders;
mod stalls;
mod tracee;
mod vhost_user;
mod volumes;
mod vsock;

use jumpjack_tests::{Answer, Api, Monitor, Stage, tiny_guest};
use serde_json::json;

/// Writes `state` and `memory` in `folder`, for a paused guest.
fn snapshot(api: &Api, kind: &str, folder: &str) -> Answer {
    let (state, memory) = (format!("{folder}/state"), format!("{folder}/memory"));
    let request = json!({"snapshot_type": kind, "snapshot_path": state, "mem_file_path": memory});
    api.put("/snapshot/create", request)
}

/// What the tiny guest of the snapshot in `folder` counts next, or why it does not load.
fn next_count(stage: &Stage, folder: &str) -> Result<String, String> {
    let (state, memory) = (format!("{folder}/state"), format!("{folder}/memory"));
    let mut clone = Monitor::start(stage, &[]);
    let request = json!({"snapshot_path": state, "mem_file_path": memory, "resume_vm": true});
    match clone.api.put("/snapshot/load", request) {
        answer if answer.status == 204 => Ok(tiny_guest::count(&mut clone)),
        answer => Err(answer.fault()),
    }
}
