//! Stopping the server, gently and by force.

use std::fs;

use jumpjack_tests::{Client, Server, Stage, eventually, falling_back, names_in};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::{assert_refusal, go_function, success, with_server};

#[test]
fn sigterm_refuses_new_calls_and_finishes_those_that_were_accepted() {
    with_server("--concurrency 1 --timeout 10m", |server| {
        let (route, mut running, mut late) =
            (Client::route("go"), server.client(), server.client());
        running.send(&route, "", br#"{"Print": "running", "SleepMs": 15000}"#);
        server.await_events("output", 1);
        assert_eq!(
            late.request(
                &route,
                "X-Amz-Invocation-Type: Event\r\n",
                br#"{"Print": "queued"}"#
            )
            .status,
            202
        );
        server.signal(Signal::TERM);
        server.await_events("draining", 1);
        assert_eq!(
            late.request("GET /health", "", b"").json()["status"],
            "draining"
        );
        assert_refusal(&late.invoke("go", &json!({})), 503, "ServiceException");
        success(running.answer());
        assert_eq!(server.running.until(|_| false).status, Some(0));
        assert_eq!(server.events("output")[1]["text"], "queued");
    });
}

#[test]
fn a_drain_that_runs_out_answers_its_callers_and_says_so() {
    with_server("--timeout 10m --drain-timeout 1", |server| {
        let mut client = server.client();
        client.send(
            &Client::route("go"),
            "",
            br#"{"Print": "running", "SleepMs": 1000000}"#,
        );
        server.await_events("output", 1);
        server.signal(Signal::TERM);
        assert_refusal(&client.answer(), 500, "ServiceException");
        let outcome = server.running.until(|_| false);
        assert!(
            outcome.status == Some(1) && outcome.log.contains("drain_timeout"),
            "{outcome}"
        );
    });
}

/// Monitors have their folder in it, and so does QEMU.
fn processes_in(state: &std::path::Path) -> Vec<String> {
    let is_inside = |pid: &String| {
        let place = fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|it| it.starts_with(state));
        let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        place
            || mounts.contains("/jumpjack-serve-")
                && fs::exists(format!("/proc/{pid}/root/jumpjack-vmm.pid")).unwrap_or(false)
    };
    names_in("/proc").into_iter().filter(is_inside).collect()
}

fn kill_and_restart(stage: &Stage) {
    let (flags, state) = ("--kernel kernel --function go=go", stage.local("state"));
    fs::create_dir_all(state.join("jumpjack-serve-of-someone-else")).unwrap();
    let mut killed = Server::start(stage, flags);
    assert!(!processes_in(&state).is_empty());
    killed
        .client()
        .send(&Client::route("go"), "", br#"{"SleepMs": 1000000}"#);
    killed.signal(Signal::KILL);
    killed.running.until(|_| false);
    eventually("no machine is left", || {
        processes_in(&state).is_empty().then_some(())
    });
    eventually("its folder is gone", || {
        (names_in(&state).len() == 1).then_some(())
    });

    // This is what stays if the janitor is killed too. The third server must leave the second alone.
    let left = state.join("jumpjack-serve-left");
    fs::create_dir(&left).unwrap();
    fs::write(left.join(".jumpjack-state"), "").unwrap();
    let mut servers = [Server::start(stage, flags), Server::start(stage, flags)];
    assert!(!left.exists());
    assert_eq!(names_in(&state).len(), 3);
    for server in &mut servers {
        success(server.client().invoke("go", &json!({})));
        server.stop();
    }
    assert_eq!(
        (names_in(&state), processes_in(&state)),
        (vec!["jumpjack-serve-of-someone-else".into()], vec![])
    );
}

#[test]
fn after_a_kill_no_jailed_monitor_or_folder_is_left_and_a_restart_cleans_up() {
    jumpjack_tests::with_emulated_host(go_function, kill_and_restart);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn after_a_kill_nothing_is_left_on_this_host_either() {
    Stage::here(|stage| {
        go_function(stage);
        kill_and_restart(stage);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_frozen_emulated_host_ends_the_server_with_a_message() {
    Stage::here(|stage| {
        go_function(stage);
        let plain = Server::command(stage, "--kernel kernel --function go=go");
        let mut command = falling_back();
        command.env("JUMPJACK_EMULATED_HOST_TIMEOUT", "30");
        let mut server = Server::spawn(stage, command.args(plain.get_args()));
        let qemu = processes_in(&stage.local("state"))[0].parse().unwrap();
        kill_process(Pid::from_raw(qemu).unwrap(), Signal::STOP).unwrap();
        let outcome = server.running.until(|_| false);
        assert!(
            outcome.status == Some(1) && outcome.log.contains("QEMU froze"),
            "{outcome}"
        );
        eventually("QEMU is gone", || {
            processes_in(&stage.local("state")).is_empty().then_some(())
        });
    });
}
