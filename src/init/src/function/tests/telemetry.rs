//! The Telemetry and Logs APIs, with a subscriber that listens.

use std::io::{BufRead, Read};

use serde_json::json;

use super::*;
use crate::http;
use crate::protocol::ShutdownReason;

const TELEMETRY: &str = "PUT /2022-07-01/telemetry";
const LOGS: &str = "PUT /2020-08-15/logs";

struct Listener(TcpListener);

impl Listener {
    fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    fn subscription(&self, types: &[&str]) -> Value {
        let uri = format!("http://sandbox.localdomain:{}/in", self.port());
        json!({"schemaVersion": "2022-12-13", "types": types, "buffering": {"timeoutMs": 25}, "destination": {"protocol": "HTTP", "URI": uri}})
    }

    /// Takes one batch, and answers it with `status`.
    fn batch(&self, status: &str) -> Vec<Value> {
        let stream = self.0.accept().unwrap().0;
        let mut from = BufReader::new(&stream);
        let head = http::read_lines(&mut from).unwrap();
        let mut request = http::Request::new(&head, &mut from, &mut &stream).unwrap();
        assert_eq!((request.head.method, request.head.path), ("POST", "/in"));
        let body = request.body(2 << 20).unwrap().unwrap();
        http::respond(&mut &stream, status, "", b"").unwrap();
        serde_json::from_slice(&body).unwrap()
    }

    /// All records up to the batch that has one of this type.
    fn until(&self, kind: &str) -> Vec<Value> {
        let mut records: Vec<Value> = Vec::new();
        while !records.iter().any(|it| it["type"] == kind) {
            records.extend(self.batch("200 OK"));
        }
        records
    }
}

fn types(records: &[Value]) -> String {
    let types: Vec<_> = records
        .iter()
        .map(|it| it["type"].as_str().unwrap())
        .collect();
    types.join(" ").replace("platform.", "")
}

/// Gives the agent, and the runtime, which has taken the event `a`.
fn start_call(sandbox: &Sandbox, route: &str, subscription: &Value) -> (Client, Client) {
    let mut agent = sandbox.register("agent", "");
    sandbox.expect(Report::Extended);
    assert_eq!(
        agent.request(route, &subscription.to_string()).text,
        r#""OK""#
    );
    agent.send(NEXT_EVENT, "");
    let mut runtime = sandbox.waiting_runtime();
    sandbox.invoke(&mut runtime, "a", None);
    (agent, runtime)
}

#[test]
fn a_subscriber_gets_the_start_and_each_call_in_order() {
    let (sandbox, listener) = (Sandbox::new(&["agent"]), Listener::new());
    let [mut function, mut extension] =
        [Source::Function, Source::Extension].map(|it| sandbox.pipe(it));
    function.write_all(b"early\n").unwrap();
    sandbox.api.flush_output();
    let (_agent, mut runtime) = start_call(
        &sandbox,
        TELEMETRY,
        &listener.subscription(&["platform", "function"]),
    );
    extension.write_all(b"not wanted\n").unwrap();
    function.write_all(b"one \"").unwrap();
    sandbox.api.flush_output();
    function.write_all(b"line\xff\n").unwrap();
    runtime.request(&post("a", "response"), "123");
    runtime.send(NEXT, "");
    let records = listener.until("platform.report");
    assert_eq!(
        types(&records),
        "initStart function telemetrySubscription initRuntimeDone extension initReport start function runtimeDone report"
    );
    humantime::parse_rfc3339(records[0]["time"].as_str().unwrap()).unwrap();
    assert_eq!(records[7]["record"], "one \"line\u{fffd}\n");
    let (done, report) = (&records[8]["record"], &records[9]["record"]);
    assert_eq!(
        [
            &done["requestId"],
            &done["status"],
            &done["tracing"]["value"]
        ],
        ["a", "success", "Root=1"]
    );
    let metrics = &report["metrics"];
    assert_eq!(
        [&done["metrics"]["producedBytes"], &metrics["memorySizeMB"]],
        [3, 128]
    );
    assert!(metrics["initDurationMs"].is_f64() && metrics["maxMemoryUsedMB"].as_u64() > Some(0));
}

