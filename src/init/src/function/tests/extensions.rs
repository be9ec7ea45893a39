//! The Extensions API, from registration to shutdown.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::json;

use super::*;
use crate::function::{MAX_EXTENSION_ERROR, MAX_EXTENSIONS, SHUTDOWN_LIMIT};
use crate::protocol::{ShutdownReason, Status};

const BOTH: &str = r#""INVOKE", "SHUTDOWN""#;

#[test]
fn the_host_hears_of_the_answer_at_once_but_of_waiting_only_when_all_wait() {
    let sandbox = Sandbox::new(&["agent"]);
    let (mut agent, welcome) = sandbox.try_register("agent", BOTH);
    let expected =
        json!({"functionName": "hello", "functionVersion": "$LATEST", "handler": "app.handle"});
    assert_eq!(json(&welcome.text), expected);
    sandbox.expect(Report::Extended);
    assert!(sandbox.api.await_extensions());
    sandbox.api.set_runtime_running(true).unwrap();
    let mut inner = sandbox.register("inner", r#""INVOKE""#);
    let mut runtime = sandbox.client();
    for id in ["a", "b"] {
        runtime.send(NEXT, "");
        inner.send(NEXT_EVENT, "");
        sandbox.expect_silence();
        agent.send(NEXT_EVENT, "");
        sandbox.expect(Report::Waiting);
        let call = sandbox.invoke(&mut runtime, id, None);
        let deadline = json(call.header("Lambda-Runtime-Deadline-Ms").unwrap());
        let tracing = json!({"type": "X-Amzn-Trace-Id", "value": "Root=1"});
        let expected = json!({"eventType": "INVOKE", "deadlineMs": deadline, "requestId": id, "invokedFunctionArn": "arn", "tracing": tracing});
        for event in [agent.response(), inner.response()] {
            assert_eq!(json(&event.text), expected);
            assert_eq!(
                event
                    .header("Lambda-Extension-Event-Identifier")
                    .unwrap()
                    .len(),
                36
            );
        }
        runtime.request(&post(id, "response"), "1");
        assert_eq!(sandbox.answer(), (false, "1".into()));
    }
}

#[test]
fn an_adapter_takes_the_runtimes_events_once_the_entry_point_runs() {
    let sandbox = Sandbox::new(&["adapter"]);
    let (mut adapter, mut client) = (sandbox.register("adapter", ""), sandbox.client());
    sandbox.expect(Report::Extended);
    adapter.send(NEXT_EVENT, "");
    client.send(NEXT, "");
    sandbox.expect_silence();
    sandbox.api.set_runtime_running(true).unwrap();
    for id in ["a", "b"] {
        sandbox.expect(Report::Waiting);
        sandbox.invoke(&mut client, id, None);
        client.request(&post(id, "response"), "1");
        assert!(!sandbox.answer().0);
        client.send(NEXT, "");
    }
}

#[test]
fn a_bad_registration_is_refused_as_on_lambda() {
    let sandbox = Sandbox::new(&["agent"]);
    let refused = |name: &str, events| refusal(&sandbox.try_register(name, events).1);
    assert_eq!(refused("", ""), "403 Extension.InvalidExtensionName");
    assert_eq!(
        refused(&"n".repeat(256), ""),
        "403 Extension.InvalidExtensionName"
    );
    assert_eq!(refused("agent", "]"), "403 InvalidRequestFormat");
    assert_eq!(
        refused("agent", r#""OTHER""#),
        "403 Extension.InvalidEventType"
    );
    assert_eq!(refused("inner", BOTH), "403 Extension.InvalidEventType");
    sandbox.expect_silence();
    sandbox.register("agent", BOTH);
    assert_eq!(refused("agent", ""), "403 Extension.InvalidExtensionState");
    (1..MAX_EXTENSIONS).for_each(|it| drop(sandbox.register(&it.to_string(), "")));
    assert_eq!(refused("more", ""), "403 Extension.TooManyExtensions");

    let sandbox = Sandbox::new(&[]);
    let _runtime = sandbox.waiting_runtime();
    assert_eq!(
        refusal(&sandbox.try_register("late", "").1),
        "403 Extension.RegistrationClosed"
    );
}

#[test]
fn an_extension_must_say_who_it_is_and_keep_its_turn() {
    let sandbox = Sandbox::new(&["agent"]);
    let mut agent = sandbox.register("agent", BOTH);
    sandbox.expect(Report::Extended);
    agent.send(NEXT_EVENT, "");
    let _runtime = sandbox.waiting_runtime();
    let refused = |request: &str, headers: &str| {
        let mut client = sandbox.client();
        client.headers = headers.into();
        refusal(&client.request(request, ""))
    };
    let [invalid, unknown] = ["1", "00000000-0000-4000-8000-000000000000"]
        .map(|it| format!("Lambda-Extension-Identifier: {it}\r\n"));
    assert_eq!(
        refused(NEXT_EVENT, ""),
        "403 Extension.MissingExtensionIdentifier"
    );
    assert_eq!(
        refused(NEXT_EVENT, &invalid),
        "403 Extension.InvalidExtensionIdentifier"
    );
    assert_eq!(
        refused(NEXT_EVENT, &unknown),
        "403 Extension.UnknownExtensionIdentifier"
    );
    assert_eq!(
        refused(NEXT_EVENT, &agent.headers),
        "403 Extension.InvalidExtensionState"
    );
    let error = "POST /2020-01-01/extension/init/error";
    assert_eq!(
        refused(error, &agent.headers),
        "403 Extension.MissingHeader"
    );
    let typed = agent.headers + "Lambda-Extension-Function-Error-Type: Extension.Late\r\n";
    assert_eq!(
        refused(error, &typed),
        "403 Extension.InvalidExtensionState"
    );
    sandbox.expect_silence();
}

#[test]
fn only_the_first_failure_is_reported_and_it_keeps_the_runtime_from_starting() {
    for phase in ["init", "exit"] {
        let sandbox = Sandbox::new(&["agent", "slow"]);
        let mut agent = sandbox.register("agent", BOTH);
        sandbox.expect(Report::Extended);
        agent.headers += "Lambda-Extension-Function-Error-Type: Extension.NoKey\r\n";
        let route = format!("POST /2020-01-01/extension/{phase}/error");
        assert_eq!(
            agent
                .request(&route, r#"{"errorMessage": "no key"}"#)
                .status,
            202
        );
        let expected = json!({"errorType": "Extension.NoKey", "errorMessage": "The extension agent has failed: no key"});
        assert_eq!(json(&sandbox.expect(Report::ExtensionFailed)), expected);
        assert_eq!(
            refusal(&agent.request(NEXT_EVENT, "")),
            "403 Extension.InvalidExtensionState"
        );
        (sandbox.api.on_extension_exit("agent", Status::Exited(1))).unwrap();
        assert!(!sandbox.api.await_extensions());
        sandbox.expect_silence();
    }
}

#[test]
fn any_exit_is_a_crash_and_a_long_error_is_cut_to_fit() {
    let sandbox = Sandbox::new(&["agent"]);
    (sandbox.api.on_extension_exit("agent", Status::Exited(0))).unwrap();
    assert_eq!(
        json(&sandbox.expect(Report::ExtensionFailed))["errorType"],
        "Extension.Crash"
    );
    let sandbox = Sandbox::new(&["agent"]);
    (sandbox
        .api
        .on_launch_error(&"\0".repeat(MAX_EXTENSION_ERROR)))
    .unwrap();
    assert_eq!(
        json(&sandbox.expect(Report::ExtensionFailed))["errorType"],
        "Extension.LaunchError"
    );
}

#[test]
fn a_shutdown_ends_the_runtime_first_and_is_over_when_the_extensions_are() {
    let sandbox = Sandbox::new(&["agent", "deaf"]);
    let mut extensions = [
        sandbox.register("agent", BOTH),
        sandbox.register("deaf", ""),
    ];
    sandbox.expect(Report::Extended);
    extensions.iter_mut().for_each(|it| it.send(NEXT_EVENT, ""));
    let (_runtime, api) = (sandbox.waiting_runtime(), sandbox.api.clone());
    let (sender, signals) = mpsc::channel();
    thread::spawn(move || {
        api.shut_down(ShutdownReason::Spindown, &|signal| {
            sender.send(signal).unwrap();
            api.set_runtime_running(false).unwrap();
        })
    });
    let event = json(&extensions[0].response().text);
    assert_eq!(signals.try_iter().collect::<Vec<_>>(), [Signal::TERM]);
    assert_eq!(
        [&event["eventType"], &event["shutdownReason"]],
        ["SHUTDOWN", "spindown"]
    );
    sandbox.expect_silence();
    (sandbox.api.on_extension_exit("agent", Status::Exited(0))).unwrap();
    sandbox.expect(Report::ShutDown);
}

#[test]
fn a_shutdown_kills_a_stubborn_runtime_and_gives_up_on_a_stubborn_extension() {
    let sandbox = Sandbox::new(&["agent"]);
    let _agent = sandbox.register("agent", BOTH);
    sandbox.expect(Report::Extended);
    sandbox.api.set_runtime_running(true).unwrap();
    let ((sender, signals), began) = (mpsc::channel(), Instant::now());
    (sandbox
        .api
        .shut_down(ShutdownReason::Timeout, &|it| sender.send(it).unwrap()))
    .unwrap();
    assert!(began.elapsed() >= SHUTDOWN_LIMIT);
    assert_eq!(
        signals.try_iter().collect::<Vec<_>>(),
        [Signal::TERM, Signal::KILL]
    );
    sandbox.expect(Report::ShutDown);
}
