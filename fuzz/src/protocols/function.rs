//! What a function's runtime and extensions say to init.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jumpjack_init::function::{Api, Identity, Sequel};
use jumpjack_init::lock;
use jumpjack_init::protocol::{Invocation, Link, Report, StreamId, WINDOW};

/// The host, which checks that each report comes in its turn.
#[derive(Default)]
struct Host {
    calls: u32,
    /// The report that the call in hand is to give next.
    awaited: Awaited,
    is_extended: bool,
    has_failed: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Awaited {
    #[default]
    Waiting,
    Taken,
    Answered,
}

impl Host {
    fn hear(&mut self, report: Report, payload: &[u8], api: &Api) {
        match (report, self.awaited) {
            (Report::Waiting, Awaited::Waiting) if !self.has_failed => {
                self.calls += 1;
                self.awaited = Awaited::Taken;
                let invocation = Invocation {
                    id: "id".into(),
                    headers: "Lambda-Runtime-Trace-Id: Root=1\r\n".into(),
                    timeout: Duration::from_secs(3),
                    stream: self.calls.is_multiple_of(2).then_some(self.calls),
                    time: None,
                };
                api.deliver(invocation, b"{}".into()).unwrap();
            }
            (Report::Taken, Awaited::Taken) => self.awaited = Awaited::Answered,
            (Report::Answered { .. }, Awaited::Answered) => self.awaited = Awaited::Waiting,
            (Report::Answered { is_error: true, .. }, _) if self.calls == 0 => {}
            (Report::Extended, _) if !self.is_extended && self.calls == 0 => {
                self.is_extended = true
            }
            (Report::ExtensionFailed, _) if !self.has_failed => {
                let error: serde_json::Value = serde_json::from_slice(payload).unwrap();
                assert!(error["errorType"].is_string());
                self.has_failed = true;
            }
            (report, awaited) => panic!("{report:?} came in place of {awaited:?}"),
        }
    }
}

/// Requests, each as if on a connection of its own. No telemetry is delivered, so no socket is opened.
pub fn runtime(bytes: &[u8]) -> bool {
    // This host returns no credit, so a longer stream would block.
    let mut bytes = &bytes[..bytes.len().min(WINDOW)];
    let sent = Arc::new(Mutex::new(Vec::new()));
    let (link, receiver) = (
        Link::new(sent.clone()),
        Link::new(Arc::new(Mutex::new(io::sink()))),
    );
    let stdout = link.outgoing(StreamId::Stdout(1));
    let api = Api::new(link, stdout, Identity::default(), Box::new(|| Ok(())));
    api.set_runtime_running(true).unwrap();
    let (mut host, mut waiters) = (Host::default(), Vec::new());
    while !bytes.is_empty() {
        if let Ok((Sequel::Wait(waiter), _)) = api.serve_request(&mut bytes, &mut io::sink()) {
            waiters.push(waiter);
        }
        loop {
            waiters.retain(|&it| api.offer_event(it, &mut io::sink()).unwrap().is_some());
            let frames = std::mem::take(&mut *lock(&sent));
            if frames.is_empty() {
                break;
            }
            let mut frames = &frames[..];
            while !frames.is_empty() {
                match receiver.receive(&mut frames) {
                    Ok((report, payload)) => host.hear(report, &payload, &api),
                    // The last frames were a stream's.
                    Err(error) => assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof),
                }
            }
        }
    }
    host.calls > 0
}

pub fn runtime_requests() -> Vec<Vec<u8>> {
    let request = |route: &str, headers: &str, body: &str| {
        format!(
            "{route} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    let next = request("GET /2018-06-01/runtime/invocation/next", "", "");
    let answer = "POST /2018-06-01/runtime/invocation/id";
    let chunks = format!(
        "{answer}/response HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{{}}\r\n0\r\n\
         Lambda-Runtime-Function-Error-Type: Late\r\nLambda-Runtime-Function-Error-Body: e30=\r\n\r\n"
    );
    let [response, error] =
        ["response", "error"].map(|it| request(&format!("{answer}/{it}"), "", "{}"));
    let ping = request("GET /2018-06-01/ping", "", "");
    let init_error = request("POST /2018-06-01/runtime/init/error", "", "{}");

    let id = "Lambda-Extension-Identifier: 00000000-0000-4000-8000-000000000000\r\n";
    let register = request(
        "POST /2020-01-01/extension/register",
        "Lambda-Extension-Name: a\r\nLambda-Extension-Accept-Feature: accountId\r\n",
        r#"{"events":["INVOKE"]}"#,
    );
    let event = request("GET /2020-01-01/extension/event/next", id, "");
    let telemetry = request(
        "PUT /2022-07-01/telemetry",
        id,
        r#"{"schemaVersion":"2022-12-13","types":["platform"],"buffering":{"maxItems":1000},"destination":{"protocol":"HTTP","URI":"http://sandbox:4243/a"}}"#,
    );
    let logs = request(
        "PUT /2020-08-15/logs",
        id,
        r#"{"types":["platform","function"],"destination":{"protocol":"TCP","port":4243}}"#,
    );
    let [early, late] = ["init", "exit"].map(|phase| {
        let headers = format!("{id}Lambda-Extension-Function-Error-Type: Extension.Why\r\n");
        request(
            &format!("POST /2020-01-01/extension/{phase}/error"),
            &headers,
            r#"{"errorMessage":"why"}"#,
        )
    });
    let sessions: [&[&str]; 4] = [
        &[
            &ping, &next, &chunks, &next, &chunks, &next, &response, &next, &error,
        ],
        &[
            &register, &telemetry, &event, &next, &response, &next, &event, &late,
        ],
        &[&register, &logs, &next, &event, &error, &event, &next],
        &[&register, &early, &init_error],
    ];
    sessions.map(|it| it.concat().into()).into()
}
