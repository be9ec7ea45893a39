//! Snapshots of the tiny guest, whose two counters show its registers and its memory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use jumpjack_tests::{Answer, Api, Monitor, Stage};
use serde_json::{Value, json};

use crate::tiny_guest::{START_DRIVER, count, order};
use crate::{assert_fault, equipped, halting, on_network, on_stage, read, state, tiny, with};

pub fn create(api: &Api, name: &str, fields: Value) -> Answer {
    let files = json!({"snapshot_path": format!("{name}.state"), "mem_file_path": format!("{name}.memory")});
    api.put("/snapshot/create", with(files, fields))
}

/// Pauses the guest, and writes `name.state` and `name.memory`.
pub fn take(api: &Api, name: &str) {
    api.pause();
    create(api, name, json!({})).done();
}

/// The body that loads a snapshot and runs its guest.
pub fn loading(name: &str) -> Value {
    let memory = json!({"backend_type": "File", "backend_path": format!("{name}.memory")});
    json!({"snapshot_path": format!("{name}.state"), "mem_backend": memory, "resume_vm": true})
}

pub fn restore<'a>(stage: &'a Stage, body: Value) -> Monitor<'a> {
    let monitor = Monitor::start(stage, &[]);
    monitor.api.put("/snapshot/load", body).done();
    monitor
}

/// What a clone of the snapshot `name` counts first.
pub fn next_count(stage: &Stage, name: &str) -> String {
    count(&mut restore(stage, loading(name)))
}

/// Has the tiny guest count once more, and leaves it paused.
pub fn advance(monitor: &mut Monitor) {
    monitor.api.resume();
    count(monitor);
    monitor.api.pause();
}

