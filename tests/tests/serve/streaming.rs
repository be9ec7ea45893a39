//! `InvokeWithResponseStream` under clients that are early, slow or gone. boto3 reads it in `sdk`.

use std::io::{Read, Write};
use std::net::TcpStream;

use jumpjack_tests::{PATIENCE, Server, status_field};
use serde_json::{Value, json};

use crate::{success, with_server};

fn begin(server: &Server, event: &Value) -> TcpStream {
    let (mut stream, event) = (
        TcpStream::connect(&server.address).unwrap(),
        event.to_string(),
    );
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = "POST /2021-11-15/functions/go/response-streaming-invocations HTTP/1.1\r\nHost: localhost\r\nConnection: close";
    write!(
        stream,
        "{head}\r\nContent-Length: {}\r\n\r\n{event}",
        event.len()
    )
    .unwrap();
    stream
}

/// The bytes so far, once they have `words`.
fn read_until(stream: &mut TcpStream, words: &str) -> String {
    let (mut text, mut piece) = (String::new(), [0; 4096]);
    while !text.contains(words) {
        let length = stream.read(&mut piece).unwrap();
        assert!(length > 0, "it ended with {text}");
        text += &String::from_utf8_lossy(&piece[..length]);
    }
    text
}

#[test]
fn the_first_bytes_come_before_the_handler_ends_and_a_crash_ends_the_stream() {
    with_server("--timeout 10m", |server| {
        let mut stream = begin(server, &json!({"Do": "stream", "SleepMs": 86_400_000}));
        assert!(!read_until(&mut stream, "first\n").contains("InvokeComplete"));
        let monitor = server.events("sandbox_ready")[0]["pid"].as_i64().unwrap();
        let monitor = rustix::process::Pid::from_raw(monitor.try_into().unwrap()).unwrap();
        rustix::process::kill_process(monitor, rustix::process::Signal::KILL).unwrap();
        read_until(&mut stream, r#""ErrorCode":"Sandbox.Failure""#);
    });
}

#[test]
fn a_client_that_does_not_read_holds_the_function_back_and_one_that_hangs_up_does_not() {
    with_server("--concurrency 1 --timeout 10m", |server| {
        let pid = server.running.child.id();
        let kib = || {
            status_field(pid, "RssAnon")
                .trim_end_matches(" kB")
                .parse::<u32>()
                .unwrap()
        };
        let before = kib();
        let mut stream = begin(server, &json!({"Do": "stream", "Size": 40 << 20}));
        read_until(&mut stream, "first\n");
        // The guest has come to rest once its monitor takes next to no time.
        let cpu = || server.metric("jumpjack_cpu_seconds_total{function=\"go\"}");
        jumpjack_tests::eventually("the function is held back", || {
            let before = cpu();
            std::thread::sleep(std::time::Duration::from_secs(2));
            (cpu() - before < 0.5).then_some(())
        });
        assert!(server.events("call").is_empty());
        assert!(kib() < before + (8 << 10), "{before} {}", kib());

        drop(stream);
        assert_eq!(server.await_events("call", 1)[0]["outcome"], "success");
        success(server.client().invoke("go", &json!({})));
        assert_eq!(server.events("sandbox_ready").len(), 1);
    });
}
