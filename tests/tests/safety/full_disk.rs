//! A full disk is an error, and harms nothing that was there. The disk is a small tmpfs.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::process::Command;

use jumpjack_rando::sample::{Sample, bzimage};
use jumpjack_tests::small::{equipped, furnish, tiny};
use jumpjack_tests::{
    Running, Stage, names_in, output_of, programs, tiny_guest, with_emulated_host, with_network,
};
use serde_json::json;

use crate::driver::{Descriptor, Driver, Kind, SCRATCH};
use crate::puppet::Puppet;
use crate::{next_count, snapshot};

const NO_SPACE: &str = "No space left";

/// The stage has the folder `small`.
fn with_small_disk(body: impl FnOnce(&Stage)) {
    let mounted = |stage: &Stage| {
        furnish(stage);
        fs::create_dir(stage.path("small")).unwrap();
        let mount = ["-t", "tmpfs", "-o", "size=2M", "tmpfs"];
        output_of(Command::new("mount").args(mount).arg(stage.path("small")));
        body(stage);
    };
    with_emulated_host(|_| {}, |_| Stage::here(mounted));
}

/// Leaves so many pages free.
fn fill(stage: &Stage, room: u64) {
    let mut filler = File::create(stage.path("small/filler")).unwrap();
    let error = io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull);
    filler
        .set_len(filler.metadata().unwrap().len() - 4096 * room)
        .unwrap();
}

#[test]
fn a_snapshot_that_does_not_fit_leaves_the_older_one_and_can_be_taken_again() {
    with_small_disk(|stage| {
        for kind in ["Full", "Diff"] {
            let mut monitor = tiny(stage).machine("track_dirty_pages", true).launch();
            monitor.api.pause();
            snapshot(&monitor.api, "Full", "small").done();
            monitor.api.resume();
            // This touches a page that was a hole.
            tiny_guest::count(&mut monitor);
            monitor.api.pause();
            // Until there is room enough: for none of the files, for the state file, and so on.
            let refusals = (0..).step_by(2).take_while(|&room| {
                fill(stage, room);
                let answer = snapshot(&monitor.api, kind, "small");
                // On a tmpfs, even reading a hole of the memory file takes room.
                fs::remove_file(stage.path("small/filler")).unwrap();
                if answer.status != 204 {
                    assert!(answer.fault().contains(NO_SPACE), "{answer:?}");
                    assert_eq!(names_in(stage.path("small")), ["memory", "state"]);
                    assert_eq!(next_count(stage, "small").unwrap(), "a1", "{kind} {room}");
                }
                answer.status != 204
            });
            assert!(refusals.count() > 1);
            assert_eq!(next_count(stage, "small").unwrap(), "b2");
        }
    });
}

#[test]
fn a_kernel_a_drive_and_a_log_on_a_full_disk() {
    with_small_disk(|stage| {
        stage.write("bzimage", bzimage(&Sample::new().payload()));
        stage.write("small/kernel", "older");
        stage.blank_disk("small/disk", 1);
        fill(stage, 1);
        let mut prepare = Command::new(&programs().launcher);
        prepare.args(["kernel", "prepare", "bzimage", "-o", "small/kernel"]);
        let outcome = Running::spawn(stage, "", &mut prepare).wait();
        assert!(
            outcome.status == Some(1) && outcome.log.contains(NO_SPACE),
            "{outcome}"
        );
        assert_eq!(fs::read(stage.path("small/kernel")).unwrap(), b"older");
        assert_eq!(names_in(stage.path("small")), ["disk", "filler", "kernel"]);

        fill(stage, 0);
        with_network(|| {
            let mut puppet = Puppet::start(stage, |guest| {
                let mut guest = equipped(guest).flags("--log-path small/log");
                guest.config["drives"][0]["path_on_host"] = json!("small/disk");
                guest
            });
            let mut driver = Driver::start(&puppet, Kind::Block);
            let mut write = || {
                let status = driver.block_request(1, 0, Descriptor(SCRATCH + 4096, 4096, 0, 0));
                driver.offer(0, [0]);
                driver.await_answers(0);
                puppet.load(status, 1)[0]
            };
            assert_eq!(write(), 1);
            fs::remove_file(stage.path("small/filler")).unwrap();
            assert_eq!(write(), 0);
            assert!(puppet.monitor.metric("/logger/missed_log_count") > 0);
            puppet.assert_well();
        });
    });
}
