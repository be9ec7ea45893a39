//! What is fetched only once.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use crate::Scene;
use crate::proxy::Pace;

#[test]
fn a_cached_tag_needs_no_registry_until_a_fresh_look_is_asked_for() {
    let mut scene = Scene::new();
    let (user, name) = (&scene.user, &scene.name);
    let first = user.pull("missing", name).disk;
    scene.proxy.take("");
    assert_eq!(user.pull("always", name).disk, first);
    assert!(scene.proxy.take(scene.layer(1)).is_empty());

    scene.registry.script("image v1 base newer; push v1");
    for how in ["missing", "never", "immutable"] {
        let (image, said) = user.watch(how, name);
        assert_eq!((&image.unwrap().disk, &*said), (&first, ""));
    }
    assert!(scene.proxy.take("").is_empty());

    for note in fs::read_dir(user.cache().join("images/sources")).unwrap() {
        let note = fs::File::open(note.unwrap().path()).unwrap();
        note.set_modified(SystemTime::now() - Duration::from_secs(3600))
            .unwrap();
    }
    assert_eq!(user.pull("always", name).read("/newer"), b"in newer\n");
    assert!(scene.proxy.take(scene.layer(0)).is_empty(), "it is shared");
    assert!(!first.exists(), "it is outdated");

    scene.registry.stop();
    fs::remove_dir_all(user.cache().join("layers")).unwrap();
    assert_eq!(user.pull("missing", name).read("/newer"), b"in newer\n");
}

#[test]
fn pulls_at_the_same_time_all_succeed_and_share_each_download() {
    let scene = Scene::new();
    let slowly = Pace::Pause(Duration::from_secs(1));
    (scene.proxy).answer_for(scene.layer(1), move |it| it.forward().paced(slowly));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| scene.assert_pulls("missing", &scene.name));
        }
    });
    assert_eq!(scene.proxy.take(scene.layer(1)).len(), 1);
    let cached = scene.user.cached();
    assert_eq!(
        cached.len(),
        4,
        "an image, the notes, two layers: {cached:?}"
    );
}

#[test]
fn a_layer_that_was_damaged_in_the_cache_is_fetched_again() {
    let scene = Scene::new();
    let disk = scene.user.pull("missing", &scene.name).disk;
    fs::remove_dir_all(disk.parent().unwrap()).unwrap();
    fs::write(scene.user.cache().join(scene.entry(1)), "rot").unwrap();
    scene.assert_pulls("missing", &scene.name);
}

#[test]
fn layers_are_private_and_kept_within_the_bound() {
    let mut scene = Scene::new();
    scene
        .registry
        .script("head -c 1500000 /dev/urandom >huge; image huge huge; push huge");
    scene.user.set("JUMPJACK_CACHE_SIZE", "1M");
    let image = scene.user.pull("missing", &scene.proxy.name("huge"));
    assert_eq!(image.read("/huge").len(), 1_500_000);
    let layers = scene.user.cache().join("layers");
    assert_eq!(
        layers.metadata().unwrap().permissions().mode() & 0o777,
        0o700
    );
    assert_eq!(fs::read_dir(layers).unwrap().count(), 0);
}
