//! What a line of metrics holds. Platforms check it against a schema of Firecracker's.

use std::collections::{BTreeMap, BTreeSet};

use jumpjack_tests::small::fully_equipped;
use jumpjack_tests::{Monitor, Stage, Transport, VhostBackEnd};
use serde_json::{Value, json};

use crate::tiny_guest::{START_DRIVER, count, order};
use crate::{assert_fault, halting, on_network, on_stage, read, tiny, with_api};

/// Every group and field that Firecracker prints on x86-64. One that ends in `_agg` has three times.
const FIELDS: &str = include_str!("metrics_fields.txt");
/// It has a group for each device, and none for their totals.
const WITHOUT_TOTALS: &str = "vhost_user_block";

/// The pointers to all the numbers of a line that has these devices, each a kind and an id.
fn expected(devices: &[(&str, &str)]) -> BTreeSet<String> {
    let (mut kinds, mut kind) = (BTreeMap::<_, Vec<_>>::new(), "");
    for word in FIELDS.split_whitespace() {
        match word.strip_suffix(':') {
            Some(next) => kind = next,
            None if word.ends_with("_agg") => (kinds.entry(kind).or_default())
                .extend(["min", "max", "sum"].map(|it| format!("{word}/{it}_us"))),
            None => kinds.entry(kind).or_default().push(word.into()),
        }
    }
    let totals = (kinds.keys().filter(|&&it| it != WITHOUT_TOTALS)).map(|&it| (it, it.to_owned()));
    let own = devices
        .iter()
        .map(|&(kind, id)| (kind, format!("{kind}_{id}")));
    let mut pointers = BTreeSet::from(["/utc_timestamp_ms".into()]);
    for (kind, key) in totals.chain(own) {
        pointers.extend(kinds[kind].iter().map(|field| format!("/{key}/{field}")));
    }
    pointers
}

fn pointers(value: &Value, path: &str) -> BTreeSet<String> {
    let Some(fields) = value.as_object().filter(|it| !it.is_empty()) else {
        assert!(value.is_u64(), "{path} is {value}");
        return [path.into()].into();
    };
    (fields.iter())
        .flat_map(|(key, value)| pointers(value, &format!("{path}/{key}")))
        .collect()
}

#[track_caller]
fn assert_has_just_the_fields(line: &Value, devices: &[(&str, &str)]) {
    let (found, expected) = (pointers(line, ""), expected(devices));
    let (missing, extra) = (&expected - &found, &found - &expected);
    assert!(found == expected, "missing: {missing:?}\nextra: {extra:?}");
}

