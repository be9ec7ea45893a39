//! Extensions in real guests: a monitoring agent, a web server behind an adapter, and ones that fail.

use jumpjack_tests::{Server, Stage, build_go, kernel, with_kvm};
use serde_json::{Value, json};

use crate::{function_error, shell, success, text};

/// Makes a root for each of `extensions`, under its name, with the Go function as the bootstrap.
fn roots(stage: &Stage, extensions: &str) {
    stage.link("kernel", kernel("microvm"));
    build_go("tests/functions/go", &stage.path("handler"));
    build_go("tests/functions/go/extension", &stage.path("extension"));
    let script = format!(
        "for name in {extensions}; do
            install -D handler $name/opt/bootstrap; install -D extension $name/opt/extensions/$name
            ln -s /opt/extensions/$name $name/opt/web; chmod -R a+rX $name
         done"
    );
    shell(stage, &script);
}

/// The rest of the first line of output that begins with `start`, once there is one.
#[track_caller]
fn await_line(server: &mut Server, start: &str) -> String {
    let mut seen = 0;
    loop {
        let lines = server.await_events("output", seen + 1);
        if let Some(rest) = lines
            .iter()
            .find_map(|it| text(&it["text"]).strip_prefix(start))
        {
            return rest.into();
        }
        seen = lines.len();
    }
}

#[track_caller]
fn await_record(server: &mut Server, kind: &str) -> Value {
    serde_json::from_str(&await_line(server, &format!("agent: {kind} "))).unwrap()
}

#[test]
fn an_agent_sees_each_call_its_telemetry_and_the_shutdown() {
    with_kvm(
        |stage| roots(stage, "agent"),
        |stage| {
            let flags = "--kernel kernel --function f=agent --concurrency 1 --timeout 10m";
            let mut server = Server::start(stage, flags);
            assert_eq!(
                await_line(&mut server, "agent: user="),
                "993 confined=true function=f handler=false"
            );
            let mut client = server.client();
            let first = success(client.invoke("f", &json!({"Do": "trace", "Print": "hello"})));
            // The agent holds a call open until it has its telemetry, so a second call shows that it came.
            let second = success(client.invoke("f", &json!({})));
            assert_eq!(second["Process"], first["Process"]);
            let expected = ["Request", "Arn", "Text"]
                .map(|it| text(&first[it]))
                .join(" ");
            assert_eq!(await_line(&mut server, "agent: INVOKE "), expected);
            assert_eq!(await_line(&mut server, "agent: function "), r#""hello\n""#);
            assert_eq!(
                await_record(&mut server, "platform.initStart")["functionName"],
                "f"
            );
            let done = await_record(&mut server, "platform.runtimeDone");
            assert_eq!(
                (&done["requestId"], text(&done["status"])),
                (&first["Request"], "success")
            );
            let metrics = &await_record(&mut server, "platform.report")["metrics"];
            assert_eq!(metrics["memorySizeMB"], 256);
            assert!(
                (1..256).contains(&metrics["maxMemoryUsedMB"].as_u64().unwrap()),
                "{metrics}"
            );
            server.stop();
            assert_eq!(await_line(&mut server, "agent: SHUTDOWN "), "spindown");
        },
    );
}

#[test]
fn a_web_server_answers_behind_an_adapter_and_is_asked_to_end() {
    with_kvm(
        |stage| roots(stage, "adapter"),
        |stage| {
            stage.write(
                "serve.toml",
                "functions.f = { image = 'adapter', command = ['/opt/web'] }",
            );
            let flags = "--kernel kernel --config serve.toml --concurrency 1 --timeout 10m";
            let mut server = Server::start(stage, flags);
            let mut client = server.client();
            for number in [1, 2] {
                assert_eq!(
                    success(client.invoke("f", &json!([number])))["got"],
                    json!([number])
                );
            }
            assert_eq!(server.events("sandbox_ready").len(), 1);
            server.stop();
            assert_eq!(await_line(&mut server, "web: "), "terminated");
        },
    );
}

#[test]
fn an_extension_that_crashes_fails_the_call_and_costs_the_sandbox() {
    let set_up = |stage: &Stage| {
        roots(stage, "crasher");
        shell(stage, "ln -s crasher crasher/opt/extensions/agent");
    };
    with_kvm(set_up, |stage| {
        let flags = "--kernel kernel --function f=crasher --concurrency 1 --timeout 10m";
        let mut server = Server::start(stage, flags);
        let error = function_error(server.client().invoke("f", &json!({"SleepMs": 1_000_000})));
        assert_eq!(
            error,
            "Extension.Crash: The extension crasher has ended: exit status 3"
        );
        assert_eq!(await_line(&mut server, "crasher: "), "as asked");
        assert_eq!(await_line(&mut server, "agent: SHUTDOWN "), "failure");
        assert_eq!(server.await_events("sandbox_ended", 1)[0]["calls"], 1);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn an_extension_that_cannot_start_gives_its_error_to_the_callers() {
    let set_up = |stage: &Stage| {
        roots(stage, "agent refuser private many");
        let script = "chmod 644 private/opt/extensions/private
            for name in 1 2 3 4 5 6 7 8 9 10; do ln -s many many/opt/extensions/$name; done";
        shell(stage, script);
    };
    with_kvm(set_up, |stage| {
        // A server ends if none of its functions starts, so one is sound.
        let functions =
            ["agent", "refuser", "private", "many"].map(|it| format!("--function {it}={it}"));
        let flags = format!(
            "--kernel kernel --warm 0 --timeout 10m {}",
            functions.join(" ")
        );
        let server = Server::start(stage, &flags);
        for (function, kind, cause) in [
            ("refuser", "Extension.Refused", "as asked"),
            ("private", "Extension.LaunchError", "chmod a+x"),
            ("many", "Extension.LaunchError", "more than 10 extensions"),
        ] {
            let error = function_error(server.client().invoke(function, &json!({})));
            assert!(error.starts_with(kind) && error.contains(cause), "{error}");
        }
    });
}
