//! The metadata service, asked by the guest's own TCP.

use jumpjack_tests::{Guest, HOST_ADDRESS, MMDS_ADDRESS, Vm};
use serde_json::json;

use crate::with_networked_guest;

fn boot<'a>(guest: Guest<'a>, version: &str) -> Vm<'a> {
    let config =
        json!({"version": version, "network_interfaces": ["eth0"], "ipv4_address": MMDS_ADDRESS});
    let vm = Vm::boot(guest.with("mmds-config", config));
    vm.shell.join_network();
    let data = json!({"host": {"name": "first", "disks": {"count": 2}}});
    vm.api.put("/mmds", data).done();
    vm
}

/// Gives the status, a space and the body.
fn ask(vm: &Vm, request: &str, header: &str) -> String {
    vm.shell.run(&format!(
        "printf '%s\\r\\n' '{request} HTTP/1.1' '{header}' '' | /probe http {MMDS_ADDRESS}"
    ))
}

#[test]
fn v1_serves_the_store_as_it_changes_and_other_frames_reach_the_tap() {
    with_networked_guest(|_, guest| {
        let vm = boot(guest, "V1");
        let get = |path| ask(&vm, &format!("GET {path}"), "Accept: */*");
        assert_eq!(get("/host/name"), "200 first");
        assert_eq!(get("/host"), "200 disks/\nname");
        assert_eq!(get("/nothing")[..3], *"404");
        assert_eq!(get("/host/disks/count")[..3], *"501");
        let as_json = ask(&vm, "GET /host/disks", "Accept: application/json");
        assert_eq!(as_json, r#"200 {"count":2}"#);

        // Many segments long.
        let long: String = (0..8000).map(|number| format!("{number},")).collect();
        vm.api
            .patch("/mmds", json!({"host": {"name": long}}))
            .done();
        let fetched = vm
            .shell
            .run(&format!("wget -q -O - http://{MMDS_ADDRESS}/host/name"));
        assert!(fetched == long, "{fetched}");
        vm.shell.run(&format!("ping -c 1 -W 600 {HOST_ADDRESS}"));
    });
}

#[test]
fn v2_wants_a_token_also_in_a_restored_guest_whose_store_starts_empty() {
    const TTL: &str = "X-metadata-token-ttl-seconds: 21600";
    fn token(vm: &Vm) -> String {
        let answer = ask(vm, "PUT /latest/api/token", TTL);
        format!(
            "X-metadata-token: {}",
            answer.strip_prefix("200 ").expect(&answer)
        )
    }
    let name = |vm: &Vm, header: &str| ask(vm, "GET /host/name", header);
    with_networked_guest(|_, guest| {
        let vm = boot(guest, "V2");
        assert_eq!(name(&vm, "Accept: */*")[..3], *"401");
        assert_eq!(name(&vm, "X-metadata-token: made-up")[..3], *"401");
        let parents_token = token(&vm);
        assert_eq!(name(&vm, &parents_token), "200 first");

        let vm = vm.moved();
        assert_eq!(name(&vm, &parents_token)[..3], *"401");
        assert_eq!(name(&vm, &token(&vm))[..3], *"404");
        vm.api
            .put("/mmds", json!({"host": {"name": "second"}}))
            .done();
        assert_eq!(name(&vm, &token(&vm)), "200 second");
    });
}