fn lines(stage: &Stage) -> Vec<Value> {
    (read(stage, "metrics").lines())
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn launch(guest: jumpjack_tests::Guest<'_>) -> Monitor<'_> {
    let monitor = guest.configure();
    monitor.keep_metrics();
    monitor.api.action("InstanceStart").done();
    monitor
}

#[test]
fn a_guest_with_no_device_has_every_group_and_field_of_firecrackers_and_no_other() {
    on_stage(|stage| {
        let _monitor = halting(stage).flags("--metrics-path metrics").launch();
        assert_has_just_the_fields(&lines(stage)[0], &[]);
    });
}

#[test]
fn each_device_with_an_id_adds_a_group_with_the_fields_of_its_kind() {
    on_network(|stage| {
        stage.blank_disk("served", 1);
        let back_end = VhostBackEnd::start(&stage.path("served"), true);
        let guest = fully_equipped(halting(stage)).adding("drives", back_end.drive("v"));
        let _monitor = guest.flags("--metrics-path metrics").launch();
        let devices = [
            ("block", "root"),
            ("block", "ring"),
            ("net", "eth0"),
            ("pmem", "pmem0"),
            (WITHOUT_TOTALS, "v"),
        ];
        assert_has_just_the_fields(&lines(stage)[0], &devices);
    });
}

#[test]
fn every_line_has_the_id_and_the_properties_if_they_are_asked_for() {
    let properties = json!({"tenant": "a\"}\n\\ü", "": "7"});
    for (emit_id, id) in [(true, Some(&json!("vm-7"))), (false, None)] {
        on_stage(|stage| {
            let body =
                json!({"metrics_path": "metrics", "emit_id": emit_id, "properties": properties});
            let monitor = halting(stage)
                .flags("--id vm-7")
                .with("metrics", body)
                .launch();
            monitor.api.action("FlushMetrics").done();
            let lines = lines(stage);
            assert_eq!(lines.len(), 2);
            for line in lines {
                assert_eq!((line.get("id"), &line["properties"]), (id, &properties));
            }
        });
    }
}

#[test]
fn properties_must_be_strings_and_within_their_limit() {
    let body = |value: Value| json!({"metrics_path": "metrics", "properties": {"key": value}});
    with_api(|api| {
        assert_fault(
            &api.put("/metrics", body(7.into())),
            "\"key\" is not a string",
        );
        api.put("/metrics", body("7".into())).done();
    });
    on_stage(|stage| {
        let api = &Monitor::start(stage, &["--http-api-max-payload-size", "99999"]).api;
        let of_size = |size: usize| body("x".repeat(size - r#"{"key":""}"#.len()).into());
        assert_fault(&api.put("/metrics", of_size(51_201)), "the limit is 51200");
        api.put("/metrics", of_size(51_200)).done();
    });
}

#[test]
fn exits_are_timed_and_a_pause_without_kvms_clock_is_counted() {
    on_stage(|stage| {
        let mut monitor = launch(tiny(stage).with("entropy", json!({})));
        order(&mut monitor, START_DRIVER);
        count(&mut monitor);
        monitor.api.pause();
        for exit in ["io_in", "io_out", "mmio_write"] {
            let time = |name| monitor.metric(&format!("/vcpu/exit_{exit}_agg/{name}_us"));
            assert!(
                time("sum") > 0 && time("sum") >= time("max") && time("max") >= time("min"),
                "{exit}"
            );
        }
        assert_eq!(monitor.metric("/vcpu/kvmclock_ctrl_fails"), 1);
        // It asks for a feature of the balloon's.
        assert_eq!(monitor.metric("/entropy/activate_fails"), 1);
    });
}

#[test]
fn a_file_that_a_drive_cannot_take_is_a_failed_update() {
    on_stage(|stage| {
        let monitor = launch(halting(stage).drive("disk", json!({"drive_id": "d"})));
        stage.blank_disk("other", 1);
        let patch = |path| {
            monitor
                .api
                .patch("/drives/d", json!({"drive_id": "d", "path_on_host": path}))
        };
        assert_fault(&patch("missing"), "missing");
        patch("other").done();
        for pointer in [
            "/block/update_fails",
            "/block_d/update_fails",
            "/block_d/update_count",
        ] {
            assert_eq!(monitor.metric(pointer), 1, "{pointer}");
        }
    });
}

#[test]
fn requests_for_pmem_and_memory_hotplug_are_counted() {
    on_stage(|stage| {
        let monitor = launch(halting(stage));
        for (path, stem) in [("/pmem/p", "pmem"), ("/hotplug/memory", "hotplug_memory")] {
            monitor.api.put(path, json!({})).fault();
            monitor.api.patch(path, json!({})).fault();
            for (method, end) in [
                ("put", "count"),
                ("put", "fails"),
                ("patch", "count"),
                ("patch", "fails"),
            ] {
                let pointer = format!("/{method}_api_requests/{stem}_{end}");
                assert_eq!(monitor.metric(&pointer), 1, "{pointer}");
            }
        }
        monitor.api.get("/hotplug/memory").fault();
        assert_eq!(monitor.metric("/get_api_requests/hotplug_memory_count"), 1);
    });
}

#[test]
fn an_unplugged_drive_is_in_one_more_line_with_all_of_its_fields() {
    on_stage(|stage| {
        let guest = halting(stage).drive("disk", json!({})).on(Transport::Pci);
        let monitor = guest.flags("--metrics-path metrics").launch();
        let patch = json!({"drive_id": "disk", "path_on_host": "missing"});
        assert_fault(&monitor.api.patch("/drives/disk", patch), "missing");
        monitor.api.delete("/drives/disk").done();
        (0..2).for_each(|_| monitor.api.action("FlushMetrics").done());
        let lines = lines(stage);
        assert_has_just_the_fields(&lines[1], &[("block", "disk")]);
        assert_eq!(lines[1]["block_disk"]["update_fails"], 1);
        assert_has_just_the_fields(&lines[2], &[]);
    });
}
