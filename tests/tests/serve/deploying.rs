//! Lambda's operations on functions: what is refused, what a bad update leaves, and what lasts.

use jumpjack_tests::{Client, Server, Stage, eventually, names_in, with_kvm};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::zips::{
    FUNCTIONS, answer_of, ask, call, code, configure, create, creation, metrics, settled, start,
    zips,
};
use crate::{BEARER, TOKEN, assert_refusal, function_error, text, under_load};

const NONE: &Value = &Value::Null;
const INVALID: &str = "InvalidParameterValueException";
const CONFLICT: &str = "ResourceConflictException";

fn stored(server: &mut Server) -> Vec<String> {
    names_in(text(&server.events("listening")[0]["store"]))
}

fn update(server: &Server, part: &str, body: &Value) -> Value {
    let accepted = ask(server, "PUT", &format!("/f/{part}"), body).ok();
    assert_eq!(accepted["LastUpdateStatus"], "InProgress");
    settled(server, "f")
}

#[test]
fn a_bad_update_leaves_the_old_code_serving_and_a_change_of_two_steps_takes_over() {
    with_kvm(zips, |stage| {
        configure(stage, "defaults.concurrency = 1");
        let mut server = start(stage);
        let first = create(&server, &creation(stage, "f", "1.zip"));
        assert_eq!(first["State"], "Active", "{first}");
        let seen = under_load(&server.address, ("f", "version"), || {
            for (zip, words) in [
                ("empty.zip", "InvalidEntrypoint"),
                ("renamed.zip", "exit status"),
            ] {
                let shown = update(&server, "code", &code(stage, zip));
                assert!(
                    text(&shown["LastUpdateStatusReason"]).contains(words),
                    "{shown}"
                );
                assert_eq!(
                    [&shown["State"], &shown["LastUpdateStatus"]],
                    ["Active", "Failed"]
                );
                assert_eq!(shown["CodeSha256"], first["CodeSha256"]);
            }
            let shown = update(&server, "configuration", &json!({"Handler": "other"}));
            assert_eq!(shown["LastUpdateStatus"], "Successful", "{shown}");
        });
        assert_eq!(seen, [["1", "3"]; 2]);
        assert_eq!(stored(&mut server).len(), 2, "a record and its zip");
    });
}

#[test]
fn an_acknowledged_update_and_stored_events_outlast_a_kill_and_go_with_their_function() {
    with_kvm(zips, |stage| {
        configure(stage, "defaults.retries = 0");
        let mut server = start(stage);
        create(&server, &creation(stage, "f", "1.zip"));
        let as_event = format!("{BEARER}X-Amz-Invocation-Type: Event\r\n");
        assert_eq!(
            server
                .client()
                .request(&Client::route("f"), &as_event, b"\"fail\"")
                .status,
            202
        );
        server.await_events("dead_letter", 1);
        ask(&server, "PUT", "/f/code", &code(stage, "2.zip")).ok();
        server.signal(Signal::KILL);
        server.running.until(|_| false);

        let mut server = start(stage);
        assert_eq!(settled(&server, "f")["LastUpdateStatus"], "Successful");
        assert_eq!(answer_of(&server, "f", "version"), "2");
        let letters = |server: &Server| {
            server
                .client()
                .request("GET /dead-letters/f", BEARER, b"")
                .ok()
        };
        assert_eq!(letters(&server)["count"], 1);

        ask(&server, "DELETE", "/f", NONE).done();
        assert_refusal(&call(&server, "f"), 404, "ResourceNotFoundException");
        assert!(!metrics(&server).contains("function=\"f\""));
        eventually("its files are gone", || {
            stored(&mut server).is_empty().then_some(())
        });

        let failed = create(&server, &creation(stage, "f", "empty.zip"));
        assert_eq!(failed["State"], "Failed", "{failed}");
        assert!(function_error(call(&server, "f")).starts_with("Runtime.InvalidEntrypoint"));
        assert_eq!(server.client().request("GET /health", "", b"").status, 200);
        assert_eq!(letters(&server)["dead_letters"], json!([]));
        assert_eq!(
            update(&server, "code", &code(stage, "1.zip"))["State"],
            "Active"
        );
    });
}

