//! The monitor as its clients meet it: the API, the flags, the log and snapshots. No Linux boots.

mod back_ends;
mod chains;
mod configuration;
mod cpu_templates;
mod demands;
mod drive_locks;
mod endings;
mod head_start;
mod http;
mod metadata;
mod metrics;
mod openapi;
mod phases;
mod pluggable;
mod process;
mod pvh;
mod snapshot_files;
mod snapshots;
mod state_files;
mod telemetry;

use jumpjack_tests::small::{
    equipped, halting, interface, mmds_config, on_network, on_stage, tiny,
};
use jumpjack_tests::{Answer, Api, Monitor, Stage, tiny_guest};
use serde_json::{Value, json};

/// The API of a monitor that has been told nothing.
fn with_api(work: impl FnOnce(&Api)) {
    on_stage(|stage| work(&Monitor::start(stage, &[]).api));
}

fn drive(id: &str) -> Value {
    json!({"drive_id": id, "path_on_host": "disk", "is_root_device": false})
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
