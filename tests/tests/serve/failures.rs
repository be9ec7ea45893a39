//! Each way that a function fails gets Lambda's kind of answer, and the next call works.

use jumpjack_tests::{Client, Server, Stage, with_kvm};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::{function_error, go_function, last_monitor, shell, success, with_server};

fn kill(monitor: u32, signal: Signal) {
    kill_process(Pid::from_raw(monitor.cast_signed()).unwrap(), signal).unwrap();
}

#[test]
fn an_error_keeps_its_sandbox_and_a_crash_or_a_lack_of_memory_costs_it() {
    with_server("--concurrency 1 --memory 96M --timeout 10m", |server| {
        let mut client = server.client();
        let cases = [
            ("fail", 0, "errorString: as asked", true),
            ("panic", 0, "string: as asked", false),
            (
                "exit",
                3,
                "Runtime.ExitError: RequestId: ID Error: Runtime exited with error: exit status 3",
                false,
            ),
            (
                "exit",
                0,
                "Runtime.ExitError: RequestId: ID Error: Runtime exited without providing a reason",
                false,
            ),
            (
                "hoard",
                0,
                "Runtime.OutOfMemory: RequestId: ID Error: Runtime exited with error: signal: killed",
                false,
            ),
        ];
        let mut before = success(client.invoke("go", &json!({})))["Process"].take();
        for (action, size, expected, is_kept) in cases {
            let answer = client.invoke("go", &json!({"Do": action, "Size": size}));
            let expected = expected.replace("ID", answer.header("X-Amzn-RequestId").unwrap());
            assert_eq!(function_error(answer), expected);
            let after = success(client.invoke("go", &json!({})))["Process"].take();
            assert_eq!(after == before, is_kept, "{action}");
            before = after;
        }
        let ended = server.await_events("sandbox_ended", 4);
        assert_eq!(
            ended.iter().map(|it| &it["reason"]).collect::<Vec<_>>(),
            ["crash", "crash", "crash", "out_of_memory"]
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_function_left_without_room_for_its_code_is_out_of_memory_but_one_that_reads_a_lot_is_not() {
    let set_up = |stage: &Stage| {
        go_function(stage);
        let script = "install -D files/app/handler files/var/task/bootstrap
            yes | head -c 96M >files/large; chmod -R a+rX files
            /sbin/mke2fs -q -t ext4 -d files go.ext4 128M";
        shell(stage, script);
    };
    with_kvm(set_up, |stage| {
        let flags =
            "--kernel kernel --function go=go.ext4 --concurrency 1 --memory 96M --timeout 5m";
        let server = Server::start(stage, flags);
        let mut client = server.client();
        success(client.invoke("go", &json!({"Do": "scan", "On": "/large", "Size": 5})));
        let error = function_error(client.invoke("go", &json!({"Do": "starve"})));
        assert!(error.starts_with("Runtime.OutOfMemory"), "{error}");
        success(client.invoke("go", &json!({})));
    });
}

#[test]
fn the_hosts_timer_ends_a_call_even_if_its_whole_machine_stands_still() {
    with_server("--concurrency 1 --timeout 5", |server| {
        let mut client = server.client();
        for (round, is_frozen) in [(1, false), (2, true)] {
            let monitor = last_monitor(server);
            let event = json!({"Print": "began", "SleepMs": 1_000_000}).to_string();
            client.send(&Client::route("go"), "", event.as_bytes());
            if is_frozen {
                server.await_events("output", round);
                kill(monitor, Signal::STOP);
            }
            let error = function_error(client.answer());
            assert!(
                error.starts_with("Sandbox.Timedout")
                    && error.ends_with("Task timed out after 5.00 seconds"),
                "{error}"
            );
            assert_eq!(
                server.await_events("sandbox_ended", round)[round - 1]["reason"],
                "timeout"
            );
            assert!(!std::path::Path::new(&format!("/proc/{monitor}")).exists());
            // This waits for a boot, which does not count.
            success(client.invoke("go", &json!({})));
        }
        let calls = server.await_events("call", 4);
        assert!(
            calls[0]["duration_ms"].as_f64().unwrap() >= 5000.0,
            "{calls:?}"
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_panic_of_the_kernel_costs_its_sandbox_and_shows_no_address() {
    // An image can ask Linux to panic when it meets damage, here a file whose inode is gone.
    let set_up = |stage: &Stage| {
        go_function(stage);
        let script = "install -D files/app/handler files/var/task/bootstrap; chmod -R a+rX files
            /sbin/mke2fs -q -t ext4 -e panic -d files go.ext4 64M
            /sbin/debugfs -w -R 'clri /app/data' go.ext4";
        shell(stage, script);
    };
    with_kvm(set_up, |stage| {
        let flags = "--kernel kernel --function go=go.ext4 --concurrency 1 --timeout 10m";
        let mut server = Server::start(stage, flags);
        let mut client = server.client();
        let before = success(client.invoke("go", &json!({})));
        let error = function_error(client.invoke("go", &json!({"Do": "read", "On": "/app/data"})));
        assert!(error.starts_with("Sandbox.Failure"), "{error}");
        let after = success(client.invoke("go", &json!({})));
        assert_ne!(after["Process"], before["Process"]);
        let ready = server.await_events("sandbox_ready", 2);
        assert_ne!(ready[0]["fingerprint"], ready[1]["fingerprint"]);
        let printed = server.events("output");
        assert!(printed.is_empty(), "{printed:?}");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_machine_that_ends_fails_only_a_call_that_its_runtime_had_taken() {
    with_server("--concurrency 1 --timeout 10m", |server| {
        let mut client = server.client();
        let event = json!({"Print": "once", "SleepMs": 1_000_000}).to_string();
        client.send(&Client::route("go"), "", event.as_bytes());
        server.await_events("output", 1);
        kill(last_monitor(server), Signal::KILL);
        assert!(function_error(client.answer()).starts_with("Sandbox.Failure"));

        server.await_events("sandbox_ready", 2);
        let monitor = last_monitor(server);
        kill(monitor, Signal::STOP);
        client.send(&Client::route("go"), "", br#"{"Print": "elsewhere"}"#);
        let is_busy = || server.metric("jumpjack_sandboxes{function=\"go\",state=\"busy\"}") == 1.0;
        jumpjack_tests::eventually("it is handed over", || is_busy().then_some(()));
        kill(monitor, Signal::KILL);
        success(client.answer());
        let printed = server.await_events("output", 2);
        assert_eq!(
            printed.iter().map(|it| &it["text"]).collect::<Vec<_>>(),
            ["once", "elsewhere"]
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_function_that_cannot_start_answers_with_why_and_keeps_no_other_from_running() {
    with_kvm(go_function, |stage| {
        let config = "defaults.image = 'go'\nfunctions.good = {}\nfunctions.bad = { warm = 0, env.FAIL_AT_START = true }";
        stage.write("serve.toml", config);
        let server = Server::start(stage, "--kernel kernel --config serve.toml");
        for _ in 0..2 {
            let error = function_error(server.client().invoke("bad", &json!({})));
            assert!(
                error.starts_with("Runtime.ExitError") && error.ends_with("exit status 7"),
                "{error}"
            );
        }
        success(server.client().invoke("good", &json!({})));
    });
}
