//! What the bodies may say before the boot, and what becomes of it.

use jumpjack_tests::{Monitor, seed};
use serde_json::{Value, json};

use crate::{
    ask, assert_fault, drive, equipped, halting, interface, mmds_config, on_network, on_stage,
    state, with, with_api,
};

fn machine(fields: Value) -> Value {
    with(json!({"vcpu_count": 2, "mem_size_mib": 64}), fields)
}

#[test]
fn a_refused_put_names_the_cause_and_changes_nothing() {
    on_network(|stage| {
        let mac = json!({"guest_mac": "06:00:00:00:00:01"});
        let monitor = equipped(halting(stage)).configure();
        let api = &monitor.api;
        api.put(
            "/network-interfaces/eth1",
            with(interface("eth1", "tap1"), mac.clone()),
        )
        .done();
        api.put(
            "/balloon",
            json!({"amount_mib": 32, "deflate_on_oom": true}),
        )
        .done();
        let before = api.get("/vm/config").ok();

        let kernel = json!({"kernel_image_path": "tiny"});
        let eth0 = interface("eth0", "tap0");
        let routes = [
            (
                "PUT /machine-config",
                machine(json!({})),
                vec![
                    (json!({"vcpu_count": 0}), "0 vCPUs"),
                    (json!({"vcpu_count": 33}), "33 vCPUs"),
                    (json!({"vcpu_count": 3, "smt": true}), "3 vCPUs"),
                    (json!({"mem_size_mib": 0}), "mem_size_mib"),
                    (json!({"mem_size_mib": 31}), "balloon"),
                    (json!({"mem_size_mib": 65, "huge_pages": "2M"}), "65"),
                ],
            ),
            (
                "PATCH /machine-config",
                json!({}),
                vec![
                    (json!({}), ""),
                    (json!({"vcpu_count": 4, "mem_size_mib": 31}), "balloon"),
                ],
            ),
            (
                "PUT /boot-source",
                kernel,
                vec![
                    (json!({"kernel_image_path": "absent"}), "absent"),
                    (json!({"initrd_path": "absent"}), "absent"),
                    (json!({"relocs_path": "absent"}), "absent"),
                    (json!({"boot_args": "x".repeat(2048)}), "2047"),
                    (json!({"randomization_seed": "12"}), "64 hex digits"),
                ],
            ),
            (
                "PUT /drives/root",
                drive("root"),
                vec![
                    (json!({"path_on_host": "absent"}), "absent"),
                    (json!({"drive_id": "other"}), "other"),
                ],
            ),
            (
                "PUT /drives/second",
                drive("second"),
                vec![(json!({"is_root_device": true}), "root")],
            ),
            ("PUT /drives/a-b", drive("a-b"), vec![(json!({}), "a-b")]),
            (
                "PUT /network-interfaces/eth0",
                eth0,
                vec![
                    (mac, "same guest_mac"),
                    (json!({"guest_mac": "06:00"}), "06:00"),
                    (json!({"host_dev_name": "tap1"}), "tap1"),
                    (json!({"host_dev_name": "lo"}), "lo"),
                    (json!({"host_dev_name": "a_name_of_16_bytes"}), "a_name_of"),
                    (json!({"mtu": 67}), "67"),
                ],
            ),
            (
                "PUT /vsock",
                json!({"guest_cid": 4, "uds_path": "new"}),
                vec![
                    (json!({"guest_cid": 2}), "guest_cid"),
                    (json!({"uds_path": "disk"}), "exists"),
                ],
            ),
            (
                "PUT /balloon",
                json!({"deflate_on_oom": false}),
                vec![(json!({"amount_mib": 65}), "65")],
            ),
            (
                "PUT /mmds/config",
                mmds_config(),
                vec![
                    (json!({"network_interfaces": []}), "interface"),
                    (json!({"network_interfaces": ["eth1", "lost"]}), "lost"),
                    (json!({"ipv4_address": "192.0.2.1"}), "192.0.2.1"),
                ],
            ),
            (
                "PUT /cpu-config",
                json!({}),
                vec![
                    (
                        json!({"msr_modifiers": [{"addr": "0x10", "bitmap": "0b2"}]}),
                        "0b2",
                    ),
                    (
                        json!({"msr_modifiers": [{"addr": "ten", "bitmap": "0b1"}]}),
                        "ten",
                    ),
                ],
            ),
            (
                "PUT /serial",
                json!({}),
                vec![(json!({"serial_out_path": "no/file"}), "no/file")],
            ),
        ];
        for (request, good, faults) in routes {
            for (fields, cause) in faults {
                assert_fault(&ask(api, request, &with(good.clone(), fields)), cause);
                assert_eq!(api.get("/vm/config").ok(), before, "{request}: {cause}");
            }
        }
        assert!(stage.path("vsock").exists() && !stage.path("new").exists());
        api.action("InstanceStart").done();
    });
}

#[test]
fn patch_keeps_the_machines_other_fields_and_put_resets_them() {
    with_api(|api| {
        let plain = json!({"vcpu_count": 1, "mem_size_mib": 128, "smt": false, "track_dirty_pages": false, "huge_pages": "None"});
        let mut expected = plain.clone();
        for change in [
            json!({"smt": true}),
            json!({"vcpu_count": 4, "track_dirty_pages": true}),
            json!({"mem_size_mib": 256}),
        ] {
            assert_eq!(api.get("/machine-config").ok(), expected);
            api.patch("/machine-config", change.clone()).done();
            expected = with(expected, change);
        }
        api.put("/machine-config", machine(json!({}))).done();
        assert_eq!(
            api.get("/machine-config").ok(),
            with(plain, machine(json!({})))
        );
    });
}

