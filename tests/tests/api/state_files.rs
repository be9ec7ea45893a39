//! Snapshots that cannot be used, and one that every later release must still restore.

use std::fs;
use std::process::Command;

use jumpjack_tests::{
    Monitor, Running, Stage, checkout, output_of, with_emulated_host, with_network,
};
use serde_json::{Value, json};

use crate::chains::snapshot_command;
use crate::snapshots::{loading, next_count, parent, restore, take};
use crate::tiny_guest::count;
use crate::{assert_fault, on_stage, tiny, with};

/// The answer must come before the monitor ends.
#[track_caller]
pub fn assert_load_fails(stage: &Stage, body: Value, cause: &str) {
    let monitor = Monitor::start(stage, &[]);
    assert_fault(&monitor.api.put("/snapshot/load", body), cause);
    let outcome = monitor.wait();
    assert!(
        outcome.status == Some(1) && outcome.log.contains(cause),
        "{outcome}"
    );
}

#[test]
fn a_damaged_or_foreign_state_file_is_refused_with_the_cause() {
    on_stage(|stage| {
        parent(tiny(stage));
        let whole = fs::read(stage.path("first.state")).unwrap();
        let changed = |at: usize| {
            let mut bytes = whole.clone();
            bytes[at] ^= 2;
            bytes
        };
        let firecrackers = [&0x0710_1984_8664_0000_u64.to_le_bytes()[..], &[1; 100]].concat();
        for (bytes, cause) in [
            (vec![], "empty"),
            (whole[..20].to_vec(), "damaged"),
            (whole[..whole.len() - 1].to_vec(), "damaged"),
            (changed(0), "not a jumpjack state file"),
            (changed(17), "format 516"),
            (changed(whole.len() / 2), "checksum"),
            (firecrackers, "Firecracker's"),
        ] {
            stage.write("first.state", bytes);
            assert_load_fails(stage, loading("first"), cause);
        }
    });
}

#[test]
fn a_memory_file_that_is_not_the_state_files_own_is_refused() {
    on_stage(|stage| {
        take(&parent(tiny(stage)).api, "second");
        let files = |state, memory| json!({"snapshot_path": state, "mem_file_path": memory});
        assert_load_fails(
            stage,
            files("first.state", "second.memory"),
            "does not belong",
        );
        assert_load_fails(stage, files("first.state", "disk"), "64 MiB");
        assert_load_fails(stage, files("first.state", "absent"), "absent");
        assert_load_fails(
            stage,
            files("first.memory", "first.state"),
            "not the memory file",
        );
    });
}

#[test]
fn a_load_fails_without_what_the_snapshot_names() {
    on_stage(|stage| {
        parent(tiny(stage).drive("disk", json!({})));
        for (fields, cause) in [
            (
                json!({"network_overrides": [{"iface_id": "lost", "host_dev_name": "tap0"}]}),
                "lost",
            ),
            (json!({"vsock_override": {"uds_path": "vsock"}}), "vsock"),
            (
                json!({"mem_backend": {"backend_type": "Uffd", "backend_path": "nobody"}}),
                "page",
            ),
            (json!({"huge_pages": "2M"}), "Uffd"),
        ] {
            assert_load_fails(stage, with(loading("first"), fields), cause);
        }
        fs::remove_file(stage.path("disk")).unwrap();
        assert_load_fails(stage, loading("first"), "disk");
    });
}

#[test]
fn the_flags_tell_the_format_of_a_whole_state_file() {
    on_stage(|stage| {
        parent(tiny(stage));
        let run = |flags: &[&str]| Running::start(stage, flags).wait();
        let version = run(&["--snapshot-version"]).console;
        assert!(version.starts_with('v'), "{version}");
        assert_eq!(
            run(&["--describe-snapshot", "first.state"]).console,
            version
        );
        assert_eq!(run(&["--describe-snapshot", "disk"]).status, Some(1));
    });
}

/// Each archive has the tiny guest with two vCPUs and one of each device, after it has started the
/// balloon's driver; that of format 4 also has it on PCI. Never make one again: a new format gets an archive of its own. A snapshot
/// needs the processor that it was taken on, and the emulated one is the same everywhere.
/// Its TSC rate is blank, since the emulated host has that of whichever machine runs it.
#[test]
fn a_stored_snapshot_of_each_format_still_runs() {
    let run = |stage: &Stage, state: &str| {
        let files = json!({"snapshot_path": state, "vsock_override": {"uds_path": state.to_owned() + ".vsock"}});
        let mut clone = restore(stage, with(loading("first"), files));
        clone.api.patch("/balloon", json!({"amount_mib": 1})).done();
        assert_eq!(clone.api.get("/randomization").ok()["mode"], "kaslr");
        let counted = count(&mut clone);
        take(&clone.api, "again");
        counted
    };
    let check = |format| {
        Stage::here(|stage| {
            let archive =
                checkout().join(format!("tests/tests/api/snapshot-format-{format}.tar.gz"));
            output_of(
                Command::new("tar")
                    .arg("-xf")
                    .arg(archive)
                    .current_dir(stage.folder()),
            );
            for (name, mib) in [("disk", 1), ("ring", 1), ("pmem", 2)] {
                stage.blank_disk(name, mib);
            }
            assert_eq!(run(stage, "first.state"), "b2");
            fs::remove_file(stage.path("first.state.vsock")).unwrap();
            assert_eq!(next_count(stage, "again"), "c3");
            if format == 4 {
                fs::remove_file(stage.path("first.state.vsock")).unwrap();
                let mut on_pci = restore(stage, loading("pci"));
                on_pci.api.delete("/pmem/pmem0").done();
                assert_eq!(count(&mut on_pci), "b2");
            }
            if format == 2 {
                snapshot_command(stage, "merge first.memory diff.memory").unwrap();
                assert_eq!(run(stage, "diff.state"), "c3");
                // Its monitor was killed as it began to merge this one into the memory file.
                assert_eq!(run(stage, "killed.state"), "d4");
            }
        });
    };
    with_emulated_host(|_| {}, |_| with_network(|| (1..=4).for_each(check)));
}
