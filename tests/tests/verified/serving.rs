//! Functions on verified images.

use jumpjack_tests::verified::{jumpjack, link_builds, publish, readers_of};
use jumpjack_tests::{
    Outcome, Server, Stage, busybox_folder, eventually, kernel, output_of, with_emulated_host,
};
use serde_json::json;

use crate::{in_folder, shell};

const BOOTSTRAP: &str = r#"#!/bin/sh
api=http://$AWS_LAMBDA_RUNTIME_API/2018-06-01/runtime/invocation
while id=$(wget -S -qO /dev/null $api/next 2>&1 | sed -n 's/.*[Rr]equest-[Ii]d: //p'); do
    wget -qO /dev/null --post-data "$(cat /version)" $api/$id/response
done
"#;

/// Publishes three versions, of which the second has a kernel and the third cannot start.
fn publish_versions(stage: &Stage) {
    stage.link("kernel", kernel("microvm"));
    shell(
        stage,
        &format!(
            "cp -R {}/. root; mkdir -p root/var/task",
            busybox_folder().display()
        ),
    );
    for (version, bootstrap, more) in [
        (1, BOOTSTRAP, ""),
        (2, BOOTSTRAP, "--kernel kernel"),
        (3, "#!/bin/false", ""),
    ] {
        stage.write("root/var/task/bootstrap", bootstrap);
        shell(
            stage,
            &format!(
                "echo {version} >root/version; chmod -R a+rX root; chmod a+x root/var/task/bootstrap"
            ),
        );
        publish(stage, &format!("root --name app --no-start-up-set {more}"));
    }
}

fn follow_versions(stage: &Stage, has_kvm: bool) {
    let offer = |version: u32| {
        shell(
            stage,
            &format!("cd store/app; cp {version}/manifest next; mv next manifest"),
        )
    };
    offer(1);
    let config = format!(
        "trust = 'key.pub'\nrefresh = '200ms'\n[functions.f]\nimage = '{}'\ntimeout = '10m'",
        in_folder(stage, "app")
    );
    stage.write("serve.toml", config);
    let cache = if has_kvm {
        stage.local("cache")
    } else {
        stage.path("cache")
    };
    let mut command = Server::command(stage, "--kernel kernel --config serve.toml");
    let mut server = Server::spawn(stage, command.env("XDG_CACHE_HOME", cache));
    let (mut client, id) = (server.client(), server.running.child.id());
    let mut call = || client.invoke("f", &json!({})).ok();
    assert_eq!(call(), 1);
    assert!(!has_kvm || server.metric("jumpjack_jailed") == 1.0);

    offer(2);
    eventually("the new version answers", || (call() == 2).then_some(()));
    assert_eq!(
        server.await_events("sandbox_ready", 2).last().unwrap()["image_version"],
        2
    );
    eventually("the old reader has ended", || {
        (readers_of(id).len() == 1).then_some(())
    });

    offer(1);
    server
        .running
        .until(|it| it.log.contains("no update is taken"));
    // A store that lies holds up no new config.
    let hang_up = || shell(stage, &format!("kill -HUP {id}"));
    let warnings = |it: &Outcome| it.log.matches("no update is taken").count();
    let before = warnings(&server.running.outcome());
    hang_up();
    server.running.until(|it| warnings(it) > before);
    offer(3);
    // It is tried again without a SIGHUP.
    server.await_events("update_failed", 2);
    assert!(server.events("reload_failed").is_empty());
    readers_of(id)
        .iter()
        .for_each(|it| _ = shell(stage, &format!("kill -9 {it}")));
    // A new sandbox of the version that works boots from the reader which has started again.
    let ready = server.events("sandbox_ready").len();
    if has_kvm {
        let monitor = server.events("sandbox_ready")[ready - 1]["pid"].clone();
        shell(stage, &format!("kill -9 {monitor}"));
        server.await_events("sandbox_ready", ready + 1);
    }
    assert_eq!(call(), 2);

    output_of(&mut jumpjack(stage, "image keygen next"));
    shell(stage, "sed -i s/key.pub/next.pub/ serve.toml");
    hang_up();
    server.await_events("reload_failed", 1);
    let refusal = "signed by a key that is not trusted";
    server.running.until(|it| it.log.contains(refusal));
    server.stop();
}

/// It is started as a user starts it, and so may have to reach its readers from the emulated host.
#[test]
#[ignore = "scripts/test --long runs it"]
fn a_server_rolls_over_to_each_new_version_that_works() {
    Stage::here(|stage| {
        link_builds(stage);
        publish_versions(stage);
        follow_versions(stage, false);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn jailed_monitors_reach_their_reader_directly() {
    with_emulated_host(publish_versions, |stage| follow_versions(stage, true));
}
