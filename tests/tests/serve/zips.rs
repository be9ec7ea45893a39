//! Small zips for `provided.al2023`, and Lambda's operations on them.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use jumpjack_tests::{Answer, Client, Server, Stage, busybox_folder, eventually, kernel};
use serde_json::{Value, json};

use crate::{BEARER, TOKEN, shell, success, text};

pub const FUNCTIONS: &str = "/2015-03-31/functions";

/// The handler is a file that sets the version.
const BOOTSTRAP: &str = r#"#!/bin/sh
. "./$_HANDLER"
api=http://$AWS_LAMBDA_RUNTIME_API/2018-06-01/runtime/invocation
while id=$(wget -SqO /tmp/event $api/next 2>&1 | sed -n 's/.*Aws-Request-Id: //p'); do
    grep -q fail /tmp/event && route=error || route=response
    wget -qO /dev/null --post-data "{\"version\": \"$version\", \"with\": \"$V $OURS $AWS_ACCESS_KEY_ID\"}" $api/$id/$route
done
"#;

/// `1.zip` and `2.zip` have the handler `main`, `renamed.zip` has `other`, and `empty.zip` no bootstrap.
pub fn zips(stage: &Stage) {
    stage.link("kernel", kernel("microvm"));
    stage.link("root", busybox_folder());
    stage.write("bootstrap", BOOTSTRAP);
    let script = "chmod +x bootstrap; echo version=3 >other; zip -q renamed.zip bootstrap other; zip -q empty.zip other
        for n in 1 2; do echo version=$n >main; zip -q $n.zip bootstrap main; done";
    shell(stage, script);
}

pub fn configure(stage: &Stage, more: &str) {
    let always = format!(
        "kernel = 'kernel'\nruntimes.'provided.al2023' = 'root'\nauth.tokens = ['{TOKEN}', '{TOKEN}2']"
    );
    stage.write("serve.toml", format!("{always}\n{more}"));
}

/// With a cache of its own, which has no runtime to convert.
pub fn start(stage: &Stage) -> Server<'_> {
    let mut command = Server::command(stage, "--config serve.toml");
    Server::spawn(stage, command.env("XDG_CACHE_HOME", stage.local("cache")))
}

pub fn code(stage: &Stage, zip: &str) -> Value {
    json!({"ZipFile": BASE64_STANDARD.encode(fs::read(stage.path(zip)).unwrap())})
}

pub fn creation(stage: &Stage, name: &str, zip: &str) -> Value {
    json!({
        "FunctionName": name, "Runtime": "provided.al2023", "Handler": "main", "Code": code(stage, zip),
        "Role": "arn:aws:iam::000000000000:role/service-role/reader", "Timeout": 600,
    })
}

/// `path` follows [`FUNCTIONS`].
pub fn ask(server: &Server, method: &str, path: &str, body: &Value) -> Answer {
    let body = if body.is_null() {
        String::new()
    } else {
        body.to_string()
    };
    (server.client()).request(
        &format!("{method} {FUNCTIONS}{path}"),
        BEARER,
        body.as_bytes(),
    )
}

/// Its configuration, once no change is under way.
pub fn settled(server: &Server, name: &str) -> Value {
    eventually("the change is over", || {
        let shown = ask(
            server,
            "GET",
            &format!("/{name}/configuration"),
            &Value::Null,
        )
        .ok();
        (shown["LastUpdateStatus"] != "InProgress").then_some(shown)
    })
}

#[track_caller]
pub fn create(server: &Server, creation: &Value) -> Value {
    let answer = ask(server, "POST", "", creation);
    assert_eq!(answer.status, 201, "{answer:?}");
    settled(server, text(&creation["FunctionName"]))
}

pub fn call(server: &Server, name: &str) -> Answer {
    server.client().request(&Client::route(name), BEARER, b"{}")
}

#[track_caller]
pub fn answer_of(server: &Server, name: &str, field: &str) -> String {
    text(&success(call(server, name))[field]).into()
}

pub fn metrics(server: &Server) -> String {
    server.client().request("GET /metrics", BEARER, b"").text
}
