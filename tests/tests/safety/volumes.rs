//! A guest's memory never goes on with a volume that another has written to.

use jumpjack_tests::small::on_network;
use jumpjack_tests::verified::jumpjack;
use jumpjack_tests::volume::{start_member, volume};
use jumpjack_tests::{Answer, Monitor, NbdClient, NbdServer, Running, Stage};
use serde_json::json;

use crate::driver::{Driver, Kind};
use crate::nbd::{DATA, FLUSH, READ, WRITE, ask, offer, puppet_with};
use crate::puppet::Puppet;
use crate::snapshot;

fn attach(stage: &Stage) -> Running<'_> {
    start_member(
        stage,
        "attach",
        &mut jumpjack(stage, "volume attach db --socket db.nbd"),
    )
}

fn with_guest_on_volume(test: impl for<'a> FnOnce(&'a Stage, Running<'a>, Puppet<'a>)) {
    on_network(|stage| {
        volume(stage, "create db --size 2M --raw --data data");
        let primary = attach(stage);
        test(
            stage,
            primary,
            puppet_with(stage, json!({"path_on_host": "nbd+unix:///?socket=db.nbd"})),
        );
    });
}

/// The clone has a TAP of its own.
fn load(stage: &Stage, number: u8) -> (Monitor<'_>, Answer) {
    let clone = Monitor::start(stage, &[]);
    let request = json!({
        "snapshot_path": "state.vm/state", "mem_file_path": "state.vm/memory", "vsock_override": {"uds_path": format!("vsock{number}")},
        "network_overrides": [{"iface_id": "eth0", "host_dev_name": format!("clone{number}")}],
    });
    let answer = clone.api.put("/snapshot/load", request);
    (clone, answer)
}

fn take_snapshot(stage: &Stage, puppet: &Puppet) {
    std::fs::create_dir_all(stage.path("state.vm")).unwrap();
    puppet.monitor.api.pause();
    snapshot(&puppet.monitor.api, "Full", "state.vm").done();
}

#[test]
fn a_snapshot_loads_and_resumes_only_while_its_volume_is_as_it_left_it() {
    with_guest_on_volume(|stage, primary, puppet| {
        let mut driver = Driver::start(&puppet, Kind::Block);
        assert_eq!(ask(&mut driver, WRITE, 0, 4096), 0);
        take_snapshot(stage, &puppet);
        // Neither a new primary nor a reader moves it on.
        drop(primary);
        let _primary = attach(stage);
        NbdClient::connect(&stage.path("db.nbd"))
            .read_all()
            .unwrap();
        let (clone, answer) = load(stage, 1);
        answer.done();
        clone.api.resume();
        clone.api.pause();

        // This write is not even flushed.
        puppet.monitor.api.resume();
        assert_eq!(ask(&mut driver, WRITE, 8, 4096), 0);
        assert!(
            load(stage, 2)
                .1
                .fault()
                .contains("its volume has moved on since the snapshot")
        );
        let refusal = clone.api.patch("/vm", json!({"state": "Resumed"})).fault();
        assert!(
            refusal.contains("the guest cannot resume: block root: its volume has moved on"),
            "{refusal}"
        );
        assert_eq!(
            [
                ask(&mut driver, WRITE, 8, 4096),
                ask(&mut driver, FLUSH, 0, 0)
            ],
            [0, 0]
        );
    });
}

#[test]
fn a_snapshot_refuses_an_accepted_rollback_and_a_server_that_is_no_volume() {
    with_guest_on_volume(|stage, primary, puppet| {
        take_snapshot(stage, &puppet);
        primary.stop();
        let plain = NbdServer::start(&stage.path("disk"), "--format raw --persistent");
        stage.link("db.nbd", stage.path("disk.nbd"));
        assert!(load(stage, 1).1.fault().contains("or is another one"));
        drop(plain);
        std::fs::remove_file(stage.path("db.nbd")).unwrap();
        volume(stage, "recover db --accept-rollback");
        let _primary = attach(stage);
        assert!(load(stage, 2).1.fault().contains("has moved on"));
    });
}

#[test]
fn a_guest_only_waits_for_its_next_primary_unless_another_has_written_meanwhile() {
    with_guest_on_volume(|stage, mut primary, mut puppet| {
        let mut driver = Driver::start(&puppet, Kind::Block);
        for value in 1..=4 {
            puppet.store(DATA, &[value; 4096]);
            assert_eq!(
                [
                    ask(&mut driver, WRITE, 0, 4096),
                    ask(&mut driver, FLUSH, 0, 0),
                    ask(&mut driver, WRITE, 8, 4096)
                ],
                [0; 3]
            );
            if value % 2 == 0 {
                drop(primary.stop())
            } else {
                drop(primary)
            }
            let status = offer(&mut driver, READ, 0, 8192);
            primary = attach(stage);
            driver.await_answers(0);
            assert!(puppet.load(status, 1) == [0] && puppet.load(DATA, 8192) == [value; 8192]);
        }

        // First on the connection that it has, and then on a new one.
        NbdClient::connect(&stage.path("db.nbd"))
            .write(4096, &[9; 4096])
            .unwrap();
        for _ in 0..2 {
            assert_eq!(
                [
                    ask(&mut driver, READ, 0, 512),
                    ask(&mut driver, WRITE, 8, 512)
                ],
                [1, 1]
            );
            primary.stop();
            primary = attach(stage);
        }
        assert_eq!(
            NbdClient::connect(&stage.path("db.nbd"))
                .read(4096, 4096)
                .unwrap(),
            [9; 4096]
        );
        assert!(puppet.assert_well().contains("its volume has moved on"));
    });
}
