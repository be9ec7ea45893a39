//! What a vhost-user back end is shown, and what becomes of a monitor whose back end fails.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixListener;

use jumpjack_tests::small::{halting, on_stage};
use jumpjack_tests::{
    Monitor, Stage, Transport, VhostBackEnd, for_each_transport, names_in, with_emulated_host,
};
use serde_json::json;

use crate::driver::{
    Descriptor, Driver, Kind, NEXT, QUEUE_SELECT, RING_ADDRESSES, SCRATCH, WRITABLE,
};
use crate::puppet::{Puppet, soon};
use crate::seccomp::assert_ends;

for_each_transport!(a_hostile_driver_costs_only_its_own_drive);

fn shared_ram(monitor: &Monitor) -> Option<File> {
    let folder = format!("/proc/{}/fd", monitor.pid());
    let is_ram = |path: &String| {
        fs::read_link(path).is_ok_and(|it| it.to_string_lossy().contains("guest_mem"))
    };
    let path = names_in(&folder)
        .iter()
        .map(|it| format!("{folder}/{it}"))
        .find(is_ram)?;
    Some(File::options().write(true).open(path).unwrap())
}

fn back_end(stage: &Stage) -> VhostBackEnd {
    stage.blank_disk("served", 1);
    VhostBackEnd::start(&stage.path("served"), true)
}

#[test]
fn ram_is_shared_only_for_a_back_end_which_cannot_cut_it_short() {
    on_stage(|stage| {
        let back_end = back_end(stage);
        let private = halting(stage)
            .drive("disk", json!({}))
            .on(Transport::Pci)
            .launch();
        assert!(
            private
                .api
                .put("/drives/v", back_end.drive("v"))
                .fault()
                .contains("RAM is private")
        );
        assert!(shared_ram(&private).is_none());

        let shared = halting(stage)
            .adding("drives", back_end.drive("v"))
            .on(Transport::Pci)
            .launch();
        assert_eq!(
            shared_ram(&shared)
                .unwrap()
                .set_len(0)
                .unwrap_err()
                .raw_os_error(),
            Some(libc::EPERM)
        );
        shared.api.delete("/drives/v").done();
        shared.api.put("/drives/v", back_end.drive("v")).done();
        shared.api.pause();
        let allocated = || shared_ram(&shared).unwrap().metadata().unwrap().blocks() >> 11;
        let before = allocated();
        crate::snapshot(&shared.api, "Full", ".").done();
        assert!(allocated() <= before + 1, "a snapshot has filled the holes");
        assert_ends(shared, "vhost", libc::SYS_connect, [u64::MAX, 0, 0, 0]);

        let _server = UnixListener::bind(stage.path("pages")).unwrap();
        let request = json!({"snapshot_path": "state", "mem_backend": {"backend_type": "Uffd", "backend_path": "pages"}});
        assert!(
            Monitor::start(stage, &[])
                .api
                .put("/snapshot/load", request)
                .fault()
                .contains("File backend")
        );
    });
}

fn a_hostile_driver_costs_only_its_own_drive(transport: Transport) {
    on_stage(|stage| {
        let back_end = back_end(stage);
        let mut puppet = Puppet::start(stage, |guest| {
            guest
                .drive("disk", json!({}))
                .adding("drives", back_end.drive("v"))
                .on(transport)
        });
        let mut driver = Driver::start(&puppet, Kind::SecondBlock);
        // A queue outside RAM never reaches the back end.
        puppet.run(&driver.set_up());
        puppet.run(&[
            driver.set(QUEUE_SELECT, 0),
            driver.set(RING_ADDRESSES[2], 64 << 20),
        ]);
        driver.go();
        driver.await_stop();
        for _ in 0..3 {
            driver.restart();
            driver.assert_works();
            puppet.monitor.api.pause();
            puppet.monitor.api.resume();
            driver.assert_works();
        }

        // The back end checks the chains itself, and may not live through one that loops.
        driver.describe(0, &[Descriptor(SCRATCH, 64, NEXT, 0)]);
        driver.offer(0, [0]);
        drop(back_end);
        driver.await_stop();
        Driver::start(&puppet, Kind::Block).assert_works();
        soon("the log names the cause", || {
            puppet.assert_well().contains("its back end has failed")
        });
        puppet.monitor.api.pause();
        assert!(
            crate::snapshot(&puppet.monitor.api, "Full", ".")
                .fault()
                .contains("back end has failed")
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_snapshot_has_the_huge_pages_that_only_the_back_end_has_touched() {
    const UNTOUCHED: u64 = 40 << 20;
    with_emulated_host(
        |_| {},
        |_| {
            fs::write("/proc/sys/vm/nr_hugepages", "40").unwrap();
            Stage::here(|stage| {
                jumpjack_tests::small::furnish(stage);
                stage.write("served", [7; 512]);
                let back_end = VhostBackEnd::start(&stage.path("served"), false);
                let puppet = Puppet::start(stage, |guest| {
                    guest
                        .machine("huge_pages", "2M")
                        .adding("drives", back_end.drive("v"))
                });
                let mut driver = Driver::start(&puppet, Kind::Block);
                driver.block_request(0, 0, Descriptor(UNTOUCHED, 512, WRITABLE, 0));
                driver.offer(0, [0]);
                driver.await_answers(0);
                puppet.monitor.api.pause();
                crate::snapshot(&puppet.monitor.api, "Full", ".").done();
                let mut saved = [0; 512];
                File::open(stage.path("memory"))
                    .unwrap()
                    .read_exact_at(&mut saved, UNTOUCHED)
                    .unwrap();
                assert_eq!(saved, [7; 512]);
            });
        },
    );
}
