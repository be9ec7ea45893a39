//! What Firecracker has and this monitor lacks is refused by name, never ignored.

use jumpjack_tests::Monitor;
use serde_json::{Value, json};

use crate::{ask, assert_fault, drive, halting, on_stage, with};

#[test]
fn each_is_refused_by_name_in_a_request_and_in_a_config_file() {
    let vhost = json!({"drive_id": "a", "is_root_device": false, "socket": "backend"});
    let hinting = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_hinting": true});
    let cases = [
        ("/drives/a", "drives", json!([vhost]), "vhost-user"),
        (
            "/drives/a",
            "drives",
            json!([with(drive("a"), json!({"io_engine": "Async"}))]),
            "Async",
        ),
        ("/balloon", "balloon", hinting, "hinting"),
        (
            "/pmem/a",
            "pmem",
            json!([{"id": "a", "path_on_host": "disk"}]),
            "pmem",
        ),
        (
            "/hotplug/memory",
            "memory-hotplug",
            json!({"total_size_mib": 1024}),
            "hot",
        ),
    ];
    on_stage(|stage| {
        let monitor = Monitor::start(stage, &[]);
        for (route, key, part, name) in cases {
            let answer = monitor.api.put(route, part.get(0).unwrap_or(&part).clone());
            let outcome = halting(stage).with(key, part).run();
            assert_eq!(outcome.status, Some(1), "{outcome}");
            for message in [answer.fault(), outcome.log] {
                assert!(
                    message.contains(name) && message.contains("not supported"),
                    "{name}: {message}"
                );
            }
        }
    });
}

#[test]
fn routes_that_need_a_running_guest_are_refused_by_name() {
    on_stage(|stage| {
        let monitor = halting(stage).drive("disk", json!({})).launch();
        for (request, body, name) in [
            ("DELETE /drives/disk", Value::Null, "PCI"),
            ("PUT /drives/new", drive("new"), "PCI"),
            ("PATCH /balloon/hinting/start", Value::Null, "hinting"),
            (
                "PATCH /hotplug/memory",
                json!({"requested_size_mib": 0}),
                "hot",
            ),
        ] {
            let answer = ask(&monitor.api, request, &body);
            assert_fault(&answer, name);
            assert_fault(&answer, "not supported");
        }
    });
}
