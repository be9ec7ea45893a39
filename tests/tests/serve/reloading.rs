//! SIGHUP.

use jumpjack_tests::{Server, Stage, with_emulated_host};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::zips::{answer_of, call, configure, create, creation, start, zips};
use crate::{assert_refusal, shell, text, under_load};

/// Gives the functions that could not follow.
fn reload(stage: &Stage, server: &mut Server, config: &str) -> Value {
    let before = server.events("reloaded").len();
    configure(stage, config);
    server.signal(Signal::HUP);
    server.await_events("reloaded", before + 1)[before]["failed"].clone()
}

fn config(functions: &[(&str, &str)], key: &str) -> String {
    let defaults = "defaults = { runtime = 'provided.al2023', handler = 'main', concurrency = 1, timeout = '10m' }";
    let role = format!("roles.reader = {{ access_key_id = '{key}', secret_access_key = 'dummy' }}");
    let each = functions
        .iter()
        .map(|(name, zip)| format!("functions.{name}.image = '{zip}.zip'\n"));
    format!("{defaults}\n{role}\n{}", each.collect::<String>())
}

/// It is started as a user starts it, and so may have to pass each config on to the emulated host.
#[test]
fn each_function_follows_the_config_by_itself_and_no_call_is_lost() {
    Stage::here(|stage| {
        zips(stage);
        configure(
            stage,
            &config(&[("a", "1"), ("same", "1"), ("gone", "1")], "OLD"),
        );
        let mut command = Server::command(stage, "--config serve.toml");
        let mut server = Server::spawn(stage, &mut command);
        create(&server, &creation(stage, "deployed", "1.zip"));
        assert_eq!(answer_of(&server, "deployed", "with"), "  OLD");

        let seen = under_load(&server.address.clone(), ("a", "version"), || {
            let functions = [
                ("a", "renamed"),
                ("same", "1"),
                ("bad", "empty"),
                ("new", "2"),
            ];
            assert_eq!(
                reload(stage, &mut server, &config(&functions, "OLD")),
                json!(["a", "bad"])
            );
            let functions = [("a", "2"), ("same", "1"), ("new", "2")];
            assert_eq!(
                reload(stage, &mut server, &config(&functions, "NEW")),
                json!([])
            );
        });
        assert_eq!(seen, [["1", "2"]; 2]);
        assert_eq!(answer_of(&server, "new", "version"), "2");
        assert_eq!(answer_of(&server, "deployed", "with"), "  NEW");
        for name in ["gone", "bad"] {
            assert_refusal(&call(&server, name), 404, "ResourceNotFoundException");
        }
        let starts = server.events("sandbox_ready");
        assert_eq!(
            starts.iter().filter(|it| it["function"] == "same").count(),
            1
        );

        for (count, (config, words)) in (1..).zip([
            ("[functions".into(), "line 4"),
            ("region = 'other'".into(), "region cannot change"),
            (config(&[("a", "absent")], "NEW"), "absent.zip"),
            (config(&[("deployed", "1")], "NEW"), "also deployed"),
        ]) {
            configure(stage, &config);
            server.signal(Signal::HUP);
            let refusal = &server.await_events("reload_failed", count)[count - 1];
            assert!(text(&refusal["cause"]).contains(words), "{refusal}");
        }
        assert_eq!(answer_of(&server, "a", "version"), "2");
        server.stop();
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_function_rolls_over_though_its_sandboxes_have_all_its_taps() {
    with_emulated_host(zips, |stage| {
        shell(
            stage,
            "for n in 1 2; do ip tuntap add tap$n mode tap; ip address add 192.168.7$n.1/30 dev tap$n; ip link set tap$n up; done",
        );
        let with_taps = |zip| {
            config(&[("a", zip)], "KEY")
                + "functions.a.max_calls = 1\nfunctions.a.network.taps = ['tap1', 'tap2']"
        };
        configure(stage, &with_taps("1"));
        let mut server = start(stage);
        server.await_events("sandbox_ready", 2);
        assert_eq!(reload(stage, &mut server, &with_taps("2")), json!([]));
        assert_eq!(answer_of(&server, "a", "version"), "2");
    });
}
