//! Rotation under load, and overload. The pool's own tests have the cases that need exact times.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};

use jumpjack_tests::{Client, Server};
use serde_json::{Value, json};

use crate::{assert_refusal, success, text, with_parallel_server, with_server};

fn distinct(values: &[Value], field: &str) -> usize {
    values
        .iter()
        .map(|it| text(&it[field]))
        .collect::<HashSet<_>>()
        .len()
}

/// Keeps three clients calling until so many sandboxes have ended. Each call must run once, and get its own answer.
fn under_load(server: &mut Server, ends: usize) -> Vec<Value> {
    let is_over = &AtomicBool::new(false);
    let calling = |(mut client, number): (Client, u32)| {
        let calls = (0..)
            .take_while(|_| !is_over.load(Ordering::Relaxed))
            .map(|count: u32| {
                let nonce = format!("{number}-{count}");
                let answer = success(
                    client.invoke("go", &json!({"Print": nonce, "On": nonce, "SleepMs": 200})),
                );
                assert_eq!(answer["Text"], nonce);
                answer
            });
        calls.collect::<Vec<_>>()
    };
    let answers: Vec<_> = std::thread::scope(|scope| {
        let clients = [0, 1, 2].map(|number| (server.client(), number));
        let threads = clients.map(|client| scope.spawn(move || calling(client)));
        server.await_events("sandbox_ended", ends);
        is_over.store(true, Ordering::Relaxed);
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    server.stop();
    let (printed, calls, ready) = (
        server.events("output"),
        server.events("call"),
        server.events("sandbox_ready"),
    );
    assert_eq!(
        [
            printed.len(),
            distinct(&printed, "text"),
            calls.len(),
            distinct(&calls, "request")
        ],
        [answers.len(); 4]
    );
    assert!(
        ready.len() >= ends && distinct(&ready, "fingerprint") == ready.len(),
        "{ready:?}"
    );
    answers
}

#[test]
fn steady_load_through_rotations_by_age_loses_no_call_and_repeats_no_layout() {
    with_parallel_server(
        "--warm 2 --concurrency 2 --max-age 15s --timeout 10m",
        |server| {
            let answers = under_load(server, 4);
            assert!(distinct(&answers, "Process") >= 3);
            let ended = server.events("sandbox_ended");
            assert!(
                ended[..4].iter().all(|it| it["reason"] == "age"),
                "{ended:?}"
            );
        },
    );
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn with_one_call_for_each_sandbox_every_call_has_a_new_layout() {
    with_parallel_server(
        "--warm 2 --concurrency 2 --max-calls 1 --timeout 10m",
        |server| {
            let answers = under_load(server, 8);
            assert_eq!(distinct(&answers, "Process"), answers.len());
        },
    );
}

#[test]
fn a_full_queue_gives_429_and_a_caller_that_has_left_makes_room() {
    with_server(
        "--warm 0 --concurrency 1 --queue 1 --timeout 10m --idle-timeout 1s",
        |server| {
            assert_eq!(
                server.await_events("sandbox_ended", 1)[0]["reason"],
                "trial"
            );
            let (route, [mut first, mut second, mut third]) =
                (Client::route("go"), [(); 3].map(|()| server.client()));
            first.send(&route, "", br#"{"Print": "first", "SleepMs": 1000000}"#);
            server.await_events("output", 1);
            second.send(&route, "", br#"{"Print": "second"}"#);
            let is_queued = || server.metric("jumpjack_queued_calls{function=\"go\"}") == 1.0;
            jumpjack_tests::eventually("it is queued", || is_queued().then_some(()));
            let mut event = || {
                third.request(
                    &route,
                    "X-Amz-Invocation-Type: Event\r\n",
                    br#"{"Print": "third"}"#,
                )
            };
            let refused = event();
            assert_refusal(&refused, 429, "TooManyRequestsException");
            assert!(
                refused.header("Retry-After").is_some() && refused.json()["Reason"].is_string()
            );
            assert_eq!(
                server.metric("jumpjack_calls_total{function=\"go\",outcome=\"throttled\"}"),
                1.0
            );

            drop(second);
            jumpjack_tests::eventually("there is room", || (event().status == 202).then_some(()));
            let monitor = rustix::process::Pid::from_raw(crate::last_monitor(server).cast_signed());
            rustix::process::kill_process(monitor.unwrap(), rustix::process::Signal::KILL).unwrap();
            assert_eq!(server.await_events("output", 2)[1]["text"], "third");
            assert_eq!(server.await_events("sandbox_ended", 3)[2]["reason"], "idle");
        },
    );
}
