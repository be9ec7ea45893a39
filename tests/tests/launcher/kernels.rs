//! Kernels, their modules and their layouts, and the commands that inspect files.

use std::process::Command;

use jumpjack_tests::{checkout, debian_kernel, output_of, programs, seed};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::doctor::install;
use crate::launch::{CommandExt, default_kernel, jumpjack, jumpjack_at, run};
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
    let mut command = with_debian(run(), "6.1");
    command.arg("--modules").arg(modules.path());
    let refused = command.args(["--scratch", "1G"]).outcome();
    refused.expect_code(125).expect_stderr(&["no overlayfs"]);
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

fn json_of(command: &mut Command) -> Value {
    serde_json::from_str(&output_of(command.arg("--json"))).unwrap()
}

#[test]
fn inspect_and_symbols_default_to_the_kernel_that_run_boots() {
    let (default, seed, empty) = (default_kernel(), seed(7), TempDir::new().unwrap());
    for words in [&["inspect"][..], &["symbols", "--seed", &seed]] {
        let named = output_of(jumpjack("kernel").args(words).arg(&default));
        assert!(!named.is_empty());
        assert!(
            output_of(jumpjack("kernel").args(words)) == named,
            "{words:?}"
        );

        // Far from its prefix, and with an empty cache.
        let alone = empty.path().join("bin/jumpjack");
        install(&programs().launcher, &alone);
        let mut command = jumpjack_at(&alone, "kernel");
        let outcome = command
            .args(words)
            .env("XDG_CACHE_HOME", empty.path())
            .outcome();
        let help = ["no default kernel", "give a kernel's path"];
        outcome.expect_code(1).expect_stderr(&help);
    }
}

#[test]
fn a_kernels_json_has_the_numbers_of_its_report() {
    let default = default_kernel();
    let words = ["inspect", "--memory", "1G"];
    let text = output_of(jumpjack("kernel").args(words));
    let found = json_of(jumpjack("kernel").args(words));
    let expected = json!({"path": default, "format": "prepared", "allows": "fgkaslr", "memory_mib": 1024, "lacks": []});
    assert_has(&found, &expected);
    let number = |pointer| found.pointer(pointer).and_then(Value::as_f64).unwrap();
    for words in [
        found["release"].as_str().unwrap().to_owned(),
        format!(
            "{:.1} bits ({} slots)",
            number("/bases/virtual_bits"),
            number("/bases/virtual_slots")
        ),
        format!("({} slots in 1024 MiB)", number("/bases/physical_slots")),
        format!("({} pieces of text", number("/function_order/pieces")),
        format!(
            "{} of {} bytes",
            number("/text/fixed_bytes"),
            number("/text/total_bytes")
        ),
    ] {
        assert!(text.contains(&words), "no {words:?} in:\n{text}");
    }

    let debian = debian_kernel("6.12").join("vmlinuz");
    let found = json_of(jumpjack("kernel").arg("inspect").arg(debian));
    let expected =
        json!({"format": "bzimage", "allows": "kaslr", "function_order": null, "text": null});
    assert_has(&found, &expected);
    let lacks = found["lacks"].as_array().unwrap();
    assert!(lacks.iter().any(|it| it["option"] == "CONFIG_VIRTIO_BLK"));
}

#[track_caller]
fn assert_has(found: &Value, expected: &Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(found.get(name), Some(value), "{name} in {found}");
    }
}

#[test]
fn a_stored_snapshots_files_are_described_in_json() {
    let folder = TempDir::new().unwrap();
    let archive = checkout().join("tests/tests/api/snapshot-format-2.tar.gz");
    output_of(
        Command::new("tar")
            .arg("-xf")
            .arg(archive)
            .current_dir(&folder),
    );
    let inspect = |files: &[&str]| {
        let mut command = jumpjack("snapshot");
        command.arg("inspect").args(files).current_dir(&folder);
        command
    };
    let (first, diff) = ("4f36e0b9945ebaf7", "ec80a06416ca683a");
    let state = json_of(&mut inspect(&["first.state", "first.memory"]));
    let expected = json!({
        "file": "state", "format": 2, "snapshot": first, "kind": "whole", "vcpus": 2, "memory_mib": 32,
        "randomization": "kaslr", "drives": [{"id": "root", "path": "disk"}], "pmem": [], "origin": null,
    });
    assert_has(&state, &expected);
    assert!(state["age_seconds"].is_u64(), "{state}");
    let memory = json_of(&mut inspect(&["diff.memory"]));
    let expected = json!({"file": "memory", "snapshot": diff, "kind": "diff", "follows": [first], "memory_mib": 32});
    assert_has(&memory, &expected);
    assert!(memory["disk_kib"].is_u64(), "{memory}");
    let expected = json!({"kind": "diff", "diff_number": 1, "origin": first});
    assert_has(&json_of(&mut inspect(&["diff.state"])), &expected);
    assert_eq!(json_of(&mut inspect(&["killed.state"]))["journal_kib"], 864);

    let mut mismatch = inspect(&["diff.state", "first.memory", "--json"]);
    assert_eq!(mismatch.outcome().expect_code(1).stdout, "");
}
