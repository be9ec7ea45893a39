//! Keys, and what `image publish` writes.

use std::fs;
use std::time::Duration;

use jumpjack_tests::verified::{Attached, jumpjack, manifest, publish};
use jumpjack_tests::{Stage, checkout, names_in, output_of};

use crate::{assert_refused, damage, disk_of, in_folder, make_root, noise, shell, with_app};

#[test]
fn veritysetup_and_openssl_agree_with_what_is_published() {
    Stage::here(|stage| {
        make_root(stage);
        // For a tree of three levels.
        shell(
            stage,
            "yes | head -c 70M >root/large; openssl genpkey -algorithm ed25519 -out key; openssl pkey -in key -pubout -out key.pub",
        );
        publish(stage, "root --name app --no-start-up-set");
        disk_of(stage, "app");
        let root = manifest(stage, "app")["disk"]["root_hash"]
            .as_str()
            .unwrap()
            .to_owned();
        let verify = format!("veritysetup verify app.ext4 store/app/1/disk.tree {root}");
        shell(
            stage,
            &format!(
                "{verify}; e2fsck -fn app.ext4; mkdir out; debugfs -R 'rdump / out' app.ext4; diff -r -x lost+found root out"
            ),
        );
        damage(&stage.path("app.ext4"), 1);
        shell(stage, &format!("if {verify}; then exit 1; fi"));
        shell(stage, "sed 1d store/app/manifest >body; head -1 store/app/manifest | cut -d' ' -f3 | tr a-f A-F | basenc -d --base16 >signature
            openssl pkeyutl -verify -pubin -inkey key.pub -rawin -in body -sigfile signature");
    });
}

#[test]
fn a_key_is_private_and_is_never_replaced_or_published() {
    with_app(|stage, _| {
        let script = "stat -c %a key; openssl pkey -in key -pubout | cmp - key.pub; cp key.pub lone.pub; cat key";
        let before = shell(stage, script);
        assert!(before.starts_with("600\n"));
        for name in ["key", "lone"] {
            assert_refused(
                &mut jumpjack(stage, &format!("image keygen {name}")),
                "never replaced",
            );
        }
        assert!(shell(stage, script) == before && !stage.path("lone").exists());
        shell(
            stage,
            "cp key root/etc; cp key store; printf '\\357\\273\\277' >saved.pub; sed 's/$/\\r/' key.pub >>saved.pub",
        );
        for key in ["root/etc/key", "store/key"] {
            let words = format!("image publish root --name app --key {key} --to store");
            assert_refused(&mut jumpjack(stage, &words), "would be published too");
        }
        output_of(&mut jumpjack(
            stage,
            &format!("image pull {} --trust saved.pub", in_folder(stage, "app")),
        ));
    });
}

#[test]
fn the_same_input_gives_the_same_store_and_mends_a_damaged_one() {
    with_app(|stage, _| {
        shell(stage, "mv store first; cp -a root copy");
        publish(stage, "copy --name app --no-start-up-set");
        assert!(
            publish(stage, "root --name app --no-start-up-set")
                .starts_with("unchanged: version 1 ")
        );
        shell(stage, "diff -r first store");
        let verify = || {
            jumpjack(
                stage,
                &format!("image verify {} --trust key.pub", in_folder(stage, "app")),
            )
        };
        assert!(output_of(&mut verify()).contains("disk in the store: 0 of "));
        for (version, file) in (1..).zip(["blocks", "tree"]) {
            damage(
                &stage.path(&format!("store/app/{version}/disk.{file}")),
                100,
            );
            assert_refused(&mut verify(), "publish it again");
            assert!(publish(stage, "root --name app --no-start-up-set").starts_with("published"));
            output_of(&mut verify());
        }
    });
}

#[test]
fn a_killed_publisher_leaves_whole_versions_and_their_readers_go_on() {
    with_app(|stage, first| {
        let (image, mut pause) = (in_folder(stage, "app"), Duration::from_millis(1));
        let old = Attached::start(stage, &image);
        stage.write("root/new", noise(40, 4 << 20));
        while manifest(stage, "app")["version"] == 1 {
            let words = "image publish root --name app --key key --to store --no-start-up-set";
            let mut publisher = jumpjack(stage, words)
                .stdout(std::process::Stdio::null())
                .spawn()
                .unwrap();
            std::thread::sleep(pause);
            publisher.kill().and_then(|()| publisher.wait()).unwrap();
            pause = pause.mul_f32(1.5);
            let mut verify = jumpjack(stage, &format!("image verify {image} --trust key.pub"));
            output_of(verify.env("XDG_CACHE_HOME", stage.path("other-cache")));
        }
        assert!(old.client().read_all().unwrap() == first);
        publish(stage, "root --name app --no-start-up-set");
        let is_left = |it: &String| it != "manifest" && it.parse::<u32>().is_err();
        jumpjack_tests::eventually("no work is left", || {
            (!names_in(stage.path("store/app")).iter().any(is_left)).then_some(())
        });
    });
}

#[test]
fn an_ext4_file_loses_only_its_free_blocks_and_a_container_keeps_its_settings() {
    Stage::here(|stage| {
        make_root(stage);
        shell(stage, "echo a-deleted-secret >root/secret; mke2fs -q -t ext4 -d root fresh 20M; cp fresh used; debugfs -w -R 'rm secret' used
            cp fresh dirty; debugfs -w -R 'feature needs_recovery' dirty; grep -q a-deleted-secret used
            umoci init --layout oci; umoci new --image oci:v1; umoci insert --rootless --image oci:v1 root /
            umoci config --image oci:v1 --config.entrypoint /start --config.env A=b");
        for (image, name) in [
            ("fresh", "fresh"),
            ("used", "used"),
            ("oci:v1", "container"),
        ] {
            publish(stage, &format!("{image} --name {name} --no-start-up-set"));
            disk_of(stage, name);
            shell(stage, &format!("e2fsck -fn {name}.ext4"));
        }
        shell(
            stage,
            "cmp fresh fresh.ext4; if grep -q a-deleted-secret used.ext4; then exit 1; fi",
        );
        let settings = &manifest(stage, "container")["settings"];
        assert_eq!(
            [&settings["Entrypoint"][0], &settings["Env"][0]],
            ["/start", "A=b"]
        );
        for (words, cause) in [
            ("dirty --name dirty", "was not unmounted"),
            ("root --name ../up", "cannot be an image's name"),
            ("root --name b --base fresh", "from an ext4 file"),
            ("root --name used --as-version 1", "has version 1 already"),
            ("missing --name missing", "No such file"),
        ] {
            let words = format!("image publish --key key --to store --no-start-up-set {words}");
            assert_refused(&mut jumpjack(stage, &words), cause);
        }
        assert_eq!(
            names_in(stage.path("store")),
            ["container", "fresh", "used"]
        );
    });
}

/// The archive has a store, its public key, and the floor that a reader of it has recorded.
#[test]
fn a_store_and_a_floor_of_format_1_open() {
    Stage::here(|stage| {
        let archive = checkout().join("tests/tests/verified/format-1.tar.gz");
        shell(stage, &format!("tar -xf {}", archive.display()));
        let pull = format!(
            "image pull {} --trust key.pub --local disk",
            in_folder(stage, "app")
        );
        output_of(&mut jumpjack(stage, &pull));
        assert_eq!(
            shell(stage, "debugfs -R 'cat greeting' disk"),
            "hello again\n"
        );
        fs::copy(
            stage.path("store/app/1/manifest"),
            stage.path("store/app/manifest"),
        )
        .unwrap();
        assert_refused(&mut jumpjack(stage, &pull), "version 2 has been accepted");
    });
}