#[test]
fn a_second_put_replaces_a_device_though_it_holds_the_same_tap_or_socket() {
    on_network(|stage| {
        let api = &equipped(halting(stage)).configure().api;
        api.put(
            "/drives/root",
            with(
                drive("root"),
                json!({"is_root_device": true, "is_read_only": true}),
            ),
        )
        .done();
        api.put(
            "/network-interfaces/eth0",
            with(interface("eth0", "tap0"), json!({"mtu": 9000})),
        )
        .done();
        api.put("/vsock", json!({"guest_cid": 9, "uds_path": "vsock"}))
            .done();
        api.action("InstanceStart").done();

        let config = api.get("/vm/config").ok();
        let all = |key: &str, field: &str| {
            Value::from_iter(
                config[key]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|device| device[field].clone()),
            )
        };
        assert_eq!(
            [
                all("drives", "is_read_only"),
                all("network-interfaces", "mtu")
            ],
            [json!([true]), json!([9000])]
        );
        assert_eq!(config["vsock"]["guest_cid"], 9);
        assert_eq!(config["mmds-config"]["network_interfaces"], json!(["eth0"]));
        assert!(stage.path("vsock").exists());
    });
}

#[test]
fn null_stands_for_an_optional_field_that_is_left_out() {
    with_api(|api| {
        let nulls = json!({"partuuid": null, "is_read_only": null, "io_engine": null, "rate_limiter": null, "socket": null});
        api.put("/drives/a", with(drive("a"), nulls)).done();
        api.put("/machine-config", machine(json!({"cpu_template": null})))
            .done();
        api.put(
            "/boot-source",
            json!({"kernel_image_path": "kernel", "initrd_path": null, "boot_args": null}),
        )
        .done();
        api.action("InstanceStart").done();
    });
}

#[test]
fn old_names_mean_what_they_did() {
    on_network(|stage| {
        let api = &Monitor::start(stage, &[]).api;
        api.put("/machine-config", machine(json!({"ht_enabled": true})))
            .done();
        api.put("/logger", json!({"log_fifo": "old.log"})).done();
        api.put("/network-interfaces/eth0", interface("eth0", "tap0"))
            .done();
        api.put("/mmds/config", mmds_config()).done();
        api.put(
            "/network-interfaces/eth1",
            with(
                interface("eth1", "tap1"),
                json!({"allow_mmds_requests": true}),
            ),
        )
        .done();

        let config = api.get("/vm/config").ok();
        assert_eq!(config["machine-config"]["smt"], true);
        assert_eq!(
            config["mmds-config"]["network_interfaces"],
            json!(["eth0", "eth1"])
        );
        assert!(stage.path("old.log").exists());
    });
}

#[test]
fn mmds_v1_is_deprecated_even_as_the_default() {
    on_network(|stage| {
        let api = &equipped(halting(stage)).configure().api;
        let mut config = mmds_config();
        assert_eq!(
            api.put("/mmds/config", config.clone())
                .header("Deprecation"),
            None
        );
        config.as_object_mut().unwrap().remove("version");
        assert_eq!(
            api.put("/mmds/config", config).header("Deprecation"),
            Some("true")
        );
    });
}

#[test]
fn the_reported_configuration_boots_as_a_config_file() {
    on_network(|stage| {
        let limiter = json!({"ops": {"size": 10, "refill_time": 100, "one_time_burst": 5}});
        let guest = equipped(halting(stage)).drive(
            "disk",
            json!({"rate_limiter": limiter, "cache_type": "Unsafe", "shared": true}),
        );
        let config = guest
            .boot("randomization", "kaslr")
            .launch()
            .api
            .get("/vm/config")
            .ok();
        assert_eq!(config["boot-source"]["randomization"], "kaslr");
        stage.write("reported.json", config.to_string());
        std::fs::remove_file(stage.path("vsock")).unwrap();

        let api = &Monitor::start(stage, &["--config-file", "reported.json"]).api;
        assert_eq!(state(api), "Running");
        assert_eq!(api.get("/vm/config").ok(), config);
    });
}

#[test]
fn the_seed_reaches_no_answer_log_metric_or_state_file() {
    on_stage(|stage| {
        let secret = &seed(0x5e)[..12];
        let guest = halting(stage).flags("--level Trace --metrics-path metrics");
        let mut monitor = guest.boot("randomization_seed", seed(0x5e)).configure();
        let api = &monitor.api;
        let mut answers = vec![api.get("/vm/config")];
        for wrong in [json!(secret), json!([secret])] {
            answers.push(api.put(
                "/boot-source",
                json!({"kernel_image_path": "kernel", "randomization_seed": wrong}),
            ));
        }
        api.action("InstanceStart").done();
        crate::snapshots::take(api, "first");
        answers.extend([
            api.get("/vm/config"),
            api.get("/randomization"),
            api.action("FlushMetrics"),
        ]);

        let files = ["metrics", "first.state"].map(|name| {
            String::from_utf8_lossy(&std::fs::read(stage.path(name)).unwrap()).into_owned()
        });
        let everything = format!("{answers:?} {} {files:?}", monitor.outcome());
        assert!(!everything.contains(secret), "{everything}");
    });
}
