//! The rules for pmem, hot-pluggable memory, vhost-user drives and hot-plugging.

use jumpjack_tests::small::fully_equipped;
use jumpjack_tests::{Monitor, Transport};
use serde_json::{Value, json};

use crate::snapshots::{loading, restore, take};
use crate::{ask, assert_fault, drive, halting, interface, on_network, on_stage, with, with_api};

fn pmem(id: &str) -> Value {
    json!({"id": id, "path_on_host": "pmem"})
}

#[test]
fn a_bad_setting_is_refused_with_its_cause() {
    on_stage(|stage| {
        stage.blank_disk("pmem", 2);
        stage.write("empty", "");
        let monitor = halting(stage)
            .drive("disk", json!({"is_root_device": true}))
            .configure();
        let vhost = json!({"drive_id": "a", "is_root_device": false, "socket": "absent"});
        for (route, body, cause) in [
            (
                "/pmem/a",
                with(pmem("a"), json!({"path_on_host": "empty"})),
                "it is empty",
            ),
            (
                "/pmem/a",
                with(pmem("a"), json!({"path_on_host": "/dev/null"})),
                "neither a file",
            ),
            (
                "/pmem/a",
                with(pmem("a"), json!({"root_device": true})),
                "are the root",
            ),
            ("/drives/a", vhost.clone(), "start the back end first"),
            (
                "/drives/a",
                with(vhost.clone(), json!({"is_read_only": true})),
                "take is_read_only out",
            ),
            (
                "/drives/a",
                with(vhost, json!({"rate_limiter": {}})),
                "take rate_limiter out",
            ),
        ] {
            assert_fault(&monitor.api.put(route, body), cause);
        }
        assert_eq!(monitor.api.get("/vm/config").ok()["pmem"], json!([]));
    });
}

#[test]
fn blocks_must_make_up_slots_and_slots_the_total() {
    with_api(|api| {
        let put = |[total, block, slot]: [u32; 3]| {
            api.put(
                "/hotplug/memory",
                json!({"total_size_mib": total, "block_size_mib": block, "slot_size_mib": slot}),
            )
        };
        for (sizes, field) in [
            ([0, 2, 128], "total"),
            ([100, 2, 128], "total"),
            ([(512 << 10) + 128, 2, 128], "total"),
            ([768, 1, 128], "block"),
            ([768, 6, 384], "block"),
            ([768, 2, 64], "slot"),
            ([768, 256, 384], "slot"),
        ] {
            assert_fault(&put(sizes), &format!("{field}_size_mib cannot be"));
        }
        put([384, 2, 192]).done();
    });
}

#[test]
fn without_pci_nothing_comes_or_goes_after_the_boot() {
    on_stage(|stage| {
        let monitor = halting(stage).drive("disk", json!({})).launch();
        assert_fault(&monitor.api.delete("/drives/disk"), "--enable-pci");
        let answer = monitor.api.put("/drives/new", drive("new"));
        assert_fault(&answer, "--enable-pci");
        assert_fault(&answer, "not supported after starting the microVM");
    });
}

#[test]
fn a_refused_change_leaves_the_devices_as_they_were_and_a_clone_has_the_changed_ones() {
    on_network(|stage| {
        let monitor = fully_equipped(halting(stage)).on(Transport::Pci).launch();
        let (api, before) = (&monitor.api, monitor.api.get("/vm/config").ok());
        for (request, body, cause) in [
            ("PUT /drives/ring", drive("ring"), "has it already"),
            (
                "PUT /drives/new",
                with(drive("new"), json!({"is_root_device": true})),
                "root device",
            ),
            ("PUT /drives/new", drive("new"), "in use"),
            ("PUT /pmem/new", pmem("new"), "in use"),
            (
                "PUT /network-interfaces/new",
                interface("new", "tap0"),
                "has it open",
            ),
            ("PUT /entropy", json!({}), "after starting"),
            ("DELETE /drives/root", Value::Null, "root device"),
            ("DELETE /pmem/ring", Value::Null, "no pmem device"),
            (
                "PATCH /hotplug/memory",
                json!({"requested_size_mib": 2}),
                "CONFIG_VIRTIO_MEM",
            ),
        ] {
            assert_fault(&ask(api, request, &body), cause);
            assert_eq!(api.get("/vm/config").ok(), before, "{request}");
        }
        for route in ["/pmem/pmem0", "/network-interfaces/eth0", "/drives/ring"] {
            api.delete(route).done();
        }
        api.put("/pmem/new", pmem("new")).done();
        take(api, "first");
        let config = api.get("/vm/config").ok();
        assert_eq!(
            [&config["pmem"][0]["id"], &config["mmds-config"]],
            [&json!("new"), &Value::Null]
        );
        drop(monitor);
        std::fs::remove_file(stage.path("vsock")).unwrap();
        let clone = restore(stage, loading("first"));
        assert_eq!(clone.api.get("/vm/config").ok(), config);
        clone.api.delete("/pmem/new").done();
        drop(clone);

        std::fs::remove_file(stage.path("vsock")).unwrap();
        stage.blank_disk("pmem", 4);
        assert_fault(
            &Monitor::start(stage, &[])
                .api
                .put("/snapshot/load", loading("first")),
            "had 2 MiB at the snapshot",
        );
    });
}

#[test]
fn the_slots_and_the_spare_rings_have_their_limits() {
    on_stage(|stage| {
        let monitor = halting(stage).on(Transport::Pci).launch();
        let plug = |number: u8, engine| {
            let id = format!("d{number}");
            monitor.api.put(
                &format!("/drives/{id}"),
                with(
                    drive(&id),
                    json!({"is_read_only": true, "io_engine": engine}),
                ),
            )
        };
        (0..8).for_each(|number| plug(number, "Async").done());
        assert_fault(&plug(8, "Async"), "8 hot-plugged drives");
        (8..31).for_each(|number| plug(number, "Sync").done());
        assert_fault(&plug(31, "Sync"), "all 31 PCI slots");
        monitor.api.delete("/drives/d3").done();
        plug(31, "Async").done();
    });
}
