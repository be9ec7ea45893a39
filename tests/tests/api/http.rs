//! HTTP itself: connections, framing and the shape of errors.

use std::io::{BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use jumpjack_tests::{Answer, Monitor};
use serde_json::json;

use crate::{assert_fault, on_stage, with_api};

type Connection = BufReader<UnixStream>;

const GET: &str = "GET /mmds HTTP/1.1\r\n\r\n";
const MAX_CONNECTIONS: usize = 64;

fn send(connection: &mut Connection, text: &str) {
    connection.get_mut().write_all(text.as_bytes()).unwrap();
}

fn exchange(connection: &mut Connection, text: &str) -> Answer {
    send(connection, text);
    Answer::read(connection)
}

fn put_head(length: usize, more_headers: &str) -> String {
    format!("PUT /mmds HTTP/1.1\r\nContent-Length: {length}\r\n{more_headers}\r\n")
}

fn put(body: &str) -> String {
    put_head(body.len(), "") + body
}

/// A JSON string of this many bytes.
fn body_of(bytes: usize) -> String {
    format!("\"{}\"", "x".repeat(bytes - 2))
}

#[track_caller]
fn assert_http_error(answer: &Answer) {
    assert!(
        answer.status == 400 && answer.json()["error"].is_string(),
        "{answer:?}"
    );
}

#[test]
fn answers_have_the_headers_that_clients_look_for() {
    with_api(|api| {
        let [found, refused, done] = [
            api.get("/"),
            api.get("/nothing"),
            api.put("/mmds", json!({})),
        ];
        for answer in [&found, &refused, &done] {
            assert_eq!(answer.header("Server"), Some("Firecracker API"));
            assert_eq!(answer.header("Connection"), Some("keep-alive"));
            assert_eq!(answer.header("Deprecation"), None);
        }
        for answer in [&found, &refused] {
            assert_eq!(answer.header("Content-Type"), Some("application/json"));
        }
        assert_eq!((done.status, done.header("Content-Length")), (204, None));
    });
}

#[test]
fn every_wrong_request_gets_400_and_a_fault_message_alone() {
    with_api(|api| {
        for (method, path, body) in [
            ("GET", "/nothing", None),
            ("GET", "/actions", None),
            ("PUT", "/version", Some("{}")),
            ("DELETE", "/vsock", None),
            ("GET", "/", Some("{}")),
            ("PUT", "/entropy", None),
            ("PATCH", "/machine-config", None),
            ("PUT", "/entropy", Some("{")),
            ("PUT", "/entropy", Some("{} {}")),
            ("PUT", "/entropy", Some("7")),
            ("PUT", "/drives", Some("{}")),
            ("PUT", "/mmds", Some(&"[".repeat(50_000))),
        ] {
            let answer = api.request(method, path, body);
            assert_eq!(
                answer.json(),
                json!({"fault_message": answer.fault()}),
                "{method} {path}"
            );
        }
    });
}

#[test]
fn what_is_not_http_gets_an_error_and_does_no_harm() {
    with_api(|api| {
        let endless_header = format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(100_000));
        for request in [
            &b"hello\r\n\r\n"[..],
            b"\xff\xfe / HTTP/1.1\r\n\r\n",
            b"GET / HTTP/9.9\r\n\r\n",
            b"PUT /mmds HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
            b"PUT /mmds HTTP/1.1\r\nContent-Length: 99999999999999999999\r\n\r\n",
            endless_header.as_bytes(),
        ] {
            assert_http_error(&api.raw(request));
        }
        assert_eq!(api.get("/mmds").ok(), json!({}));
    });
}

#[test]
fn odd_headers_and_http_1_0_are_tolerated() {
    with_api(|api| {
        let headers =
            "content-type: text/plain; x=y\r\nAccept: image/png\r\nAccept-Encoding: gzip\r\n";
        api.raw(put_head(1, headers) + "7").done();
        assert_eq!(api.raw("GET /mmds HTTP/1.0\r\n\r\n").ok(), 7);
        assert_eq!(
            api.raw("GET http://localhost/mmds HTTP/1.1\r\n\r\n").ok(),
            7
        );
    });
}

