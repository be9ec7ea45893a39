//! Registries that fail, and images that are not what they claim.

use std::fs;
use std::time::Duration;

use jumpjack_error::ErrorKind;
use jumpjack_image::cache::PARTS;
use serde_json::{Value, json};

use crate::Scene;
use crate::proxy::{Answer, Pace, Request};

/// Lets the large layer break off, and gives how much of it was kept.
fn break_off(scene: &Scene) -> u64 {
    (scene.proxy).answer_for(scene.layer(1), |it| it.forward().paced(Pace::Cut));
    let cause = format!("layer 2 of 2: {} broke off after", scene.proxy.host);
    let error = scene.user.fail("missing", &scene.name, &cause);
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let partial = scene.entry(1) + ".part";
    let mut expected = [scene.entry(0), partial.clone()];
    expected.sort();
    assert_eq!(scene.user.cached(), expected);
    scene.proxy.take("");
    scene.proxy.answer(|it| it.forward());
    scene.user.cache().join(partial).metadata().unwrap().len()
}

#[track_caller]
fn assert_refused(scene: &Scene, name: &str, cause: &str) {
    scene.user.fail("missing", name, cause);
    assert_eq!(scene.user.cached(), [""; 0], "{cause}");
}

fn with_a_changed_byte(request: Request) -> Answer {
    let mut answer = request.forward();
    answer.body[30] ^= 1;
    answer
}

#[test]
fn a_download_that_broke_off_is_continued() {
    let scene = Scene::new();
    let kept = break_off(&scene);
    assert_eq!(
        kept,
        scene.manifest["layers"][1]["size"].as_u64().unwrap() / 2
    );
    scene.assert_pulls("missing", &scene.name);
    let requests = scene.proxy.take(scene.layer(1));
    let ranges: Vec<_> = requests.iter().map(|it| it.header("range")).collect();
    assert_eq!(ranges, [Some(&*format!("bytes={kept}-"))]);
    assert!(!scene.user.cached().concat().contains(".part"));
}

#[test]
fn a_registry_that_ignores_the_range_starts_the_download_again() {
    let scene = Scene::new();
    break_off(&scene);
    scene.proxy.answer(|mut request| {
        request.headers.retain(|it| it.0 != "range");
        request.forward()
    });
    scene.assert_pulls("missing", &scene.name);
}

#[test]
fn a_partial_download_is_pruned_and_a_damaged_one_is_removed() {
    let scene = Scene::new();
    break_off(&scene);
    let layers = PARTS.iter().find(|part| part.name == "layers").unwrap();
    assert_eq!(layers.prune(&scene.user.cache(), 0).unwrap().len(), 2);
    break_off(&scene);
    fs::write(scene.user.cache().join(scene.entry(1) + ".part"), "rot").unwrap();
    (scene.user).fail("missing", &scene.name, "does not match its digest");
    scene.assert_pulls("missing", &scene.name);
}

#[test]
fn whatever_does_not_match_its_digest_is_refused_and_leaves_nothing() {
    let scene = Scene::new();
    let config = scene.manifest["config"]["digest"].as_str().unwrap();
    for (part, cause) in [
        (scene.layer(1), "layer 2 of 2: it does not match its digest"),
        (config, &format!("it does not match its digest {config}")),
        ("/manifests/", "a manifest that does not match its digest"),
    ] {
        scene.proxy.answer_for(part, with_a_changed_byte);
        assert_refused(&scene, &scene.name, cause);
    }
    // This answer has no digest of its own, so only the name's can show it up.
    let manifest = scene.manifest.to_string();
    (scene.proxy).answer_for("/manifests/", move |_| {
        Answer::new("200 OK", manifest.clone())
    });
    let pinned = format!("{}@sha256:{}", scene.name, "0".repeat(64));
    assert_refused(&scene, &pinned, "a manifest that does not match its digest");
}

#[test]
fn an_image_that_cannot_be_converted_leaves_nothing() {
    let scene = Scene::new();
    scene.registry.script(
        "image bad base; tar -cPf bad.tar --transform 's,^,../,' base
        umoci raw add-layer --image layout:bad bad.tar; push bad",
    );
    assert_refused(&scene, &scene.proxy.name("bad"), "could leave the image");
}

#[test]
fn sizes_are_held_to_the_manifest_and_to_the_limits() {
    let scene = Scene::new();
    let changes: [(_, Value, _); 5] = [
        (
            "/config/size",
            json!(5 << 20),
            "larger than the limit of 4 MiB",
        ),
        (
            "/config/mediaType",
            json!("x".repeat(5 << 20)),
            "larger than the limit of 4 MiB",
        ),
        (
            "/layers/1/size",
            json!(u64::MAX),
            "larger than the limit of 20 GiB",
        ),
        ("/layers/1/size", json!(1000), "it is not 1000 bytes long"),
        (
            "/layers/1/digest",
            json!("sha256:../\x1b[2J"),
            "../\\u{1b}[2J\" is not a SHA-256",
        ),
    ];
    for (field, value, cause) in changes {
        let mut manifest = scene.manifest.clone();
        *manifest.pointer_mut(field).unwrap() = value;
        (scene.proxy).answer_for("/manifests/", move |_| {
            Answer::new("200 OK", manifest.to_string())
        });
        assert_refused(&scene, &scene.name, cause);
    }
    for (part, status, cause) in [
        ("/manifests/", "200 OK", "far too large"),
        (scene.layer(0), "500 Oh", "far too large"),
        (scene.layer(0), "200 OK", "bytes long, as its manifest says"),
    ] {
        (scene.proxy).answer_for(part, |_| Answer::new(status, "").paced(Pace::Endless));
        assert_refused(&scene, &scene.name, cause);
    }
}

#[test]
fn each_refusal_of_a_registry_has_its_own_message() {
    let scene = Scene::new();
    assert_refused(&scene, &scene.proxy.name("v9"), "does not have it");
    assert_refused(&scene, &scene.proxy.name("v 1"), "no name of an image");
    for (status, cause) in [
        ("429 Later", "has had too many requests"),
        ("503 Down", "answers with HTTP status 503"),
        ("200 OK", "expected value"),
    ] {
        (scene.proxy).answer_for("/manifests/", |_| Answer::new(status, "<html>"));
        assert_refused(&scene, &scene.name, cause);
    }
    // A port that is bound and does not listen refuses, and no other test can take it.
    let socket = rustix::net::socket(
        rustix::net::AddressFamily::INET,
        rustix::net::SocketType::STREAM,
        None,
    )
    .unwrap();
    rustix::net::bind(
        &socket,
        &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap(),
    )
    .unwrap();
    let closed = std::net::TcpListener::from(socket);
    let name = format!("docker://{}/app", closed.local_addr().unwrap());
    assert_refused(&scene, &name, "Connection refused");
}

#[test]
fn a_registry_that_stalls_is_given_up() {
    let scene = Scene::new();
    let (layer, long) = (scene.layer(1), Duration::from_secs(60));
    let assert_stalls = || {
        let error = scene.user.fail(layer, &scene.name, "has stopped answering");
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    };
    (scene.proxy).answer_for(layer, move |_| {
        Answer::new("200 OK", [0; 1000]).paced(Pace::Pause(long))
    });
    assert_stalls();
    scene.proxy.answer(move |_| {
        std::thread::sleep(long);
        Answer::new("200 OK", "")
    });
    assert_stalls();
}
