//! `jumpjack serve`, with real runtimes in real guests.

mod calls;
mod cli;
mod deploying;
mod events;
mod extensions;
mod failures;
mod images;
mod isolation;
mod lifetime;
mod mishaps;
mod pool;
mod refusals;
mod reloading;
mod replicas;
mod resources;
mod sdk;
mod streaming;
mod zips;

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use jumpjack_tests::{
    Answer, Client, Server, Stage, build_go, checkout, kernel, output_of, with_kvm,
    with_two_processors,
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

const SECRET: &str = "a-dummy-secret-for-tests";
const TOKEN: &str = "a-dummy-token-for-tests";
const BEARER: &str = "Authorization: Bearer a-dummy-token-for-tests\r\n";

/// A Python with boto3 and the AWS CLI, whose only credential is the key `DUMMY`.
fn aws_python(stage: &Stage) -> Command {
    let find = ". scripts/lib/common.sh; python_with tests/clients/boto3/requirements.txt";
    let python = output_of(
        Command::new("bash")
            .args(["-ec", find])
            .current_dir(checkout()),
    );
    let mut command = Command::new(python.trim());
    (command.current_dir(stage.folder()).env_clear())
        .env("HOME", stage.folder())
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .env("AWS_DEFAULT_REGION", "us-east-1")
        .env("AWS_MAX_ATTEMPTS", "1")
        .env("AWS_ACCESS_KEY_ID", "DUMMY")
        .env("AWS_SECRET_ACCESS_KEY", SECRET);
    command
}

/// Runs a script of tests/clients/boto3 against the server.
fn check_with_boto3(stage: &Stage, server: &Server, script: &str) {
    let script = checkout().join("tests/clients/boto3").join(script);
    let endpoint = format!("http://{}", server.address);
    assert_eq!(
        output_of(aws_python(stage).arg(script).arg(endpoint)),
        "checked\n"
    );
}

/// Two clients call `function` without a pause while `change` runs, and no call may fail. Gives each
/// one's successive values of `field`, from before the change to after it.
fn under_load(
    address: &str,
    (function, field): (&str, &str),
    change: impl FnOnce(),
) -> [Vec<String>; 2] {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    let call = |client: &mut Client| {
        let answer = client.request(&Client::route(function), BEARER, b"{}");
        text(&success(answer)[field]).to_owned()
    };
    std::thread::scope(|scope| {
        let done = Done(&is_done);
        let callers = [(); 2].map(|()| {
            let mut client = Client::to(address);
            let (mut seen, is_done) = (vec![call(&mut client)], &is_done);
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    seen.push(call(&mut client));
                }
                seen.push(call(&mut client));
                seen.dedup();
                seen
            })
        });
        change();
        drop(done);
        callers.map(|it| it.join().unwrap())
    })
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
