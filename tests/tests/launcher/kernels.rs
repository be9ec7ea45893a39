//! Kernels, their modules and their layouts.

use std::process::Command;

use jumpjack_tests::debian_kernel;
use tempfile::TempDir;

use crate::launch::{CommandExt, run};
use crate::roots::{Cache, bare_root};

const TEXT_ADDRESS: &str = "grep -m1 ' _text$' /proc/kallsyms";

pub fn with_debian(mut command: Command, series: &str) -> Command {
    command
        .arg("--kernel")
        .arg(debian_kernel(series).join("vmlinuz"));
    command
}

#[test]
fn debians_6_12_runs_with_its_modules_and_is_prepared_once() {
    let cache = Cache::new();
    let launch = || {
        with_debian(cache.run(), "6.12")
            .arg("--modules")
            .arg(debian_kernel("6.12").join("modules"))
            .args(["--randomization", "kaslr"])
            .script("touch /writable && uname -r")
            .launch()
    };
    // Both find the cache empty.
    for launch in [launch(), launch()] {
        let outcome = launch.finish().expect_code(0);
        assert!(outcome.stdout.starts_with("6.12."), "{}", outcome.stdout);
        assert_eq!(outcome.stderr, "");
    }

    let prepared = cache.files();
    assert!(!prepared.is_empty());
    launch().await_hypervisor();
    assert_eq!(cache.files(), prepared);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn debians_6_1_without_overlayfs_has_a_read_only_root_and_a_writable_tmp() {
    let (modules, root) = (TempDir::new().unwrap(), bare_root());
    let all = debian_kernel("6.1").join("modules/kernel");
    let parts = ["drivers/virtio", "drivers/block", "net/vmw_vsock"].map(|part| all.join(part));
    assert!(
        Command::new("cp")
            .arg("-r")
            .args(parts)
            .arg(modules.path())
            .status()
            .unwrap()
            .success()
    );
    let script = "echo x >/note || echo x >/new || echo x >/usr/new || echo x >/tmp/new && \
                  read -r a </note && read -r b </tmp/new && read -r c </proc/version && echo $a $b $c";
    let outcome = with_debian(run(), "6.1")
        .arg("--modules")
        .arg(modules.path())
        .arg("--rootfs")
        .arg(root.path())
        .script(script)
        .outcome()
        .expect_code(0);
    assert!(
        outcome.stdout.starts_with("first x Linux version 6.1."),
        "{}",
        outcome.stdout
    );
    assert_eq!(
        outcome.stderr.matches("Read-only file system").count(),
        3,
        "{}",
        outcome.stderr
    );
}

#[test]
fn missing_or_foreign_modules_are_refused_by_name() {
    let empty = TempDir::new().unwrap();
    let refusal = |folder| {
        let outcome = with_debian(run(), "6.12")
            .arg("--modules")
            .arg(folder)
            .outcome();
        outcome.expect_code(125)
    };
    refusal(empty.path().to_owned()).expect_stderr(&[
        "virtio_mmio, virtio_blk, vmw_vsock_virtio_transport",
        "--modules",
    ]);
    refusal(debian_kernel("6.1").join("modules")).expect_stderr(&["is Linux 6.12.", "is for 6.1."]);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_shown_seed_repeats_its_layout() {
    let first = run()
        .arg("--show-seed")
        .script(TEXT_ADDRESS)
        .outcome()
        .expect_code(0);
    let seed = first
        .stderr
        .strip_prefix("jumpjack: seed ")
        .unwrap()
        .trim_end();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{seed}\r\n")).unwrap();
    let second = run()
        .arg("--seed-file")
        .arg(file.path())
        .script(TEXT_ADDRESS)
        .outcome()
        .expect_code(0);
    assert!(first.stdout.starts_with("ffffffff"), "{}", first.stdout);
    assert_eq!(
        (second.stdout, second.stderr),
        (first.stdout, String::new())
    );
}

#[test]
fn the_monitors_warning_reaches_the_user() {
    let outcome = run()
        .args(["--boot-args", "nokaslr"])
        .script(TEXT_ADDRESS)
        .outcome();
    let outcome = outcome
        .expect_code(0)
        .expect_stderr(&["warning: ", "nokaslr"]);
    assert_eq!(outcome.stdout, "ffffffff81000000 T _text\n");
}

#[test]
fn the_monitors_error_reaches_the_user_once() {
    let outcome = run()
        .args(["--boot-args", "nokaslr", "--randomization", "kaslr"])
        .outcome();
    let outcome = outcome
        .expect_code(125)
        .expect_stderr(&["nokaslr", "\nhelp: "]);
    assert_eq!(
        outcome.stderr.matches("error: ").count(),
        1,
        "{}",
        outcome.stderr
    );
}
