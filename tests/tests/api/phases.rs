//! Before and after the boot. `openapi` tries every route in every phase.

use jumpjack_tests::{Monitor, seed};
use serde_json::json;

use crate::tiny_guest::{START_DRIVER, count, order, press};
use crate::{ask, assert_fault, equipped, halting, on_network, on_stage, state, tiny, with_api};

#[test]
fn the_state_follows_the_guest_and_a_change_may_be_repeated() {
    on_stage(|stage| {
        let api = &halting(stage).configure().api;
        assert_eq!(state(api), "Not started");
        api.action("InstanceStart").done();
        for (change, expected) in [
            ("Resumed", "Running"),
            ("Paused", "Paused"),
            ("Paused", "Paused"),
            ("Resumed", "Running"),
        ] {
            api.patch("/vm", json!({"state": change})).done();
            assert_eq!(state(api), expected);
        }
    });
}

#[test]
fn a_paused_guest_does_nothing_and_misses_nothing() {
    on_stage(|stage| {
        let mut monitor = tiny(stage).launch();
        assert_eq!(count(&mut monitor), "a1");
        monitor.api.pause();
        press(&mut monitor, b'c');
        // Time enough for another guest to do the same.
        assert_eq!(count(&mut tiny(stage).launch()), "a1");
        assert_eq!(monitor.outcome().console, "a1");
        monitor.api.resume();
        monitor.running.wait_for("a1b2");
    });
}

#[test]
fn there_is_no_start_without_a_kernel() {
    with_api(|api| assert_fault(&api.action("InstanceStart"), "/boot-source"));
}

#[test]
fn a_failed_start_loses_nothing() {
    on_network(|stage| {
        let guest = equipped(tiny(stage)).machine("mem_size_mib", 8);
        let mut monitor = guest.configure();
        let api = monitor.api.clone();
        api.put("/mmds", json!({"a": "b"})).done();
        let before = api.get("/vm/config").ok();
        for _ in 0..2 {
            assert_fault(&api.action("InstanceStart"), "8 MiB");
            assert_eq!(
                (state(&api), api.get("/vm/config").ok()),
                (json!("Not started"), before.clone())
            );
        }
        api.patch("/machine-config", json!({"mem_size_mib": 64}))
            .done();
        api.action("InstanceStart").done();
        assert_eq!(count(&mut monitor), "a1");
        assert_eq!(api.get("/mmds").ok(), json!({"a": "b"}));
        std::os::unix::net::UnixStream::connect(stage.path("vsock")).expect("it still listens");
    });
}

#[test]
fn files_are_opened_by_the_put_and_may_then_be_removed() {
    on_stage(|stage| {
        let mut monitor = tiny(stage).drive("disk", json!({})).configure();
        for name in ["tiny", "disk"] {
            std::fs::remove_file(stage.path(name)).unwrap();
        }
        monitor.api.action("InstanceStart").done();
        assert_eq!(count(&mut monitor), "a1");
    });
}

#[test]
fn changes_after_the_boot_show_in_the_configuration_and_refused_ones_do_not() {
    on_network(|stage| {
        stage.blank_disk("other", 2);
        let mut monitor = equipped(tiny(stage)).launch();
        order(&mut monitor, START_DRIVER);
        let api = &monitor.api;
        let [ops, bandwidth] = [1, 2].map(|size| json!({"size": size, "refill_time": 100}));
        api.patch(
            "/drives/root",
            json!({"drive_id": "root", "path_on_host": "other"}),
        )
        .done();
        for limiter in [json!({"ops": ops}), json!({"bandwidth": bandwidth})] {
            api.patch(
                "/network-interfaces/eth0",
                json!({"iface_id": "eth0", "rx_rate_limiter": limiter}),
            )
            .done();
        }
        api.patch("/balloon", json!({"amount_mib": 5})).done();

        let config = api.get("/vm/config").ok();
        assert_eq!(config["drives"][0]["path_on_host"], "other");
        let limiter = &config["network-interfaces"][0]["rx_rate_limiter"];
        assert_eq!(
            [&limiter["ops"]["size"], &limiter["bandwidth"]["size"]],
            [1, 2]
        );
        assert_eq!(config["balloon"]["amount_mib"], 5);
        assert_eq!(api.get("/balloon/statistics").ok()["target_pages"], 5 * 256);

        let limited = json!({"ops": ops});
        for (request, body, cause) in [
            (
                "PATCH /drives/root",
                json!({"drive_id": "root", "path_on_host": "absent", "rate_limiter": limited}),
                "absent",
            ),
            (
                "PATCH /drives/lost",
                json!({"drive_id": "lost", "path_on_host": "disk"}),
                "lost",
            ),
            (
                "PATCH /drives/lost",
                json!({"drive_id": "root", "path_on_host": "disk"}),
                "lost",
            ),
            (
                "PATCH /network-interfaces/lost",
                json!({"iface_id": "lost", "tx_rate_limiter": limited}),
                "lost",
            ),
            ("PATCH /balloon", json!({"amount_mib": 65}), "65"),
            (
                "PATCH /balloon/statistics",
                json!({"stats_polling_interval_s": 0}),
                "statistics",
            ),
        ] {
            assert_fault(&ask(api, request, &body), cause);
            assert_eq!(api.get("/vm/config").ok(), config, "{request}");
        }
    });
}

#[test]
fn a_balloon_that_is_not_there_is_a_fault() {
    on_stage(|stage| {
        let api = &halting(stage).launch().api;
        for answer in [
            api.get("/balloon"),
            api.get("/balloon/statistics"),
            api.patch("/balloon", json!({"amount_mib": 1})),
        ] {
            assert_fault(&answer, "balloon");
        }
    });
}

#[test]
fn the_randomization_route_tells_the_mode_and_no_secret() {
    on_stage(|stage| {
        let report = |monitor: Monitor| monitor.api.get("/randomization").ok();
        let fixed = report(halting(stage).boot("randomization", "none").launch());
        assert_eq!(fixed["mode"], "none");

        let moved = report(
            halting(stage)
                .boot("randomization_seed", seed(0x5e))
                .launch(),
        );
        assert_eq!([&moved["mode"], &moved["applied_by"]], ["kaslr", "monitor"]);
        assert!(
            moved["entropy_bits"]["virtual_base"].as_f64() > Some(8.0),
            "{moved}"
        );
        assert_eq!(
            [&moved["from_snapshot"], &moved["shared_with_clones"]],
            [false, false]
        );
        assert!(
            moved["fingerprint"].is_null(),
            "so few bits could be found from a hash"
        );
    });
}
