//! Replacing replicas under load.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use jumpjack_tests::Client;
use serde_json::json;
use stateright::semantics::{ConsistencyTester, LinearizabilityTester, SequentialSpec};

use super::{add, call, replicas, with_ledger};
use crate::{success, text};

/// Each call adds an amount, which may be 0, and gives the sum.
#[derive(Clone, Debug)]
struct Counter(u64);

impl SequentialSpec for Counter {
    type Op = u64;
    type Ret = u64;

    fn invoke(&mut self, amount: &u64) -> u64 {
        self.0 += amount;
        self.0
    }
}

/// With `lurk`, an intruder stays in the youngest replica's memory and gives right answers. Its epoch is the third.
#[test]
fn three_rounds_under_load_are_linearizable_repeat_no_layout_and_throw_an_intruder_out() {
    with_ledger("epoch = '5s'", |_, mut server| {
        let first = replicas(&mut server);
        success(call(&server, json!({"secrets": first[2].1, "hit": "lurk"})));
        let lurkers = |server: &mut jumpjack_tests::Server| {
            let request = look(server);
            let seen = |all: Vec<serde_json::Value>| {
                all.into_iter()
                    .filter(|it| {
                        it["request"] == request && text(&it["text"]).starts_with("implant")
                    })
                    .collect::<Vec<_>>()
            };
            let lines = jumpjack_tests::eventually("three have looked", || {
                Some(seen(server.events("output"))).filter(|it| it.len() >= 3)
            });
            lines
                .iter()
                .filter(|it| it["text"] == "implant lurk")
                .count()
        };
        assert_eq!(lurkers(&mut server), 1);

        success(call(&server, json!({"do": "fill", "size": 100_000})));
        let (history, is_done) = (
            Mutex::new(LinearizabilityTester::new(Counter(0))),
            AtomicBool::new(false),
        );
        let address = server.address.clone();
        thread::scope(|scope| {
            for caller in 0..3_u64 {
                let (mut client, history, is_done) = (Client::to(&address), &history, &is_done);
                scope.spawn(move || {
                    for amount in (caller..)
                        .map(|it| it % 3)
                        .take_while(|_| !is_done.load(Relaxed))
                    {
                        history.lock().unwrap().on_invoke(caller, amount).unwrap();
                        let sum =
                            success(client.invoke("ledger", &json!({"add": amount})))["Count"]
                                .as_u64()
                                .unwrap();
                        history.lock().unwrap().on_return(caller, sum).unwrap();
                        // The checker's time grows with the square of the history.
                        thread::sleep(Duration::from_millis(150));
                    }
                });
            }
            // The callers must stop even if this fails.
            let watched = catch_unwind(AssertUnwindSafe(|| {
                server.await_events("replica_joined", 3 + 3);
                assert_eq!(lurkers(&mut server), 0);
                server.await_events("replica_joined", 3 + 9);
            }));
            is_done.store(true, Relaxed);
            watched.unwrap();
        });
        let history = history.into_inner().unwrap();
        let check = thread::Builder::new()
            .stack_size(256 << 20)
            .spawn(move || history.serialized_history());
        let order = check.unwrap().join().unwrap().expect("it is linearizable");
        assert!(order.len() > 50 && order.last().unwrap().1 == add(&server, 0));

        let layouts: Vec<_> = server
            .events("sandbox_ready")
            .into_iter()
            .map(|it| it["fingerprint"].to_string())
            .collect();
        assert!(
            layouts.len() >= 12 && layouts.iter().collect::<HashSet<_>>().len() == layouts.len()
        );
        assert!(
            server.events("replica_alarm").is_empty()
                && server
                    .events("sandbox_ended")
                    .iter()
                    .all(|it| it["reason"] == "epoch")
        );
        // The large file has come from the replicas once.
        let checkpoints = server.events("checkpoint");
        let large = checkpoints
            .iter()
            .filter(|it| it["changed_bytes"].as_u64() > Some(30));
        assert!(
            checkpoints.len() >= 9 && large.count() == 1,
            "{checkpoints:?}"
        );
        server.stop();
    });
}

fn look(server: &jumpjack_tests::Server) -> String {
    call(server, json!({"do": "look"}))
        .header("x-amzn-requestid")
        .unwrap()
        .into()
}
