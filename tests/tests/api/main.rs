//! The monitor as its clients meet it: the API, the flags, the log and snapshots. No Linux boots.

mod configuration;
mod http;
mod metadata;
mod openapi;
mod phases;
mod process;
mod snapshots;
mod state_files;
mod telemetry;
mod tiny_guest;
mod unsupported;

use std::fs::File;

use jumpjack_rando::sample::Sample;
use jumpjack_tests::{Answer, Api, Guest, Monitor, Stage, with_kvm, with_network};
use serde_json::{Value, json};

/// A stage on a host that can run a tiny guest, which a KVM that cannot boot Linux still does.
/// It has a `kernel` that halts, the `tiny` guest, and a `disk`.
fn on_stage(work: impl FnOnce(&Stage)) {
    let furnished = |stage: &Stage| {
        stage.write("kernel", Sample::new().prepared());
        stage.write("tiny", tiny_guest::kernel());
        stage.blank_disk("disk", 1);
        work(stage);
    };
    if File::options().write(true).open("/dev/kvm").is_ok() {
        Stage::here(furnished);
    } else {
        with_kvm(|_| {}, |_| Stage::here(furnished));
    }
}

/// As [`on_stage`], in a network of its own, where the monitor makes the TAPs that it is given.
fn on_network(work: impl FnOnce(&Stage)) {
    on_stage(|stage| with_network(|| work(stage)));
}

/// The API of a monitor that has been told nothing.
fn with_api(work: impl FnOnce(&Api)) {
    on_stage(|stage| work(&Monitor::start(stage, &[]).api));
}

fn halting(stage: &Stage) -> Guest<'_> {
    Guest::new(stage, "kernel").machine("mem_size_mib", 64)
}

fn tiny(stage: &Stage) -> Guest<'_> {
    halting(stage).boot("kernel_image_path", "tiny")
}

/// A guest with one of each device, for [`on_network`].
fn equipped(guest: Guest<'_>) -> Guest<'_> {
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": false, "stats_polling_interval_s": 1});
    guest
        .drive("disk", json!({"drive_id": "root", "is_root_device": true}))
        .with("network-interfaces", json!([interface("eth0", "tap0")]))
        .with("mmds-config", mmds_config())
        .with("vsock", json!({"guest_cid": 3, "uds_path": "vsock"}))
        .with("balloon", balloon)
        .with("entropy", json!({}))
}

fn drive(id: &str) -> Value {
    json!({"drive_id": id, "path_on_host": "disk", "is_root_device": false})
}

fn interface(id: &str, tap: &str) -> Value {
    json!({"iface_id": id, "host_dev_name": tap})
}

fn mmds_config() -> Value {
    json!({"network_interfaces": ["eth0"], "version": "V2", "ipv4_address": "169.254.77.2"})
}

/// An object with `fields` over its own.
fn with(mut object: Value, fields: Value) -> Value {
    for (name, value) in fields.as_object().expect("an object") {
        object[name] = value.clone();
    }
    object
}

/// Sends a request such as `PUT /vsock`. A null `body` is none.
fn ask(api: &Api, request: &str, body: &Value) -> Answer {
    let (method, path) = request.split_once(' ').expect("a method and a path");
    let text = (!body.is_null()).then(|| body.to_string());
    api.request(method, path, text.as_deref())
}

#[track_caller]
fn assert_fault(answer: &Answer, cause: &str) {
    assert!(
        answer.status == 400 && answer.fault().contains(cause),
        "expected {cause:?}: {answer:?}"
    );
}

fn state(api: &Api) -> Value {
    api.get("/").ok()["state"].take()
}

fn read(stage: &Stage, name: &str) -> String {
    std::fs::read_to_string(stage.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}
