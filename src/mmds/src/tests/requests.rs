//! What each request is answered with.

use std::time::Duration;

use serde_json::json;

use super::guest::{Guest, long_text};
use crate::Version;

const JSON: &str = "Accept: application/json";
const ASK_TOKEN: &str = "PUT /latest/api/token";

fn ok(body: &str) -> (u16, String) {
    (200, body.to_owned())
}

/// The header line that carries a new token, which is good for a minute.
fn token(guest: &mut Guest) -> String {
    let (status, token) = guest.ask(ASK_TOKEN, &["x-metadata-token-ttl-seconds: 60"]);
    assert_eq!(status, 200);
    format!("X-metadata-token: {token}")
}

#[test]
fn text_is_a_bare_string_or_a_list_of_keys() {
    let mut guest = Guest::v1();
    assert_eq!(guest.ask("GET /latest/id", &[]), ok("i-1"));
    assert_eq!(
        guest.ask("GET /latest", &["Accept: */*"]),
        ok("id\nkeys/\nports")
    );
    assert_eq!(guest.ask("GET /", &[]), ok("latest/\nlong"));
    assert_eq!(guest.ask("GET /latest/ports", &[]).0, 501);
}

#[test]
fn json_is_given_on_request() {
    let mut guest = Guest::v1();
    let client = guest.connect();
    let response = guest.ask_on(client, "GET /latest/ports", &[JSON]);
    assert!(response.contains("\r\nContent-Type: application/json\r\n"));
    assert!(response.ends_with("\r\n\r\n[80,\"ssh\"]"));
}

#[test]
fn imds_compat_gives_text_whatever_is_asked_for() {
    assert_eq!(
        Guest::new(Version::V1, true).ask("GET /latest/id", &[JSON]),
        ok("i-1")
    );
}

#[test]
fn a_path_is_a_json_pointer_with_loose_slashes() {
    let mut guest = Guest::v1();
    assert_eq!(guest.ask("GET //latest///id/", &[]), ok("i-1"));
    assert_eq!(
        guest.ask("GET http://169.254.77.2/latest/id", &[]),
        ok("i-1")
    );
    assert_eq!(guest.ask("GET /latest/keys/a~1b", &[]), ok("slash"));
    assert_eq!(guest.ask("GET /latest/ports/1", &[]), ok("ssh"));
    assert_eq!(guest.ask("GET /latest/id/more", &[]).0, 404);
}

#[test]
fn a_response_larger_than_every_buffer_arrives_whole() {
    assert_eq!(Guest::v1().ask("GET /long", &[]), ok(&long_text()));
}

#[test]
fn a_change_of_the_store_is_seen_at_once() {
    let mut guest = Guest::v1();
    guest
        .store
        .lock()
        .unwrap()
        .patch(json!({"latest": {"id": "i-2"}}))
        .unwrap();
    assert_eq!(guest.ask("GET /latest/id", &[]), ok("i-2"));
}

#[test]
fn the_guest_cannot_write() {
    let mut guest = Guest::v1();
    assert_eq!(guest.ask("PUT /latest/id", &[]).0, 404);
    let client = guest.connect();
    for line in ["POST /", "PATCH /latest", "DELETE /latest"] {
        let response = guest.ask_on(client, line, &[]);
        assert!(
            response.starts_with("HTTP/1.1 405 ") && response.contains("\r\nAllow: GET, PUT\r\n")
        );
    }
}

#[test]
fn v2_reads_only_with_a_token_under_either_name() {
    let mut guest = Guest::new(Version::V2, false);
    assert_eq!(guest.ask("GET /latest/id", &[]).0, 401);
    assert_eq!(
        guest.ask("GET /absent", &["X-metadata-token: guess"]).0,
        401
    );
    let token = token(&mut guest);
    for header in [&token, &token.replace("X-", "x-AWS-ec2-")] {
        assert_eq!(guest.ask("GET /latest/id", &[header]), ok("i-1"));
    }
}

#[test]
fn v1_only_counts_missing_and_bad_tokens() {
    let mut guest = Guest::v1();
    let token = token(&mut guest);
    for header in [&token, "Host: a", "Host: b", "X-metadata-token: guess"] {
        assert_eq!(guest.ask("GET /latest/id", &[header]), ok("i-1"));
    }
    let counts = guest.service.take_counts();
    assert_eq!((counts["rx_no_token"], counts["rx_invalid_token"]), (2, 1));
}

#[test]
fn a_token_ends_with_its_lifetime() {
    let mut guest = Guest::new(Version::V2, false);
    let token = token(&mut guest);
    guest.wait(Duration::from_secs(59));
    assert_eq!(guest.ask("GET /", &[&token]).0, 200);
    guest.wait(Duration::from_secs(1));
    assert_eq!(guest.ask("GET /", &[&token]).0, 401);
}

#[test]
fn a_token_is_worthless_in_another_vm() {
    let token = token(&mut Guest::new(Version::V2, false));
    assert_eq!(
        Guest::new(Version::V2, false).ask("GET /", &[&token]).0,
        401
    );
}

#[test]
fn the_lifetime_is_echoed_under_the_name_that_asked_for_it() {
    let mut guest = Guest::v1();
    let client = guest.connect();
    for header in [
        "X-metadata-token-ttl-seconds: 1",
        "X-aws-ec2-metadata-token-ttl-seconds: 21600",
    ] {
        assert!(
            guest
                .ask_on(client, ASK_TOKEN, &[header])
                .contains(&format!("\r\n{header}\r\n"))
        );
    }
}

#[test]
fn a_bad_lifetime_gets_no_token() {
    let mut guest = Guest::v1();
    assert_eq!(guest.ask(ASK_TOKEN, &[]).0, 400);
    for seconds in ["0", "21601", "-1", "", "soon", "4294967297"] {
        let header = format!("X-metadata-token-ttl-seconds: {seconds}");
        assert_eq!(guest.ask(ASK_TOKEN, &[&header]).0, 400, "{header}");
    }
}

#[test]
fn a_forwarded_request_gets_no_token() {
    let headers = [
        "X-metadata-token-ttl-seconds: 60",
        "x-forwarded-for: 192.0.2.99",
    ];
    assert_eq!(Guest::v1().ask(ASK_TOKEN, &headers).0, 400);
}
