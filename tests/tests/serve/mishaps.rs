//! What happens around a running server: lost files, changed images, and readers that stall.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use jumpjack_tests::{Client, Server, Stage, eventually, status_field, with_kvm};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::{assert_refusal, go_function, go_server, shell, success, text};

fn health(server: &Server) -> String {
    let answer = server.client().request("GET /health", "", b"");
    format!("{} {}", answer.status, text(&answer.json()["status"]))
}

#[test]
fn lost_folders_are_made_again_and_health_follows_whether_sandboxes_start() {
    let set_up = |stage: &Stage| {
        go_function(stage);
        shell(stage, "/sbin/mke2fs -q -t ext4 -d files go.ext4 32M");
    };
    with_kvm(set_up, |stage| {
        let config = "[functions.go]\nimage = 'go.ext4'\ncommand = ['/app/handler']\ntimeout = '10m'\n\
                      warm = 0\nmax_calls = 1\nenvironment = { V = 3.10, MASK = 0o22, ON = true }";
        stage.write("serve.toml", config);
        let (cache, state) = (stage.local("cache"), stage.local("state"));
        let mut command = Server::command(stage, "--kernel kernel --config serve.toml");
        let mut server = Server::spawn(stage, command.env("XDG_CACHE_HOME", &cache));
        server.await_events("sandbox_ended", 1);

        stage.write("go.ext4", "no longer an image");
        [&cache, &state]
            .into_iter()
            .for_each(|it| fs::remove_dir_all(it).unwrap());
        fs::write(&state, "in the way").unwrap();
        assert_refusal(
            &server.client().invoke("go", &json!({})),
            500,
            "ServiceException",
        );
        assert_eq!(health(&server), "503 failing");
        fs::remove_file(&state).unwrap();
        eventually("it recovers with no call", || {
            (health(&server) == "200 ready").then_some(())
        });

        let read = json!({"Do": "read", "On": "/proc/self/environ"});
        let environment = success(server.client().invoke("go", &read));
        let variables: Vec<_> = text(&environment["Text"]).split('\0').collect();
        for typed in ["V=3.10", "MASK=0o22", "ON=true"] {
            assert!(variables.contains(&typed), "{variables:?}");
        }
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn unread_responses_hold_further_calls_back_until_they_are_read() {
    with_kvm(go_function, |stage| {
        let server = go_server(stage, "--concurrency 1 --timeout 10m");
        let (route, event) = (Client::route("go"), br#"{"Do": "fill", "Size": 6200000}"#);
        let mut clients: Vec<_> = (0..50).map(|_| server.client()).collect();
        clients.iter_mut().for_each(|it| it.send(&route, "", event));
        let refusal = eventually("it is backed up", || {
            let waiting = server.metric("jumpjack_queued_calls{function=\"go\"}");
            let idle = server.metric("jumpjack_sandboxes{function=\"go\",state=\"idle\"}");
            (waiting > 0.0 && idle > 0.0).then(|| server.client().invoke("go", &json!({})))
        });
        assert_refusal(&refusal, 429, "TooManyRequestsException");
        let peak = status_field(server.running.child.id(), "VmHWM");
        assert!(
            peak.trim_end_matches(" kB").parse::<u32>().unwrap() < 512 << 10,
            "{peak}"
        );
        std::thread::scope(|scope| {
            for mut client in clients {
                scope.spawn(move || {
                    assert_eq!(text(&success(client.answer())["Text"]).len(), 6_200_000)
                });
            }
        });
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_log_that_nobody_reads_holds_up_no_exit() {
    Stage::here(|stage| {
        go_function(stage);
        let flags = "--kernel kernel --function go=go --timeout 10m --drain-timeout 1";
        let (mut log, writer) = std::io::pipe().unwrap();
        let mut command = Server::command(stage, flags);
        command.current_dir(stage.folder()).stdin(Stdio::null());
        let mut server = command
            .stderr(writer.try_clone().unwrap())
            .stdout(writer)
            .spawn()
            .unwrap();
        drop(command);
        let mut said = String::new();
        while !said.contains("\"ready\"") {
            let mut byte = [0];
            log.read_exact(&mut byte)
                .unwrap_or_else(|_| panic!("{said}"));
            said.push(byte[0].into());
        }
        let address = said
            .split("\"address\":\"")
            .nth(1)
            .unwrap()
            .split('"')
            .next()
            .unwrap();
        let flood = json!({"Print": "x".repeat(1000), "Times": 1500});
        success(Client::to(address).invoke("go", &flood));
        // The drain runs out, so there is an error to print too.
        let mut client = Client::to(address);
        client.send(&Client::route("go"), "", br#"{"SleepMs": 1000000}"#);
        eventually("the call runs", || {
            let metrics = Client::to(address).request("GET /metrics", "", b"").text;
            metrics
                .contains("queue_seconds_count{function=\"go\"} 2")
                .then_some(())
        });
        kill_process(Pid::from_child(&server), Signal::TERM).unwrap();
        let status = eventually("it ends", || server.try_wait().unwrap());
        assert_eq!(status.code(), Some(1));
    });
}