#[test]
fn bad_requests_are_refused_by_their_cause_and_leave_nothing() {
    with_kvm(zips, |stage| {
        let own = "[functions.own]\nimage = '1.zip'\nruntime = 'provided.al2023'\nhandler = 'main'\nwarm = 0";
        configure(
            stage,
            &format!("auth.deployers = ['{TOKEN}']\ndefaults.environment.OURS = 'secret'\n{own}"),
        );
        let mut server = start(stage);
        let variables = |name: &str, value: &str| json!({"Variables": {name: value}});
        for (parameter, value, words) in [
            ("FunctionName", json!("../f"), "FunctionName"),
            ("Runtime", json!("../../root"), "no runtime"),
            ("Code", json!({"ImageUri": "root"}), "ImageUri"),
            ("Code", json!({"S3Bucket": "b", "S3Key": "k"}), "S3Bucket"),
            ("Code", json!({"ZipFile": "?"}), "Base64"),
            ("Code", code(stage, "bootstrap"), "unzip"),
            ("Role", Value::Null, "Role is required"),
            ("Timeout", json!(0), "Timeout"),
            ("MemorySize", json!("much"), "MemorySize"),
            ("EphemeralStorage", json!({"Size": 20_000}), "Size"),
            (
                "Environment",
                variables("AWS_LAMBDA_RUNTIME_API", ""),
                "reserved",
            ),
            ("Environment", variables("A=B", ""), "must be named"),
            ("Environment", variables("V", &"x".repeat(4096)), "4096"),
            ("Description", json!("x".repeat(70_000)), "65536"),
            ("Layers", json!(["a"]), "Layers"),
            ("Publish", json!(true), "Publish"),
            ("Architectures", json!(["arm64"]), "Architectures"),
            (
                "FileSystemConfigs",
                json!([{"LocalMountPath": "/etc"}]),
                "FileSystemConfigs",
            ),
        ] {
            let mut body = creation(stage, "f", "1.zip");
            body[parameter] = value;
            let answer = ask(&server, "POST", "", &body);
            assert_refusal(&answer, 400, INVALID);
            assert!(
                answer.text.contains(words) && !answer.text.contains("lasting"),
                "{answer:?}"
            );
        }
        assert!(stored(&mut server).is_empty());

        let mut body = creation(stage, "f", "1.zip");
        (body["Layers"], body["Publish"], body["Environment"]) =
            (json!([]), json!(false), variables("V", "theirs"));
        assert_eq!(ask(&server, "POST", "", &body).json()["State"], "Pending");
        assert_eq!(
            answer_of(&server, "f", "with"),
            "theirs  ",
            "it has none of the operator's variables"
        );
        assert_eq!(
            settled(&server, "f")["Environment"],
            variables("V", "theirs")
        );
        assert_refusal(&ask(&server, "POST", "", &body), 409, CONFLICT);
        assert_refusal(
            &ask(&server, "POST", "", &creation(stage, "own", "1.zip")),
            409,
            CONFLICT,
        );
        assert_refusal(&ask(&server, "DELETE", "/own", NONE), 409, CONFLICT);
        assert_refusal(
            &ask(&server, "DELETE", "/f?Qualifier=1", NONE),
            404,
            "ResourceNotFoundException",
        );
        let stale = ask(
            &server,
            "PUT",
            "/f/configuration",
            &json!({"RevisionId": "old"}),
        );
        assert_refusal(&stale, 412, "PreconditionFailedException");

        let page = ask(&server, "GET", "?MaxItems=1", NONE).ok();
        assert_eq!(
            [&page["Functions"][0]["FunctionName"], &page["NextMarker"]],
            ["f", "f"]
        );
        let rest = ask(&server, "GET", "?Marker=f", NONE);
        assert!(
            rest.text.contains("\"own\"")
                && !rest.text.contains("secret")
                && !rest.text.contains("NextMarker")
        );

        let caller = format!("Authorization: Bearer {TOKEN}2\r\n");
        assert_only_reads(&server, &caller);
        server.stop();
        stage.write(
            "serve.toml",
            format!("kernel = 'kernel'\nruntimes.'provided.al2023' = 'root'\n{own}"),
        );
        assert_only_reads(&start(stage), "");
    });
}

fn assert_only_reads(server: &Server, headers: &str) {
    let ask = |method, path| {
        server
            .client()
            .request(&format!("{method} {FUNCTIONS}{path}"), headers, b"")
    };
    assert!(ask("GET", "/f").ok()["Configuration"]["Environment"].is_null());
    for (method, path) in [
        ("POST", ""),
        ("PUT", "/f/code"),
        ("PUT", "/f/configuration"),
        ("DELETE", "/f"),
    ] {
        assert_refusal(&ask(method, path), 403, "AccessDeniedException");
    }
}

/// A monitor dies with the thread that has started it, and a thread that is idle for 10 s may end.
#[test]
#[ignore = "scripts/test --long runs it"]
fn an_upload_costs_no_other_function_its_sandboxes() {
    let set_up = |stage: &Stage| {
        zips(stage);
        crate::shell(
            stage,
            "head -c 4M /dev/urandom >data; zip -q large.zip bootstrap main data",
        );
    };
    jumpjack_tests::with_two_processors(set_up, |stage| {
        configure(
            stage,
            "functions.own = { image = '1.zip', runtime = 'provided.al2023', handler = 'main', warm = 4 }",
        );
        let mut server = start(stage);
        create(&server, &creation(stage, "f", "large.zip"));
        let mut dry = code(stage, "large.zip");
        dry["DryRun"] = true.into();
        for _ in 0..4 {
            assert_eq!(
                ask(&server, "PUT", "/f/code", &dry).ok()["LastUpdateStatus"],
                "Successful"
            );
        }
        std::thread::sleep(std::time::Duration::from_secs(15));
        let ended = server.events("sandbox_ended");
        assert!(ended.iter().all(|it| it["reason"] == "trial"), "{ended:?}");
        assert_eq!(stored(&mut server).len(), 2, "a dry run leaves nothing");
    });
}

#[test]
fn a_second_server_does_not_start_without_the_functions_that_the_first_has() {
    with_kvm(zips, |stage: &Stage| {
        configure(stage, "");
        let server = start(stage);
        assert_eq!(
            ask(&server, "POST", "", &creation(stage, "f", "1.zip")).status,
            201
        );
        let second = Server::command(stage, "--config serve.toml")
            .current_dir(stage.folder())
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&second.stderr);
        assert!(
            second.status.code() == Some(1) && said.contains("another server has"),
            "{said}"
        );
    });
}
