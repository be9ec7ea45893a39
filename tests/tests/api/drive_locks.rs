//! An image has one running writer, and no reader beside it.

use std::io::Write;
use std::process::{Command, Stdio};

use jumpjack_tests::{Guest, Running, Stage, busybox, eventually, kernel, programs};
use serde_json::{Value, json};

use crate::snapshots::{loading, parent, restore};
use crate::tiny_guest::count;
use crate::{ask, assert_fault, halting, on_stage, state, tiny, with};

const IN_USE: &str = "is in use";

fn user_of(stage: &Stage, fields: Value) -> Guest<'_> {
    halting(stage).drive("disk", fields)
}

fn can_start(guest: Guest) -> bool {
    let answer = guest.configure().api.action("InstanceStart");
    assert!(
        answer.status == 204 || answer.fault().contains(IN_USE),
        "{answer:?}"
    );
    answer.status == 204
}

#[test]
fn only_readers_and_shared_drives_run_side_by_side() {
    on_stage(|stage| {
        let kinds = [
            json!({}),
            json!({"is_read_only": true}),
            json!({"shared": true}),
        ];
        let allowed = kinds.clone().map(|first| {
            let _running = user_of(stage, first).launch();
            kinds
                .clone()
                .map(|second| can_start(user_of(stage, second)))
        });
        assert_eq!(
            allowed,
            [[false, false, true], [false, true, true], [true; 3]]
        );
        let twice = user_of(stage, json!({})).drive("disk", json!({"drive_id": "again"}));
        assert!(!can_start(twice));
    });
}

#[test]
fn a_placeholder_can_be_swapped_for_an_image_that_is_free() {
    on_stage(|stage| {
        let null = |id| json!({"drive_id": id, "path_on_host": "/dev/null"});
        let guest = halting(stage).drive("a", null("a")).drive("b", null("b"));
        let [one, other] = [guest.launch(), guest.launch()];
        let disk = json!({"drive_id": "a", "path_on_host": "disk"});
        for _ in 0..2 {
            one.api.patch("/drives/a", disk.clone()).done();
            assert_fault(&other.api.patch("/drives/a", disk.clone()), IN_USE);
        }
        one.api.patch("/drives/a", null("a")).done();
        other.api.patch("/drives/a", disk).done();
    });
}

#[test]
fn a_guest_lets_go_at_a_snapshot_and_resumes_only_if_its_image_is_free_and_unchanged() {
    on_stage(|stage| {
        let mut parent = parent(tiny(stage).drive("disk", json!({})));
        let resume = || ask(&parent.api, "PATCH /vm", &json!({"state": "Resumed"}));
        let mut clone = restore(stage, loading("first"));
        assert_eq!(count(&mut clone), "b2");
        assert_fault(&resume(), IN_USE);
        // A pause alone lets go of nothing.
        clone.api.pause();
        let sibling = restore(stage, with(loading("first"), json!({"resume_vm": false})));
        assert_fault(
            &sibling.api.patch("/vm", json!({"state": "Resumed"})),
            IN_USE,
        );
        drop((clone, sibling));
        resume().done();

        crate::snapshots::take(&parent.api, "second");
        std::fs::copy(stage.path("disk"), stage.path("copy")).unwrap();
        let mut disk = std::fs::File::options()
            .write(true)
            .open(stage.path("disk"))
            .unwrap();
        disk.write_all(b"another's").unwrap();
        assert_fault(&resume(), "was written to");
        let same = json!({"drive_id": "disk", "path_on_host": "./disk"});
        assert_fault(&parent.api.patch("/drives/disk", same), "was written to");
        assert_eq!(state(&parent.api), "Paused");
        let copy = json!({"drive_id": "disk", "path_on_host": "copy"});
        parent.api.patch("/drives/disk", copy).done();
        resume().done();
        assert_eq!(count(&mut parent), "b2");
    });
}

#[test]
fn qemu_and_the_launcher_take_the_same_locks() {
    on_stage(|stage| {
        let qemu = || {
            let mut command = Command::new("qemu-system-x86_64");
            command.args(["-M", "isapc", "-S", "-nodefaults", "-display", "none"]);
            command.args(["-monitor", "stdio", "-drive", "file=disk,format=raw"]);
            Running::spawn(stage, "qemu.", command.stdin(Stdio::piped()))
        };
        let guest = user_of(stage, json!({})).launch();
        let refused = qemu().wait();
        assert!(
            refused.status == Some(1) && refused.log.contains("lock"),
            "{refused}"
        );
        let mut run = Command::new(&programs().launcher);
        run.args(["run", "--drive", "disk,ro", "--kernel"])
            .arg(kernel("microvm"));
        let refused = Running::spawn(stage, "", run.arg("--rootfs").arg(busybox())).wait();
        assert!(
            refused.status == Some(125) && refused.log.contains(IN_USE),
            "{refused}"
        );
        drop(guest);

        let mut holder = qemu();
        writeln!(holder.child.stdin.as_ref().unwrap(), "info status").unwrap();
        holder.wait_for("paused");
        assert!(!can_start(user_of(stage, json!({"is_read_only": true}))));
        drop(holder);
        eventually("it is free", || {
            can_start(user_of(stage, json!({}))).then_some(())
        });
    });
}
