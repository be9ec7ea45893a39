//! The state through kills, updates, exports and imports.

use base64::prelude::{BASE64_STANDARD, Engine};
use jumpjack_tests::{Client, Server, Stage, checkout, eventually, shell};
use rustix::process::Signal;
use serde_json::json;

use super::{add, call, configure, export, start, with_ledger};
use crate::{BEARER, TOKEN, assert_refusal, function_error, success, text};

fn reload(stage: &Stage, server: &mut Server, settings: &str) -> bool {
    let count = server.events("reloaded").len();
    configure(stage, settings);
    server.signal(Signal::HUP);
    server.await_events("reloaded", count + 1)[count]["failed"] == json!([])
}

#[test]
fn the_state_outlasts_a_kill_and_new_code_and_goes_out_and_in_as_a_tar() {
    with_ledger("epoch = '1h'\nstate = '1M'", |stage, server| {
        assert_eq!(add(&server, 1), 1);
        assert_eq!(export(stage, &server), "count\n");
        // All replicas are told the same, and the caller cannot choose the random bytes.
        let context = BASE64_STANDARD.encode(r#"{"custom": {"mine": "kept", "jumpjack-random": "chosen"}, "Custom": {"jumpjack-time-ms": "chosen"}}"#);
        let told = server.client().request(
            &Client::route("ledger"),
            &format!("X-Amz-Client-Context: {context}\r\n"),
            br#"{"add": 2, "do": "told"}"#,
        );
        let told = text(&success(told)["Text"]).to_owned();
        assert!(
            ["mine:kept", "jumpjack-random:", "jumpjack-time-ms:1"]
                .iter()
                .all(|it| told.contains(it))
                && !told.contains("chosen"),
            "{told}"
        );
        assert!(
            text(&success(call(&server, json!({"do": "fill", "size": 1 << 20})))["Text"])
                .contains("no space left")
        );

        drop(server);
        let mut server = start(stage);
        assert_eq!(add(&server, 4), 7);
        assert!(
            server
                .await_events("replica_joined", 3)
                .iter()
                .all(|it| it["replayed"].as_u64() >= Some(2))
        );
        assert!(reload(
            stage,
            &mut server,
            "epoch = '1h'\nenv.VERSION = '2'"
        ));
        assert_eq!(
            success(call(&server, json!({"add": 1}))),
            json!({"Count": 8, "Version": "2", "Text": ""})
        );

        let put = |tar: &str| {
            server.client().request(
                "PUT /state/ledger",
                "",
                &std::fs::read(stage.path(tar)).unwrap(),
            )
        };
        shell(
            stage,
            "mkdir -p new/d; echo 40 >new/count; seq 99999 >new/d/file; ln -s d/file new/link; tar -C new -czf new.tgz .",
        );
        assert_refusal(&put("serve.toml"), 400, "InvalidRequestContentException");
        assert_eq!(put("new.tgz").status, 204);
        assert_eq!(
            (add(&server, 2), export(stage, &server)),
            (42, "count\nd\nd/file\nlink\n".into())
        );
        shell(
            stage,
            "mkdir out; tar -C out -xf state.tar; printf 42 >new/count; diff -r --no-dereference new out",
        );
        assert!(server.events("replica_alarm").is_empty());
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn no_kill_loses_an_answered_call_or_runs_an_event_twice() {
    with_ledger("epoch = '3s'\nqueue = 500", |stage, mut server| {
        let mut accepted = 0;
        for round in 0..5 {
            for _ in 0..20 + 7 * round {
                let event = server.client().request(
                    &Client::route("ledger"),
                    "X-Amz-Invocation-Type: Event\r\n",
                    br#"{"add": 1000}"#,
                );
                assert_eq!(event.status, 202);
                accepted += 1000;
            }
            assert_eq!(add(&server, 1) % 1000, round + 1);
            for _ in 0..20 {
                server.client().request(
                    &Client::route("ledger"),
                    "X-Amz-Invocation-Type: Event\r\n",
                    br#"{"add": 1000}"#,
                );
                accepted += 1000;
            }
            drop(server);
            server = start(stage);
        }
        eventually("all events have run", || {
            (server.metric("jumpjack_pending_events{function=\"ledger\"}") == 0.0).then_some(())
        });
        assert_eq!(add(&server, 0), accepted + 5);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_state_that_is_not_deterministic_stops_calls_until_new_code_agrees() {
    with_ledger("epoch = '1h'", |stage, mut server| {
        assert_eq!(add(&server, 1), 1);
        export(stage, &server);
        assert!(
            function_error(call(&server, json!({"add": 9, "do": "panic"}))).contains("as asked")
        );
        assert_eq!(
            success(call(&server, json!({"add": 1, "do": "scribble"})))["Count"],
            2
        );
        let place = "no 2 replicas agree on the state: they first differ at byte ";
        let refusal = server.client().request("GET /state/ledger", "", b"");
        assert!(
            refusal.status == 409 && refusal.text.contains(place),
            "{refusal:?}"
        );
        let error = function_error(call(&server, json!({"add": 1})));
        assert!(
            error.contains(place) && error.ends_with("of /state/scribble"),
            "{error}"
        );
        assert_eq!(
            server
                .client()
                .request("GET /state/ledger?at=checkpoint", "", b"")
                .status,
            200
        );

        assert!(!reload(
            stage,
            &mut server,
            "epoch = '1h'\nenv.FAIL_AT_START = '1'"
        ));
        // Its answers must be the logged ones, so this code cannot take the log over.
        assert!(reload(
            stage,
            &mut server,
            "epoch = '1h'\nenv.VERSION = '2'"
        ));
        assert!(
            function_error(call(&server, json!({"add": 1}))).contains("answers the earlier call")
        );
        assert!(reload(stage, &mut server, "epoch = '1h'\nenv.MENDED = '1'"));
        assert_eq!(add(&server, 1), 3);
        // A streamed call gets the agreed answer in one piece.
        let url = format!(
            "http://{}/2021-11-15/functions/ledger/response-streaming-invocations",
            server.address
        );
        shell(
            stage,
            &format!(
                "curl -sSf --noproxy '*' -d '{{}}' {url} -o events; grep -a '\"Count\":3' events >&2; grep -aq InvokeComplete events"
            ),
        );
    });
}

/// The archive has a store after a kill: a checkpoint at 5, and a logged call that adds 2.
/// Never make it again: a new format gets an archive of its own.
#[test]
fn a_state_of_format_1_opens_whole() {
    jumpjack_tests::with_kvm(jumpjack_tests::ledger_function, |stage| {
        let (archive, store) = (
            checkout().join("tests/tests/serve/replicas/format-1.tar.gz"),
            stage.local("lasting/jumpjack/functions/kept"),
        );
        shell(
            stage,
            &format!(
                "mkdir -p {0}; tar -C {0} -xf {1}",
                store.display(),
                archive.display()
            ),
        );
        configure(stage, "");
        shell(stage, "sed -i '1i store = \"kept\"' serve.toml");
        let server = start(stage);
        assert_eq!(
            (add(&server, 0), export(stage, &server)),
            (7, "count\nd\nd/link\n".into())
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn neither_a_full_state_with_holes_nor_a_runtime_that_exits_after_a_call_stops_the_function() {
    with_ledger("epoch = '1h'\nstate = '16M'", |stage, mut server| {
        success(call(
            &server,
            json!({"add": 1, "do": "holes", "size": (16 << 20) - 4096}),
        ));
        assert_eq!(export(stage, &server), "count\nholes\nshort\n");
        // No room is left, as on a replica that is restored.
        assert!(
            text(&success(call(&server, json!({"do": "fill", "size": 1})))["Text"])
                .contains("no space left")
        );
        assert_eq!(
            success(call(&server, json!({"add": 1, "do": "doom", "size": 300})))["Count"],
            2
        );
        // A replica is frozen between calls, so the exit comes while the state is being read.
        jumpjack_tests::eventually("all three have exited", || {
            assert_eq!(export(stage, &server), "count\nholes\nshort\n");
            (server.events("replica_alarm").len() >= 3).then_some(())
        });
        super::replicas(&mut server);
        assert_eq!(add(&server, 0), 2);
    });
}

/// The first replicas die at the sixth call after it and later ones at the second, as of a timer in a slower replay.
#[test]
#[ignore = "scripts/test --long runs it"]
fn a_call_whose_crash_comes_sooner_in_a_replay_costs_no_write() {
    with_ledger("epoch = '1h'", |stage, mut server| {
        let all = super::replicas(&mut server);
        let secrets = all.map(|it| it.1).concat();
        success(call(
            &server,
            json!({"add": 1, "secrets": secrets, "hit": "long fuse", "miss": "short fuse"}),
        ));
        for count in 2..=6 {
            assert_eq!(add(&server, 1), count);
        }
        assert!(
            function_error(call(&server, json!({"add": 100}))).starts_with("Runtime.ExitError")
        );
        // An export waits for the whole log.
        assert_eq!(export(stage, &server), "count\n");
        assert_eq!(shell(stage, "tar -xOf state.tar count"), "6");
        let checkpoints = server.events("checkpoint");
        assert_eq!(
            checkpoints
                .iter()
                .map(|it| &it["calls"])
                .take(2)
                .collect::<Vec<_>>(),
            [2, 4]
        );
        assert_eq!(add(&server, 1), 7);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn the_log_keeps_its_limit_while_the_server_drains() {
    with_ledger("epoch = '1h'\ntimeout = '5m'", |_, mut server| {
        let (nap, large) = (
            json!({"do": "nap", "size": 20_000}).to_string(),
            format!("{{}}{}", " ".repeat(6_000_000)),
        );
        let clients = [&nap, &large, &large, &large, &large].map(|event| {
            let mut client = server.client();
            client.send(&Client::route("ledger"), "", event.as_bytes());
            client
        });
        let queued = || server.metric("jumpjack_queued_calls{function=\"ledger\"}");
        eventually("four wait", || (queued() == 4.0).then_some(()));
        server.signal(Signal::TERM);
        clients
            .into_iter()
            .for_each(|mut it| drop(success(it.answer())));
        let checkpoints = server.await_events("checkpoint", 2);
        assert_eq!([&checkpoints[0]["calls"], &checkpoints[1]["calls"]], [4, 1]);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn with_credentials_only_a_named_deployer_gets_at_the_state() {
    let auth = format!("[auth]\ntokens = ['{TOKEN}']");
    with_ledger(&auth, |stage, mut server| {
        for (deployers, status) in [
            ("", 403),
            ("deployers = []", 403),
            (&*format!("deployers = ['{TOKEN}']"), 200),
        ] {
            assert!(reload(stage, &mut server, &format!("{auth}\n{deployers}")));
            assert_eq!(
                server.client().request("GET /state/ledger", "", b"").status,
                403
            );
            assert_eq!(
                server
                    .client()
                    .request("GET /state/ledger", BEARER, b"")
                    .status,
                status
            );
            assert_eq!(
                server
                    .client()
                    .request("PUT /state/ledger", BEARER, b"")
                    .status,
                status.max(400)
            );
        }
    });
}
