//! Replicated functions, with a counter that has a back door.

mod examples;
mod intruders;
mod keeping;
mod refusals;
mod rotation;

use jumpjack_tests::{Answer, Server, Stage, eventually, ledger_function, with_kvm};
use serde_json::{Value, json};

use crate::{success, text};

fn with_ledger(settings: &str, body: impl for<'a> FnOnce(&'a Stage, Server<'a>)) {
    with_kvm(ledger_function, |stage| {
        configure(stage, settings);
        body(stage, start(stage));
    });
}

fn configure(stage: &Stage, settings: &str) {
    let table =
        "kernel = 'kernel'\n[functions.ledger]\nimage = 'ledger'\nmemory = '128M'\ntolerate = 1";
    stage.write("serve.toml", format!("{table}\n{settings}"));
}

fn start(stage: &Stage) -> Server<'_> {
    Server::start(stage, "--config serve.toml")
}

fn call(server: &Server, event: Value) -> Answer {
    server.client().invoke("ledger", &event)
}

#[track_caller]
fn add(server: &Server, amount: u64) -> u64 {
    success(call(server, json!({"add": amount})))["Count"]
        .as_u64()
        .unwrap()
}

/// The three that serve, once there are as many, the oldest first. Each has its sandbox and its secret.
fn replicas(server: &mut Server) -> [(Value, String); 3] {
    eventually("three replicas serve", || {
        let (joined, ended) = (
            server.events("replica_joined"),
            server.events("sandbox_ended"),
        );
        let output = server.events("output");
        let secret = |sandbox: &Value| {
            let own = output.iter().filter(|it| it["sandbox"] == *sandbox);
            own.filter_map(|it| text(&it["text"]).strip_prefix("secret "))
                .map(|it| (sandbox.clone(), it.to_owned()))
                .next()
        };
        let alive = joined
            .iter()
            .map(|it| &it["sandbox"])
            .filter(|&it| ended.iter().all(|end| end["sandbox"] != *it));
        let mut alive: Vec<_> = alive.filter_map(secret).collect();
        alive.sort_by_key(|it| it.0.as_u64());
        alive.try_into().ok()
    })
}

/// Has the replicas compare their states, and lists the agreed one.
#[track_caller]
fn export(stage: &Stage, server: &Server) -> String {
    let url = format!("http://{}/state/ledger", server.address);
    jumpjack_tests::shell(
        stage,
        &format!("curl -sS --noproxy '*' --fail-with-body {url} -o state.tar; tar -tf state.tar"),
    )
}
