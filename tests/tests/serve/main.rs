//! `jumpjack serve`, with real runtimes in real guests.

mod calls;
mod events;
mod extensions;
mod failures;
mod images;
mod isolation;
mod lifetime;
mod mishaps;
mod pool;
mod refusals;
mod sdk;

use std::process::Command;

use jumpjack_tests::{
    Answer, Server, Stage, build_go, kernel, output_of, with_kvm, with_two_processors,
};
use serde_json::Value;

/// Puts the `kernel` on the stage, and the Go function as the OCI layout `go`, which umoci makes in three layers.
fn go_function(stage: &Stage) {
    stage.link("kernel", kernel("microvm"));
    build_go("tests/functions/go", &stage.path("handler"));
    let script = "mkdir -p files/app; mv handler files/app; echo old >files/app/removed; echo kept >files/app/data
        chmod -R a+rX files; umoci init --layout go; umoci new --image go:v1
        umoci insert --rootless --image go:v1 files /
        umoci insert --rootless --image go:v1 --whiteout /app/removed
        umoci insert --rootless --image go:v1 files/app/data /etc/data
        umoci config --image go:v1 --config.entrypoint /app/handler --config.workingdir /app --config.env FROM_IMAGE=1";
    shell(stage, script);
}

fn shell(stage: &Stage, script: &str) -> String {
    output_of(
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(stage.folder()),
    )
}

/// Calls `body` with a server of the Go function, under the name `go`.
fn with_server(flags: &str, body: impl FnOnce(&mut Server)) {
    with_kvm(go_function, |stage| body(&mut go_server(stage, flags)));
}

/// As [`with_server`], where sandboxes really run at the same time.
fn with_parallel_server(flags: &str, body: impl FnOnce(&mut Server)) {
    with_two_processors(go_function, |stage| body(&mut go_server(stage, flags)));
}

fn go_server<'a>(stage: &'a Stage, flags: &str) -> Server<'a> {
    Server::start(stage, &format!("--kernel kernel --function go=go {flags}"))
}

#[track_caller]
fn success(answer: Answer) -> Value {
    assert_eq!(answer.header("X-Amz-Function-Error"), None, "{answer:?}");
    answer.ok()
}

/// The type and the message.
#[track_caller]
fn function_error(answer: Answer) -> String {
    assert_eq!(
        answer.header("X-Amz-Function-Error"),
        Some("Unhandled"),
        "{answer:?}"
    );
    let error = answer.ok();
    format!(
        "{}: {}",
        text(&error["errorType"]),
        text(&error["errorMessage"])
    )
}

#[track_caller]
fn assert_refusal(answer: &Answer, status: u16, kind: &str) {
    assert_eq!(
        (answer.status, answer.header("X-Amzn-ErrorType")),
        (status, Some(kind)),
        "{answer:?}"
    );
}

#[track_caller]
fn text(value: &Value) -> &str {
    value
        .as_str()
        .unwrap_or_else(|| panic!("{value} is no text"))
}

/// Of the last sandbox that became ready.
fn last_monitor(server: &mut Server) -> u32 {
    let ready = server.events("sandbox_ready");
    ready.last().unwrap()["pid"]
        .as_u64()
        .unwrap()
        .try_into()
        .unwrap()
}
