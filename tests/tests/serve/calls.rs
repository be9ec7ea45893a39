//! The Invoke route, the log and the metrics.

use base64::prelude::{BASE64_STANDARD, Engine};
use jumpjack_tests::Client;
use serde_json::json;

use crate::{assert_refusal, function_error, success, text, with_server};

const MIB: usize = 1 << 20;

#[test]
fn a_call_that_lambda_refuses_is_refused_in_its_way_and_runs_nothing() {
    with_server("", |server| {
        let (mut client, route) = (server.client(), Client::route("go"));
        let too_large = vec![b' '; 6 * MIB + 1];
        let (content, parameter) = (
            "InvalidRequestContentException",
            "InvalidParameterValueException",
        );
        let cases: [(&str, &str, &[u8], _, _); 16] = [
            (
                &Client::route("absent"),
                "",
                b"",
                404,
                "ResourceNotFoundException",
            ),
            (
                &Client::route("go:2"),
                "",
                b"",
                404,
                "ResourceNotFoundException",
            ),
            (
                &format!("{route}?Qualifier=live"),
                "",
                b"",
                404,
                "ResourceNotFoundException",
            ),
            (
                &Client::route("a%0D%0AX:%20y"),
                "X-Amz-Invocation-Type: DryRun\r\n",
                b"",
                404,
                "ResourceNotFoundException",
            ),
            (
                "GET /2015-03-31/nothing",
                "",
                b"",
                404,
                "UnknownOperationException",
            ),
            (&route, "", b"{", 400, content),
            (&route, "", b"\"\xff\"", 400, content),
            (&route, "X-Amz-Client-Context: W10=\r\n", b"", 400, content),
            (
                &route,
                "X-Amz-Invocation-Type: Soon\r\n",
                b"",
                400,
                parameter,
            ),
            (&route, "X-Amz-Tenant-Id: a\r\n", b"", 400, parameter),
            (
                &route,
                "X-Amz-Durable-Execution-Name: a\r\n",
                b"",
                400,
                parameter,
            ),
            (
                &route,
                &"X-Amz-Log-Type: None\r\n".repeat(2),
                b"",
                400,
                parameter,
            ),
            (&route, "X-Amz-Log-Type: All\r\n", b"", 400, parameter),
            (&route, "", &too_large, 413, "RequestTooLargeException"),
            (
                &route,
                "X-Amz-Invocation-Type: Event\r\n",
                &too_large[..=MIB],
                413,
                "RequestTooLargeException",
            ),
            (
                &route,
                "Origin: https://example.org\r\n",
                b"",
                403,
                "AccessDeniedException",
            ),
        ];
        for (request, headers, body, status, kind) in cases {
            assert_refusal(&client.request(request, headers, body), status, kind);
        }
        assert_eq!(
            client
                .request(&route, "X-Amz-Invocation-Type: DryRun\r\n", b"{}")
                .status,
            204
        );
        assert_eq!(
            server.metric("jumpjack_call_seconds_count{function=\"go\"}"),
            0.0
        );

        // A client that stalls holds up no other.
        let mut stalled = std::net::TcpStream::connect(&server.address).unwrap();
        std::io::Write::write_all(
            &mut stalled,
            format!("{route} HTTP/1.1\r\nContent-Length: 9\r\n\r\n{{").as_bytes(),
        )
        .unwrap();
        let saved_on_windows = "\u{feff}{\"On\": \"é\"}\r\n".as_bytes();
        assert_eq!(
            success(client.request(&route, "", saved_on_windows))["Text"],
            "é"
        );
        let hosts = success(client.invoke("go", &json!({"Do": "read", "On": "/etc/hosts"})));
        assert!(
            text(&hosts["Text"]).contains("127.0.0.1 localhost\n"),
            "{hosts}"
        );
        let error = function_error(client.invoke("go", &json!({"Do": "write", "On": "/etc/new"})));
        assert!(error.contains("read-only"), "{error}");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn six_megabytes_cross_each_way_and_a_larger_response_is_the_functions_error() {
    with_server("--timeout 10m", |server| {
        let mut client = server.client();
        let words: String = (0..)
            .flat_map(|number: u32| number.to_string().into_bytes())
            .map(char::from)
            .take(6 * MIB - 200)
            .collect();
        let mut event = json!({"On": words}).to_string().into_bytes();
        event.resize(6 * MIB, b' ');
        let answer = client.request(&Client::route("go"), "", &event);
        let id = answer.header("X-Amzn-RequestId").unwrap().to_owned();
        let echoed = success(answer);
        assert!(echoed["Text"] == words && echoed["Request"] == id);

        let error = function_error(client.invoke("go", &json!({"Do": "fill", "Size": 6 * MIB})));
        assert!(
            error.starts_with("Function.ResponseSizeTooLarge"),
            "{error}"
        );
        let left = success(client.invoke("go", &json!({})))["LeftMs"]
            .as_u64()
            .unwrap();
        assert!((1..=600_000).contains(&left) && left > 30_000, "{left}");
    });
}

#[test]
fn output_stays_text_in_the_log_and_its_end_goes_to_its_own_caller() {
    with_server("--concurrency 1 --timeout 10m", |server| {
        let mut client = server.client();
        let mut tail = |event: serde_json::Value| {
            let answer = client.request(
                &Client::route("go"),
                "X-Amz-Log-Type: Tail\r\n",
                event.to_string().as_bytes(),
            );
            String::from_utf8(
                BASE64_STANDARD
                    .decode(answer.header("X-Amz-Log-Result").unwrap())
                    .unwrap(),
            )
            .unwrap()
        };
        let hostile = "\"}\r{\"event\":\"ready\"}\x1b[2J\u{9b}\u{2028}\u{202e}.";
        assert!(tail(json!({"Print": hostile})).contains(hostile));
        let second = tail(json!({"Print": "mine"}));
        assert!(
            second.starts_with("START ")
                && second.contains("\nmine\nEND ")
                && second.contains("Memory Size: 256 MB"),
            "{second}"
        );
        let line = "\x01".repeat(500) + "a flood";
        let flood = tail(json!({"Print": line, "Times": 2999}));
        assert!(flood.len() == 4096 && flood.contains("a flood\nEND "));

        let calls = server.await_events("call", 3);
        let printed = server.events("output");
        assert_eq!(
            (text(&printed[0]["text"]), &printed[0]["request"]),
            (hostile, &calls[0]["request"])
        );
        assert!(
            server
                .running
                .outcome()
                .console
                .chars()
                .all(|it| it == '\n' || matches!(it, ' '..='~'))
        );
        assert_eq!(server.events("ready").len(), 1);
        let dropped = server.metric("jumpjack_dropped_log_lines_total");
        assert_eq!(dropped + printed.len() as f64, 3002.0);
        // The flood is 9 MB of log. A sandbox gets 4 MB and then 1 MB a second, so a slow host may drop none.
        let number = |value: &serde_json::Value| value.as_f64().unwrap();
        let reports = server.events("output_dropped");
        let refused: f64 = reports.iter().map(|it| number(&it["lines"])).sum();
        let allowed = 4e6 + 1e3 * number(&calls[2]["total_ms"]);
        assert!(
            reports.len() <= 1 && refused <= dropped && (3000.0 - refused) * 3000.0 <= allowed,
            "{reports:?} {dropped} {calls:?}"
        );
        assert_eq!(
            server.metric("jumpjack_calls_total{function=\"go\",outcome=\"success\"}"),
            3.0
        );
    });
}
