//! The function server's memory, with many functions deployed and none of them warm.

use std::fs;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use jumpjack_tests::{Client, Server, Stage, busybox_folder, eventually, output_of, status_field};
use serde_json::json;

use crate::host::{Clock, with_guests};
use crate::rounds::verdict;

/// In MiB, for 100 functions.
const TARGET: f64 = 50.0;
const TOKEN: &str = "a-dummy-token-for-benchmarks";
/// What a function runs on makes no difference to the server, so this is the quickest to start.
const BOOTSTRAP: &str =
    "#!/bin/sh\nwget -qO- http://$AWS_LAMBDA_RUNTIME_API/2018-06-01/runtime/invocation/next\n";

pub fn run(count: usize) -> bool {
    let set_up = |stage: &Stage| {
        stage.link("root", busybox_folder());
        let script = r#"mkdir zips; cd zips; printf %s "$1" >bootstrap; chmod +x bootstrap
            for n in $(seq "$2"); do head -c 256K /dev/urandom >data; zip -q "$n.zip" bootstrap data; done"#;
        let mut zip = Command::new("sh");
        zip.args(["-ec", script, "sh", BOOTSTRAP, &count.to_string()]);
        output_of(zip.current_dir(stage.folder()));
    };
    with_guests(Clock::Wall, set_up, |stage, host| {
        let config = format!("runtimes.'provided.al2023' = 'root'\nauth.tokens = ['{TOKEN}']");
        stage.write("serve.toml", config);
        let start = || {
            let mut command = Server::command(stage, "--kernel microvm --config serve.toml");
            Server::spawn(stage, command.env("XDG_CACHE_HOME", stage.local("cache")))
        };
        println!("\nThe server's resident memory, {host}, with {count} functions of 256 KiB each:");
        let mut server = start();
        show("before the first", &server);
        (1..=count).for_each(|number| deploy(stage, &server, number));
        server.await_events("sandbox_ended", count);
        let deployed = show("once they are deployed", &server);
        server.stop();
        let is_met = deployed.max(show("after a restart", &start())) < TARGET;
        println!("  the most{}", verdict(TARGET, is_met));
        is_met
    })
}

fn deploy(stage: &Stage, server: &Server, number: usize) {
    let (mut client, bearer) = (
        Client::to(&server.address),
        format!("Authorization: Bearer {TOKEN}\r\n"),
    );
    let zip = fs::read(stage.path(&format!("zips/{number}.zip"))).expect("it has been made");
    let body = json!({
        "FunctionName": format!("f{number}"),
        "Runtime": "provided.al2023",
        "Role": "any",
        "Code": {"ZipFile": BASE64_STANDARD.encode(zip)},
    });
    let created = client.request(
        "POST /2015-03-31/functions",
        &bearer,
        body.to_string().as_bytes(),
    );
    assert_eq!(created.status, 201, "{created:?}");
    let get = format!("GET /2015-03-31/functions/f{number}/configuration");
    let shown = eventually("it has started", || {
        Some(client.request(&get, &bearer, b"").ok()).filter(|it| it["State"] != "Pending")
    });
    assert_eq!(shown["State"], "Active", "{shown}");
}

fn show(label: &str, server: &Server) -> f64 {
    let kib = status_field(server.running.child.id(), "VmRSS");
    let mib = kib
        .trim_end_matches(" kB")
        .parse::<f64>()
        .expect("Linux gives it")
        / 1024.0;
    println!("  {label:<26}{mib:>9.1} MiB");
    mib
}
