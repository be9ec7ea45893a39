//! An `Event` that got its 202 runs at least once.

use std::fs;
use std::io::{BufReader, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use jumpjack_tests::{
    Answer, Client, Server, Stage, checkout, eventually, names_in, output_of, with_kvm,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{assert_refusal, go_function, go_server, shell, success, text};

const EVENT: &str = "X-Amz-Invocation-Type: Event\r\n";

/// Gives its request's id.
#[track_caller]
fn send(server: &Server, event: &Value) -> String {
    let answer =
        (server.client()).request(&Client::route("go"), EVENT, event.to_string().as_bytes());
    assert_eq!(answer.status, 202, "{answer:?}");
    answer.header("X-Amzn-RequestId").unwrap().into()
}

fn gauge(server: &Server, name: &str) -> f64 {
    server.metric(&format!("jumpjack_{name}{{function=\"go\"}}"))
}

fn await_all_settled(server: &Server) {
    eventually("no event is pending", || {
        (gauge(server, "pending_events") == 0.0).then_some(())
    });
}

/// Leaves two events behind a call that never ends, and has the next server run them.
fn survive(stage: &Stage, signal: Signal, flags: &str) {
    let flags = format!("--concurrency 1 --timeout 10m {flags}");
    let mut first = go_server(stage, &flags);
    let mut client = first.client();
    client.send(
        &Client::route("go"),
        "",
        br#"{"Print": "busy", "SleepMs": 1000000}"#,
    );
    first.await_events("output", 1);
    // More than would end an ordinary session on the emulated host.
    for _ in 0..4 {
        first.signal(Signal::HUP);
        assert_eq!(first.client().request("GET /health", "", b"").status, 200);
    }
    assert_eq!(
        first.client().request("GET /dead-letters/go", "", b"").ok()["count"],
        0
    );
    if rustix::process::geteuid().is_root() {
        let mut stranger = Command::new("curl");
        stranger
            .args(["-sq", "--noproxy", "*"])
            .uid(65534)
            .current_dir("/");
        let said = output_of(stranger.arg(format!("{}/dead-letters/go", first.address)));
        assert!(said.contains("own user"), "{said}");
    }
    let ids = ["one", "two"].map(|word| send(&first, &json!({"Print": word})));
    first.signal(signal);
    first.running.until(|_| false);

    // It has another port, and finds them by the function's name and image.
    let mut second = go_server(stage, &flags);
    let printed = second.await_events("output", 2);
    let printed: Vec<_> = (printed.iter())
        .map(|it| (text(&it["text"]), text(&it["request"])))
        .collect();
    assert_eq!(printed, [("one", &*ids[0]), ("two", &*ids[1])]);
    second.stop();
    assert_eq!(second.events("stopped")[0]["pending_events"], 0);
    assert_eq!(names_in(stage.local("lasting/jumpjack/events")).len(), 1);
}

/// Not under `with_kvm`, so that the server falls back by itself where it must.
#[test]
fn events_survive_a_kill() {
    Stage::here(|stage| {
        go_function(stage);
        survive(stage, Signal::KILL, "");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn events_survive_the_end_of_a_drain() {
    Stage::here(|stage| {
        go_function(stage);
        survive(stage, Signal::TERM, "--drain-timeout 1");
    });
}

/// The stored file has one pending event and one dead letter. Never make it again: a new format gets
/// a file of its own.
#[test]
fn a_failure_runs_three_times_and_is_kept_beside_those_of_format_1() {
    let set_up = |stage: &Stage| {
        go_function(stage);
        let stored = checkout().join("tests/tests/serve/events-format-1.sqlite.gz");
        let adopt = "import os, sqlite3; it = sqlite3.connect('events.sqlite'); \
                     it.execute('UPDATE functions SET image = ?', [os.path.abspath('go')]); it.commit(); it.close()";
        shell(
            stage,
            &format!("gzip -dc {stored:?} >events.sqlite; python3 -c \"{adopt}\""),
        );
    };
    with_kvm(set_up, |stage| {
        let folder = stage.local("lasting/jumpjack/events");
        fs::create_dir_all(folder.join("old")).unwrap();
        fs::copy(
            stage.path("events.sqlite"),
            folder.join("old/events.sqlite"),
        )
        .unwrap();
        let flags = "--timeout 10m --retry-delay 100ms";
        let mut server = go_server(stage, flags);
        assert_eq!(server.await_events("output", 1)[0]["text"], "stored");
        await_all_settled(&server);

        // What is stored must outlive the loss of its folder too.
        fs::remove_dir_all(&folder).unwrap();
        let event = json!({"Do": "fail"});
        let id = send(&server, &event);
        server.await_events("dead_letter", 1);
        let calls = server
            .events("call")
            .into_iter()
            .filter(|it| it["request"] == id);
        assert!(calls.map(|it| it["attempt"].clone()).eq([1, 2, 3]));
        assert_eq!(
            [
                gauge(&server, "dead_letters"),
                gauge(&server, "pending_events")
            ],
            [2.0, 0.0]
        );
        server.stop();

        let server = go_server(stage, flags);
        let mut client = server.client();
        let page = client.request("GET /dead-letters/go", "", b"").ok();
        let [stored, ours] = &page["dead_letters"].as_array().unwrap()[..] else {
            panic!("{page}");
        };
        assert!(
            text(&stored["event"]).contains("fail") && stored["attempts"] == 3,
            "{page}"
        );
        assert_eq!(
            (text(&ours["request"]), text(&ours["event"])),
            (&*id, &*event.to_string())
        );
        assert!(
            text(&ours["error"]).contains("as asked") && page["count"] == 2,
            "{page}"
        );
        let delete = format!("DELETE /dead-letters/go/{id}");
        assert_eq!(client.request(&delete, "", b"").status, 204);
        assert_refusal(
            &client.request(&delete, "", b""),
            404,
            "ResourceNotFoundException",
        );
        assert_eq!(gauge(&server, "dead_letters"), 1.0);

        let mut rebound = TcpStream::connect(&server.address).unwrap();
        write!(
            rebound,
            "GET /dead-letters/go HTTP/1.1\r\nHost: example.org\r\n\r\n"
        )
        .unwrap();
        assert_refusal(
            &Answer::read(&mut BufReader::new(rebound)),
            403,
            "AccessDeniedException",
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_server_with_no_place_for_events_refuses_them_and_serves_the_rest() {
    with_kvm(go_function, |stage| {
        fs::write(stage.local("lasting"), "").unwrap();
        let mut server = go_server(stage, "--timeout 10m");
        let answer = server.client().request(&Client::route("go"), EVENT, b"{}");
        assert_refusal(&answer, 500, "ServiceException");
        success(server.client().invoke("go", &json!({})));
        assert!(server.running.outcome().log.contains("XDG_STATE_HOME"));
    });
}
