//! The host's side of the metadata service.

use jumpjack_tests::Monitor;
use serde_json::json;

use crate::{assert_fault, equipped, halting, on_network, on_stage, with_api};

#[test]
fn put_replaces_and_patch_merges() {
    with_api(|api| {
        api.patch("/mmds", json!({"a": 1})).fault();
        api.put("/mmds", json!({"gone": true})).done();
        api.put("/mmds", json!({"a": {"b": "1", "c": "\u{1f980}"}}))
            .done();
        api.patch("/mmds", json!({"a": {"b": null, "d": [2.5]}}))
            .done();
        assert_eq!(
            api.get("/mmds").ok(),
            json!({"a": {"c": "\u{1f980}", "d": [2.5]}})
        );
    });
}

#[test]
fn the_limit_counts_compact_json_and_a_413_changes_nothing() {
    on_stage(|stage| {
        let api = &Monitor::start(stage, &["--mmds-size-limit", "9"]).api;
        api.request("PUT", "/mmds", Some("{ \"a\" : \"b\" }\n"))
            .done();
        for answer in [
            api.put("/mmds", json!({"a": "bc"})),
            api.patch("/mmds", json!({"c": 1})),
        ] {
            assert!(
                answer.status == 413 && answer.json()["fault_message"].is_string(),
                "{answer:?}"
            );
        }
        assert_eq!(api.get("/mmds").ok(), json!({"a": "b"}));
    });
}

#[test]
fn the_limit_is_the_payload_limit_unless_it_is_set() {
    on_stage(|stage| {
        let api = &Monitor::start(stage, &["--http-api-max-payload-size", "13"]).api;
        api.put("/mmds", json!({"a": 1})).done();
        api.patch("/mmds", json!({"b": 2})).done();
        assert_eq!(api.patch("/mmds", json!({"b": 22})).status, 413);
    });
}

#[test]
fn the_flag_loads_a_file_that_can_be_patched_after_the_boot() {
    on_network(|stage| {
        stage.write("metadata.json", "\u{feff}{\"a\": \"b\"}\r\n");
        let api = &equipped(halting(stage))
            .flags("--metadata metadata.json")
            .launch()
            .api;
        api.patch("/mmds", json!({"c": "d"})).done();
        assert_eq!(api.get("/mmds").ok(), json!({"a": "b", "c": "d"}));
    });
}

#[test]
fn a_guest_that_cannot_reach_the_service_has_no_metadata() {
    on_stage(|stage| {
        let api = &halting(stage).launch().api;
        for answer in [
            api.get("/mmds"),
            api.put("/mmds", json!({})),
            api.patch("/mmds", json!({})),
        ] {
            assert_fault(&answer, "interface");
        }
    });
}