/// A tiny guest that has counted once, and is paused after the snapshot `first`.
pub fn parent(guest: jumpjack_tests::Guest<'_>) -> Monitor<'_> {
    let mut monitor = guest.launch();
    assert_eq!(count(&mut monitor), "a1");
    take(&monitor.api, "first");
    monitor
}

#[test]
fn the_parent_and_each_clone_go_on_from_the_snapshot_by_themselves() {
    on_stage(|stage| {
        let mut parent = parent(tiny(stage).machine("vcpu_count", 2));
        assert_eq!(state(&parent.api), "Paused");
        parent.api.resume();
        assert_eq!(count(&mut parent), "b2");
        for _ in 0..2 {
            let mut clone = restore(stage, loading("first"));
            assert_eq!([count(&mut clone), count(&mut clone)], ["b2", "c3"]);
            assert_eq!(
                clone.api.get("/machine-config").ok(),
                parent.api.get("/machine-config").ok()
            );
        }
    });
}

#[test]
fn a_restored_guest_is_paused_unless_it_is_told_to_run() {
    on_stage(|stage| {
        parent(tiny(stage));
        let mut clone = restore(
            stage,
            json!({"snapshot_path": "first.state", "mem_file_path": "first.memory"}),
        );
        assert_eq!(state(&clone.api), "Paused");
        clone.api.resume();
        assert_eq!(count(&mut clone), "b2");
    });
}

#[test]
fn a_clone_says_that_it_shares_its_layout() {
    on_stage(|stage| {
        let original = parent(tiny(stage)).api.get("/randomization").ok();
        let mut clone = restore(stage, loading("first"));
        let expected = with(
            original,
            json!({"from_snapshot": true, "shared_with_clones": true}),
        );
        assert_eq!(clone.api.get("/randomization").ok(), expected);
        assert!(clone.outcome().log.contains("layout"));
    });
}

#[test]
fn a_clone_can_be_saved_over_the_files_that_it_runs_from() {
    on_stage(|stage| {
        parent(tiny(stage));
        for expected in ["b2", "c3", "d4"] {
            let mut clone = restore(stage, loading("first"));
            assert_eq!(count(&mut clone), expected);
            take(&clone.api, "first");
        }
    });
}

#[test]
fn a_diff_into_the_memory_file_brings_it_up_to_date() {
    on_stage(|stage| {
        for is_tracked in [true, false] {
            let mut parent = parent(tiny(stage).machine("track_dirty_pages", is_tracked));
            advance(&mut parent);
            create(&parent.api, "first", json!({"snapshot_type": "Diff"})).done();
            assert_eq!(next_count(stage, "first"), "c3");
        }
    });
}

#[test]
fn a_diff_by_itself_is_sparse_and_cannot_be_loaded() {
    on_stage(|stage| {
        let parent = parent(tiny(stage).machine("track_dirty_pages", true));
        create(&parent.api, "diff", json!({"snapshot_type": "Diff"})).done();
        let file = fs::metadata(stage.path("diff.memory")).unwrap();
        assert!(
            file.len() == 64 << 20 && file.blocks() * 512 < 1 << 20,
            "{file:?}"
        );
        assert_fault(
            &Monitor::start(stage, &[])
                .api
                .put("/snapshot/load", loading("diff")),
            "merge",
        );
    });
}

#[test]
fn a_clones_diff_by_itself_cannot_be_loaded() {
    on_stage(|stage| {
        parent(tiny(stage));
        for is_tracked in [true, false] {
            let tracking = json!({"track_dirty_pages": is_tracked});
            let clone = restore(stage, with(loading("first"), tracking));
            let name = format!("diff-{is_tracked}");
            clone.api.pause();
            create(&clone.api, &name, json!({"snapshot_type": "Diff"})).done();
            let other = Monitor::start(stage, &[]);
            assert_fault(&other.api.put("/snapshot/load", loading(&name)), "merge");
        }
    });
}

#[test]
fn a_diff_is_not_merged_into_an_older_snapshot() {
    on_stage(|stage| {
        let mut parent = parent(tiny(stage).machine("track_dirty_pages", true));
        parent.api.resume();
        count(&mut parent);
        take(&parent.api, "second");
        let diff = json!({"snapshot_type": "Diff"});
        assert_fault(&create(&parent.api, "first", diff.clone()), "last snapshot");
        assert_eq!(next_count(stage, "first"), "b2");
        create(&parent.api, "second", diff).done();
        assert_eq!(next_count(stage, "second"), "c3");
    });
}

#[test]
fn a_snapshot_that_fails_leaves_the_last_one_and_the_guest_whole() {
    on_stage(|stage| {
        let mut parent = parent(tiny(stage));
        for (fields, cause) in [
            (json!({"mem_file_path": "no/memory"}), "no/memory"),
            (json!({"snapshot_path": "no/state"}), "no/state"),
            (json!({"snapshot_path": "."}), "regular file"),
            (json!({"mem_file_path": "first.state"}), "first.state"),
        ] {
            assert_fault(&create(&parent.api, "first", fields), cause);
        }
        assert_eq!(next_count(stage, "first"), "b2");
        parent.api.resume();
        assert_eq!(count(&mut parent), "b2");
    });
}

#[test]
fn devices_come_back_under_other_names_and_metadata_does_not() {
    on_network(|stage| {
        let mut parent = equipped(tiny(stage)).launch();
        order(&mut parent, START_DRIVER);
        parent
            .api
            .patch("/balloon", json!({"amount_mib": 7}))
            .done();
        parent
            .api
            .put("/mmds", json!({"whose": "the parent's"}))
            .done();
        take(&parent.api, "first");

        let overrides = json!({
            "network_overrides": [{"iface_id": "eth0", "host_dev_name": "tap1"}],
            "vsock_override": {"uds_path": "clone.vsock"},
        });
        let mut clone = restore(stage, with(loading("first"), overrides));
        let mut expected = parent.api.get("/vm/config").ok();
        expected["network-interfaces"][0]["host_dev_name"] = "tap1".into();
        expected["vsock"]["uds_path"] = "clone.vsock".into();
        assert_eq!(clone.api.get("/vm/config").ok(), expected);
        assert_eq!(clone.api.get("/mmds").ok(), json!({}));
        UnixStream::connect(stage.path("clone.vsock")).unwrap();
        assert_eq!(count(&mut clone), "b2");
    });
}

#[test]
fn the_log_the_metrics_the_console_and_metadata_may_come_before_a_load() {
    on_network(|stage| {
        parent(equipped(tiny(stage)));
        fs::remove_file(stage.path("vsock")).unwrap();
        let clone = Monitor::start(stage, &[]);
        clone.api.configure(&json!({
            "logger": {"log_path": "log"},
            "metrics": {"metrics_path": "metrics"},
            "serial": {"serial_out_path": "serial"},
            "mmds": {"whose": "the clone's"},
        }));
        clone.api.put("/snapshot/load", loading("first")).done();
        assert_eq!(clone.api.get("/mmds").ok()["whose"], "the clone's");
        clone.api.action("SendCtrlAltDel").done();
        clone.wait();
        assert_eq!(read(stage, "serial"), "b2");
    });
}

#[test]
fn a_load_that_is_only_badly_put_leaves_the_monitor_running() {
    on_stage(|stage| {
        parent(tiny(stage));
        let api = &Monitor::start(stage, &[]).api;
        for body in [
            json!({"snapshot_path": "first.state"}),
            with(loading("first"), json!({"mem_file_path": "first.memory"})),
        ] {
            assert_fault(&api.put("/snapshot/load", body), "mem_backend");
        }
        api.put("/snapshot/load", loading("first")).done();

        let api = &halting(stage).configure().api;
        api.put("/snapshot/load", loading("first")).fault();
        api.action("InstanceStart").done();
    });
}
