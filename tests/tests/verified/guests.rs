//! Real guests on verified images.

use std::process::Command;
use std::time::Duration;

use jumpjack_tests::verified::{
    Attached, empty_cache, jumpjack, link_builds, manifest, publish, readers_of, start_up_set,
};
use jumpjack_tests::{
    Running, Stage, busybox_folder, kernel, output_of, with_emulated_host, with_kvm,
};

use crate::mock::{Fault, Mock};
use crate::{assert_refused, cached_files, damage, disk_of, in_folder, noise, shell};

const CHECKSUM: &str = "sha256sum </dev/vda";

fn busybox_root(stage: &Stage) {
    link_builds(stage);
    stage.link("kernel", kernel("microvm"));
    shell(
        stage,
        &format!("cp -R {}/. root", busybox_folder().display()),
    );
    stage.write("root/data", noise(1, 4 << 20));
}

/// What a guest must print for [`CHECKSUM`].
fn checksum(stage: &Stage) -> String {
    disk_of(stage, "app");
    shell(stage, "sha256sum <app.ext4")
}

fn run(stage: &Stage, image: &str, script: &str) -> Command {
    let mut command = jumpjack(stage, &format!("run --trust key.pub --rootfs {image}"));
    command.args(["--", "sh", "-c", script]);
    command
}

#[test]
fn a_guest_boots_from_nothing_in_few_requests_and_later_without_the_store() {
    Stage::here(|stage| {
        busybox_root(stage);
        publish(stage, "root --name app --kernel kernel -- wc /bin/busybox");
        let (mock, set) = (Mock::start(stage), start_up_set(&manifest(stage, "app")));
        assert!(
            (1 << 19..3 << 20).contains(&set.iter().map(|it| it.1).sum::<u64>()),
            "{set:?}"
        );
        let mut uname = jumpjack(
            stage,
            &format!("run --trust key.pub --rootfs {} uname", mock.image("app")),
        );
        assert_eq!(output_of(&mut uname), "Linux\n");
        let answers = mock.answers();
        assert!(
            answers.len() <= 20 && answers.iter().any(|it| it.0.ends_with("kernel.blocks")),
            "{answers:?}"
        );

        mock.fail(Fault::Down, "");
        let output = run(stage, &mock.image("app"), "uname; cat /data")
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.stdout == b"Linux\n" && output.status.code() == Some(1),
            "{log}"
        );
        for words in [
            "the last one accepted",
            "a read gets an I/O error",
            "cat: read error: Input/output error",
        ] {
            assert!(log.contains(words), "{log}");
        }

        // The kernel is checked before any monitor starts.
        cached_files(stage).iter().for_each(|it| _ = damage(it, 1));
        assert_refused(&mut uname, "cannot use the kernel of");
        mock.mend();
        let other_kernel = format!(
            "run --kernel kernel --trust key.pub --rootfs {}",
            mock.image("app")
        );
        assert_refused(&mut jumpjack(stage, &other_kernel), "boots with no other");
    });
}