#[test]
fn the_logs_api_has_its_own_records_and_tcp_has_a_line_for_each() {
    let (sandbox, listener) = (Sandbox::new(&["agent"]), Listener::new());
    let subscription = json!({"schemaVersion": "2021-03-18", "types": ["platform"], "destination": {"protocol": "TCP", "port": listener.port()}});
    let _clients = start_call(&sandbox, LOGS, &subscription);
    sandbox.api.set_runtime_running(false).unwrap();
    (sandbox.api.shut_down(ShutdownReason::Timeout, &|_| ())).unwrap();
    let lines = BufReader::new(listener.0.accept().unwrap().0).lines();
    let records: Vec<_> = lines.take(6).map(|it| json(&it.unwrap())).collect();
    assert_eq!(
        types(&records),
        "logsSubscription extension start runtimeDone end report"
    );
    assert_eq!(records[3]["record"]["status"], "timeout");
}

#[test]
fn a_slow_subscriber_loses_lines_but_not_the_end_of_the_call() {
    let (mut sandbox, listener) = (Sandbox::new(&["agent"]), Listener::new());
    let mut pipe = sandbox.pipe(Source::Function);
    let (_agent, mut runtime) = start_call(
        &sandbox,
        TELEMETRY,
        &listener.subscription(&["platform", "function"]),
    );
    // One line without an end, which comes in pieces.
    let (piece, pieces) = (vec![b'x'; 64 << 10], 64);
    for _ in 0..pieces {
        pipe.write_all(&piece).unwrap();
        sandbox.stdout.read_exact(&mut piece.clone()).unwrap();
    }
    runtime.request(&post("a", "response"), "1");
    runtime.send(NEXT, "");
    sandbox.answer();
    sandbox.expect(Report::Waiting);
    let records = listener.until("platform.runtimeDone");
    let kept = records.iter().filter(|it| it["type"] == "function").count() as u64;
    let dropped: u64 = records
        .iter()
        .filter_map(|it| it["record"]["droppedRecords"].as_u64())
        .sum();
    assert!(
        kept <= 12 && kept + dropped == pieces,
        "{kept} and {dropped}"
    );
}

#[test]
fn a_batch_that_is_refused_is_sent_again() {
    let (sandbox, listener) = (Sandbox::new(&["agent"]), Listener::new());
    let _clients = start_call(&sandbox, TELEMETRY, &listener.subscription(&["platform"]));
    assert_eq!(
        listener.batch("500 Internal Server Error"),
        listener.batch("200 OK")
    );
}

#[test]
fn a_subscription_must_be_sound_local_and_in_time() {
    let (sandbox, listener) = (Sandbox::new(&["agent"]), Listener::new());
    let (mut agent, sound) = (
        sandbox.register("agent", ""),
        listener.subscription(&["function"]),
    );
    sandbox.expect(Report::Extended);
    let port = listener.port();
    for (place, value) in [
        ("/schemaVersion", json!("2021-03-18")),
        ("/types", json!([])),
        ("/types", json!(["function", "other"])),
        ("/buffering/timeoutMs", json!(-1)),
        ("/destination/protocol", json!("UDP")),
        (
            "/destination/URI",
            json!(format!("http://elsewhere.invalid:{port}")),
        ),
        ("/destination/URI", json!("http://sandbox.localdomain:9001")),
        (
            "/destination/URI",
            json!(format!("http://sandbox:{port}/\r\nA: b")),
        ),
    ] {
        let mut body = sound.clone();
        *body.pointer_mut(place).unwrap() = value;
        assert_eq!(
            refusal(&agent.request(TELEMETRY, &body.to_string())),
            "400 ValidationError",
            "{body}"
        );
    }
    let sound = sound.to_string();
    assert_eq!(agent.request(TELEMETRY, &sound).text, r#""OK""#);
    assert_eq!(
        agent.request(TELEMETRY, &sound).text,
        r#""AlreadySubscribed""#
    );
    let older = sound.replace("2022-12-13", "2020-08-15");
    assert_eq!(refusal(&agent.request(LOGS, &older)), "400 ValidationError");
    agent.send(NEXT_EVENT, "");
    let (_runtime, mut late) = (sandbox.waiting_runtime(), sandbox.client());
    late.headers = agent.headers;
    assert_eq!(
        refusal(&late.request(TELEMETRY, &sound)),
        "403 Telemetry.SubscriptionClosed"
    );
}
