//! How connections begin, carry requests and end.

use std::time::Duration;

use smoltcp::socket::tcp::State;
use smoltcp::wire::{TcpRepr, TcpSeqNumber};

use super::guest::{Guest, long_text};
use super::segment::{RAW_PORT, syn};
use crate::Port;
use crate::connection::IDLE_LIMIT;
use crate::http::MAX_REQUEST_BYTES;

const REQUEST: &str = "GET /latest/id HTTP/1.1\r\n\r\n";

/// The response to `text`, after which the service must have closed the connection.
fn last_response(text: &str) -> String {
    let mut guest = Guest::v1();
    let client = guest.connect();
    guest.write(client, text);
    let response = guest.read(client);
    assert_eq!(guest.socket(client).state(), State::CloseWait, "{text:?}");
    guest.socket(client).close();
    guest.settle();
    assert_eq!(guest.port.deadline(), None);
    response
}

#[test]
fn a_closed_connection_leaves_nothing_behind() {
    let mut guest = Guest::v1();
    guest.ask("GET /", &[]);
    assert_eq!(guest.port.deadline(), None);
    let counts = guest.service.take_counts();
    assert_eq!(
        [
            counts["connections_created"],
            counts["connections_destroyed"]
        ],
        [1, 1]
    );
}

#[test]
fn a_request_may_come_byte_by_byte() {
    let mut guest = Guest::v1();
    let client = guest.connect();
    for character in REQUEST.chars() {
        assert_eq!(guest.read(client), "");
        guest.write(client, &character.to_string());
    }
    assert!(guest.read(client).ends_with("i-1"));
}

#[test]
fn pipelined_requests_are_answered_in_order_after_the_client_has_stopped_sending() {
    let mut guest = Guest::v1();
    let client = guest.connect();
    let with_body = "GET /long HTTP/1.1\r\nContent-Length: 5\r\n\r\nhello";
    guest.write(client, &[with_body, REQUEST].concat().repeat(3));
    guest.socket(client).close();
    let responses = guest.read(client);
    let bodies: Vec<_> = responses
        .split("HTTP/1.1 200 OK")
        .filter_map(|response| Some(response.split_once("\r\n\r\n")?.1))
        .collect();
    assert_eq!(bodies, [&long_text(), "i-1"].repeat(3));
}

#[test]
fn the_service_closes_when_the_client_expects_it_to() {
    assert!(last_response("GET /latest/id HTTP/1.0\r\n\r\n").ends_with("i-1"));
    assert!(last_response("GET /latest/id HTTP/1.1\r\nConnection: Close\r\n\r\n").ends_with("i-1"));
}

#[test]
fn the_refusal_of_head_has_no_body() {
    assert!(last_response("HEAD / HTTP/1.0\r\n\r\n").ends_with("Allow: GET, PUT\r\n\r\n"));
}

#[test]
fn a_request_whose_end_cannot_be_found_ends_the_connection() {
    let endless = "x".repeat(MAX_REQUEST_BYTES + 1000);
    for text in [
        "\x16\x03\x01 not HTTP\r\n\r\n",
        "PUT / HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
        "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        &format!("GET /{endless}"),
        &format!("PUT / HTTP/1.1\r\nContent-Length: 4000000000\r\n\r\n{endless}"),
    ] {
        assert!(last_response(text).starts_with("HTTP/1.1 400 "), "{text:?}");
    }
}

#[test]
fn a_lost_response_is_sent_again_at_the_deadline() {
    let mut guest = Guest::v1();
    let established = guest.shake_hands(syn(RAW_PORT));
    guest.send_segment(&TcpRepr {
        payload: REQUEST.as_bytes(),
        ..established
    });
    let lost = guest.segments().pop().unwrap().into_inner();
    assert!(lost.ends_with(b"i-1"));
    guest.now += guest.port.delay_at(guest.now).unwrap();
    assert_eq!(guest.segments().pop().unwrap().into_inner(), lost);
}

#[test]
fn a_silent_connection_is_reset() {
    let mut guest = Guest::v1();
    let client = guest.connect();
    guest.write(client, "GET /never-finished");
    guest.wait(IDLE_LIMIT - Duration::from_secs(1));
    assert_eq!(guest.port.delay_at(guest.now), Some(Duration::from_secs(1)));
    guest.wait(Duration::from_secs(1));
    assert_eq!(guest.socket(client).state(), State::Closed);
    assert_eq!(guest.port.deadline(), None);
}

#[test]
fn a_connection_from_before_a_snapshot_is_reset() {
    let mut guest = Guest::v1();
    let client = guest.connect();
    guest.port = Port::new(guest.service.clone());
    guest.write(client, REQUEST);
    assert_eq!(guest.socket(client).state(), State::Closed);
}

#[test]
fn a_port_that_the_guest_uses_again_starts_a_new_connection() {
    let mut guest = Guest::v1();
    let established = guest.shake_hands(syn(RAW_PORT));
    guest.send_segment(&established);
    guest.send_segment(&syn(RAW_PORT));
    guest.segments();
    assert_eq!(guest.count("connections_destroyed"), 0);
    guest.shake_hands(TcpRepr {
        seq_number: TcpSeqNumber(77_000),
        ..syn(RAW_PORT)
    });
    assert_eq!(guest.count("connections_destroyed"), 1);
}