#[test]
fn a_root_is_verified_if_and_only_if_a_key_is_trusted() {
    crate::with_app(|stage, _| {
        let image = in_folder(stage, "app");
        for (words, cause) in [
            (format!("run --rootfs {image}"), "no key is trusted"),
            (
                format!(
                    "serve --listen 127.0.0.1:0 --kernel {} --function f={image}",
                    kernel("microvm").display()
                ),
                "no key is trusted",
            ),
            (
                "run --rootfs root --trust key.pub".into(),
                "nothing would be checked",
            ),
            (
                "serve --function f=root --trust key.pub".into(),
                "nothing would be checked",
            ),
        ] {
            assert_refused(&mut jumpjack(stage, &words), cause);
        }
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_guest_only_waits_while_its_reader_is_killed_and_its_cache_is_changed() {
    Stage::here(|stage| {
        busybox_root(stage);
        publish(stage, "root --name app --no-start-up-set");
        let (mock, right) = (Mock::start(stage), checksum(stage));
        let script =
            format!("for i in 1 2 3 4; do echo 3 >/proc/sys/vm/drop_caches; {CHECKSUM}; done");
        let mut running =
            Running::spawn(stage, "run.", &mut run(stage, &mock.image("app"), &script));
        for pause in noise(5, 4096) {
            if running.outcome().status.is_some() {
                break;
            }
            std::thread::sleep(Duration::from_millis(u64::from(pause) * 4));
            for reader in readers_of(running.child.id()) {
                cached_files(stage)
                    .iter()
                    .for_each(|it| _ = damage(it, u64::from(pause) % 20));
                // It may have ended with the run.
                shell(stage, &format!("kill -9 {reader} || true"));
            }
        }
        let outcome = running.wait();
        assert_eq!(
            (outcome.status, &outcome.console),
            (Some(0), &right.repeat(4)),
            "{outcome}"
        );
        assert!(outcome.log.contains("its reader starts again"), "{outcome}");
    });
}

/// With a KVM of its own, the monitor gets the kernel as a descriptor and connects to the reader itself.
#[test]
#[ignore = "scripts/test --long runs it"]
fn the_recording_is_reproducible_and_a_native_run_boots_the_sealed_kernel() {
    let set_up = |stage: &Stage| {
        busybox_root(stage);
        shell(
            stage,
            "echo user:x:1234:99::/:/bin/sh >>root/etc/passwd; mkdir shared",
        );
        publish(stage, "root --name app --kernel kernel -- wc /data");
        shell(stage, "mv store first");
        publish(stage, "root --name app --kernel kernel -- wc /data");
        shell(stage, "diff -r first store");
        stage.write("right", checksum(stage));
        let words = format!(
            "run --trust key.pub --rootfs {} -u user -v shared:/shared stat -c %u:%g /shared",
            in_folder(stage, "app")
        );
        assert_eq!(output_of(&mut jumpjack(stage, &words)), "1234:99\n");
    };
    with_kvm(set_up, |stage| {
        let mut command = run(
            stage,
            &in_folder(stage, "app"),
            &format!("{CHECKSUM}; read -r _"),
        );
        command
            .env("XDG_CACHE_HOME", stage.local("cache"))
            .env("XDG_STATE_HOME", stage.local("state"));
        let mut running =
            Running::spawn(stage, "run.", command.stdin(std::process::Stdio::piped()));
        running.wait_for(&std::fs::read_to_string(stage.path("right")).unwrap());
        let open = shell(stage, &format!("ls -l /proc/{}/fd", running.child.id()));
        assert!(open.contains("/memfd:kernel"), "{open}");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_guest_sees_the_right_disk_whatever_the_damage_and_then_needs_no_store() {
    let set_up = |stage: &Stage| {
        stage.link("kernel", kernel("microvm"));
        shell(
            stage,
            &format!("cp -R {}/. root", busybox_folder().display()),
        );
        stage.write("root/data", noise(1, 4 << 20));
        stage.write(
            "root/check",
            format!("#!/bin/sh\necho checksum=$({CHECKSUM})\nreboot -f\n"),
        );
        shell(stage, "chmod +x root/check");
        publish(stage, "root --name app --no-start-up-set");
        stage.write("right", checksum(stage));
    };
    with_emulated_host(set_up, |shared| {
        let right = std::fs::read_to_string(shared.path("right")).unwrap();
        Stage::here(|stage| {
            shell(
                stage,
                &format!(
                    "cp -RL {}/store {0}/key.pub {0}/kernel {0}/app.ext4 .",
                    shared.folder().display()
                ),
            );
            let (mock, copy) = (Mock::start(stage), stage.path("copy"));
            let boot = |has_store: bool| {
                let mut attached =
                    Attached::start(stage, &format!("{} --local copy", mock.image("app")));
                let config = serde_json::json!({
                    "boot-source": {"kernel_image_path": "kernel", "boot_args": "console=ttyS0 quiet reboot=k panic=-1 init=/check"},
                    "drives": [{"drive_id": "root", "path_on_host": attached.uri(), "is_root_device": true, "is_read_only": true}],
                });
                stage.write("config.json", config.to_string());
                let outcome =
                    Running::start(stage, &["--no-api", "--config-file", "config.json"]).wait();
                assert!(
                    outcome
                        .console
                        .contains(&format!("checksum={}", &right[..64])),
                    "{outcome}"
                );
                let log = attached.await_message("the local copy is whole");
                assert_eq!(log.contains("the last one accepted"), !has_store, "{log}");
                shell(stage, "cmp copy app.ext4");
            };
            for percent in [None, Some(0), Some(1), Some(10), Some(50), Some(100)] {
                empty_cache(stage);
                if let Some(percent) = percent {
                    damage(&copy, percent);
                }
                mock.mend();
                boot(true);
                mock.fail(Fault::Down, "");
                boot(false);
            }
        });
    });
}
