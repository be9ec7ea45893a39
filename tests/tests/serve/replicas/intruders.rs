//! Intruders that know one replica's secret, and two.

use jumpjack_tests::{Answer, Server};
use serde_json::json;

use super::{add, call, export, replicas, with_ledger};
use crate::{function_error, success};

/// Adds 1, and does `hit` on those of the `replicas` and `miss` on the others.
fn exploit(
    server: &Server,
    replicas: &[(serde_json::Value, String)],
    hit: &str,
    miss: &str,
) -> Answer {
    let secrets: String = replicas.iter().map(|it| &*it.1).collect();
    call(
        server,
        json!({"add": 1, "secrets": secrets, "hit": hit, "miss": miss}),
    )
}

/// The alarm must name `sandbox`.
#[track_caller]
fn assert_alarm(server: &mut Server, number: usize, sandbox: &serde_json::Value, alarm: &str) {
    let line = server
        .await_events("replica_alarm", number)
        .remove(number - 1);
    assert!(
        line["sandbox"] == *sandbox && line["alarm"] == alarm,
        "{line}"
    );
}

#[test]
fn a_liar_and_a_forger_are_outvoted_the_others_crash_costs_no_state_and_two_liars_win() {
    with_ledger("epoch = '1h'", |stage, mut server| {
        let first = replicas(&mut server);
        assert_eq!(add(&server, 10), 10);
        assert_eq!(
            success(exploit(&server, &first[..1], "lie", ""))["Count"],
            11
        );
        assert_alarm(&mut server, 1, &first[0].0, "answer");

        let second = replicas(&mut server);
        assert_eq!(
            success(exploit(&server, &second[2..], "forge", ""))["Count"],
            12
        );
        assert_eq!(export(stage, &server), "count\n");
        assert_alarm(&mut server, 2, &second[2].0, "state");
        for alarm in ["answer", "state"] {
            assert_eq!(
                server.metric(&format!(
                    "jumpjack_replica_alarms_total{{function=\"ledger\",alarm=\"{alarm}\"}}"
                )),
                1.0
            );
        }

        // As with a real exploit, the layouts that it was not made for crash.
        let third = replicas(&mut server);
        assert_eq!(add(&server, 1), 13);
        let error = function_error(exploit(&server, &third[..1], "lie", "crash"));
        assert!(
            error.starts_with("Runtime.ExitError") && error.ends_with("exit status 3"),
            "{error}"
        );
        assert_eq!(add(&server, 1), 14);
        let fourth = replicas(&mut server);
        assert!(fourth.iter().all(|it| !third.contains(it)));

        assert_eq!(
            success(exploit(&server, &fourth[..2], "lie", ""))["Count"],
            666
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn replicas_that_flood_stall_or_bloat_their_state_change_nothing() {
    with_ledger("epoch = '1h'\ntimeout = '20s'", |stage, mut server| {
        for (count, (misdeed, alarm)) in (1..).zip([
            ("flood", "stall"),
            ("stall", "stall"),
            ("bloat", "crash"),
            ("pipe", "crash"),
        ]) {
            let all = replicas(&mut server);
            assert_eq!(
                success(exploit(&server, &all[..1], misdeed, ""))["Count"],
                count
            );
            assert_eq!(
                (export(stage, &server), add(&server, 0)),
                ("count\n".into(), count as u64)
            );
            assert_alarm(&mut server, count, &all[0].0, alarm);
        }
        // One stalls every comparison, while another has to be recovered.
        let all = replicas(&mut server);
        assert_eq!(
            success(exploit(&server, &all[..1], "stall", ""))["Count"],
            5
        );
        let ready = server
            .events("sandbox_ready")
            .into_iter()
            .find(|it| it["sandbox"] == all[1].0);
        jumpjack_tests::shell(stage, &format!("kill -9 {}", ready.unwrap()["pid"]));
        server.await_events("replica_alarm", 5);
        assert_eq!(add(&server, 1), 6);
    });
}

#[test]
fn a_function_that_is_not_deterministic_is_told_where_and_keeps_its_state() {
    with_ledger("epoch = '1h'", |_, server| {
        assert_eq!(add(&server, 1), 1);
        let error = function_error(call(&server, json!({"add": 5, "do": "dice"})));
        let place = "not deterministic, or is under attack: no 2 replicas agree on the call: they first differ at byte 3";
        assert!(
            error.starts_with("Replicas.NoQuorum")
                && error.contains(place)
                && error.contains("\"Text\":\""),
            "{error}"
        );
        // An error that they agree on is an answer, and counts.
        assert_eq!(
            function_error(call(&server, json!({"add": 2, "do": "fail"}))),
            "errorString: as asked"
        );
        assert_eq!(add(&server, 0), 3);
    });
}