#[test]
fn a_connection_outlives_answers_and_faults() {
    with_api(|api| {
        let connection = &mut api.connect();
        exchange(connection, &put("1")).done();
        exchange(connection, &put("{")).fault();
        assert_eq!(exchange(connection, GET).ok(), 1);
    });
}

#[test]
fn pipelined_requests_are_answered_in_order_though_the_client_has_stopped_sending() {
    with_api(|api| {
        let connection = &mut api.connect();
        let requests: String = (0..200)
            .map(|number| put(&number.to_string()) + GET)
            .collect();
        send(connection, &requests);
        connection.get_ref().shutdown(Shutdown::Write).unwrap();
        for number in 0..200 {
            Answer::read(connection).done();
            assert_eq!(Answer::read(connection).ok(), number);
        }
        assert_eq!(connection.read(&mut [0]).unwrap(), 0);
    });
}

#[test]
fn a_request_may_come_byte_by_byte() {
    with_api(|api| {
        let connection = &mut api.connect();
        for character in put("[1]").chars() {
            // The server has read the last byte by the time that it answers this.
            assert_eq!(api.get("/mmds").ok(), json!({}));
            send(connection, &character.to_string());
        }
        Answer::read(connection).done();
    });
}

#[test]
fn a_client_that_expects_100_gets_it_once_before_its_body() {
    with_api(|api| {
        let connection = &mut api.connect();
        for _ in 0..2 {
            assert_eq!(
                exchange(connection, &put_head(3, "Expect: 100-continue\r\n")).status,
                100
            );
            send(connection, "[1");
            api.get("/").ok();
            exchange(connection, "]").done();
        }
        assert_http_error(&exchange(
            connection,
            &put_head(51_201, "Expect: 100-continue\r\n"),
        ));
    });
}

#[test]
fn the_payload_limit_is_exact_and_can_be_set() {
    on_stage(|stage| {
        let raised = ["--http-api-max-payload-size", "1000000"];
        for (flags, limit) in [(&[][..], 51_200), (&raised, 1_000_000)] {
            let monitor = Monitor::start(stage, flags);
            monitor.api.raw(put(&body_of(limit))).done();
            assert_http_error(&monitor.api.raw(put(&body_of(limit + 1))));
            assert_eq!(monitor.api.get("/mmds").text, body_of(limit));
        }
    });
}

#[test]
fn stalled_and_vanished_clients_hold_nobody_up() {
    with_api(|api| {
        api.raw(put(&body_of(50_000))).done();
        let unfinished = ["", "GET /mm", &put_head(10, ""), &GET.repeat(500)];
        let clients = unfinished.map(|text| {
            let mut connection = api.connect();
            send(&mut connection, text);
            connection
        });
        api.put("/entropy", json!({})).done();
        drop(clients);
        assert_eq!(api.get("/mmds").text, body_of(50_000));
    });
}

#[test]
fn a_connection_too_many_gets_503_until_another_closes_or_has_long_been_silent() {
    with_api(|api| {
        let mut connections = Vec::new();
        // On a slow machine, the first may be given up before the last is made.
        let fill = |connections: &mut Vec<_>| loop {
            let mut connection = api.connect();
            let _ = connection.get_mut().write_all(GET.as_bytes());
            match Answer::read(&mut connection).status {
                200 => connections.push(connection),
                status => break assert_eq!(status, 503),
            }
        };
        fill(&mut connections);
        assert!(connections.len() >= MAX_CONNECTIONS);
        connections.pop();
        exchange(connections.last_mut().unwrap(), GET).ok();
        api.raw(GET).ok();

        fill(&mut connections);
        jumpjack_tests::eventually("one gives way", || {
            (api.raw(GET).status == 200).then_some(())
        });
    });
}

#[test]
fn a_clients_text_comes_back_as_text() {
    with_api(|api| {
        let answer = api.put(
            "/boot-source",
            json!({"kernel_image_path": "caf\u{e9} \"}\r\nX: y"}),
        );
        assert_fault(&answer, "caf\u{e9}");
        assert_eq!(answer.header("X"), None);
    });
}
