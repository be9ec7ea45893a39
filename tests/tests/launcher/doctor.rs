//! `jumpjack doctor`, and where an installed launcher looks for its parts.

use std::fs;
use std::process::Command;

use jumpjack_tests::{kernel, output_of, programs};
use tempfile::TempDir;

use crate::launch::{CommandExt, is_native, jumpjack, jumpjack_at, run};

#[test]
fn a_complete_host_is_told_how_its_guests_boot() {
    run();
    let outcome = jumpjack("doctor").outcome().expect_code(0);
    let verdict = if is_native() {
        "on this host's own KVM"
    } else {
        "on the emulated host"
    };
    assert!(outcome.stdout.contains(verdict), "{}", outcome.stdout);
}

#[test]
fn the_self_test_passes_with_avx_across_its_snapshots_and_names_no_path() {
    run();
    let report = jumpjack("doctor")
        .arg("--self-test")
        .outcome()
        .expect_code(0)
        .stdout;
    for check in [
        "boot",
        "snapshot",
        "clocks",
        "registers  AVX",
        "layout",
        "drive",
        "vsock",
    ] {
        assert_eq!(
            report.matches(&format!("\nok     {check}")).count(),
            2,
            "{report}"
        );
    }
    assert!(
        report.contains("4 vCPUs") && report.ends_with("Every check passed.\n"),
        "{report}"
    );
    assert_eq!(report.contains("emulated"), !is_native(), "{report}");
    assert!(!report.contains('/'), "{report}");
}

/// The report of a self-test that must fail, with the script `monitor` in place of the monitor.
fn failed_self_test(monitor: &str) -> String {
    let prefix = TempDir::new().unwrap();
    let script = r#"
        install -D "$1" bin/jumpjack
        install -D "$2" share/jumpjack/microvm
        printf %s "$3" >bin/jumpjack-vmm
        chmod +x bin/jumpjack-vmm
    "#;
    let mut install = Command::new("sh");
    install.args(["-ec", script, "sh"]).current_dir(&prefix);
    install.arg(&programs().launcher).arg(kernel("microvm"));
    output_of(install.arg(monitor));
    let mut doctor = jumpjack_at(&prefix.path().join("bin/jumpjack"), "doctor");
    doctor.env("REAL_MONITOR", &programs().monitor);
    doctor.arg("--self-test").outcome().expect_code(1).stdout
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn the_self_test_notices_a_restore_that_loses_half_of_each_avx_register() {
    let report = failed_self_test(
        r#"#!/usr/bin/env python3
import json, os, pathlib, struct, sys, zlib
if (path := pathlib.Path("state")).exists():
    whole = path.read_bytes()
    state = json.loads(whole[64:])
    for vcpu in state["vcpus"]:
        vcpu["extended"][576:832] = [0] * 256
    body = json.dumps(state).encode()
    path.write_bytes(whole[:20] + struct.pack("<IQ", zlib.crc32(body), len(body)) + whole[32:64] + body)
os.execv(os.environ["REAL_MONITOR"], sys.argv)
"#,
    );
    let failures = report.matches("\nFAILED registers  the AVX").count();
    assert_eq!(failures, 2, "{report}");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_self_test_that_fails_shows_the_monitors_words() {
    let report = failed_self_test("#!/bin/sh\necho a broken monitor; exit 3\n");
    for words in [
        "FAILED boot",
        "exit status: 3",
        "    a broken monitor",
        "A check failed",
    ] {
        assert!(report.contains(words), "{report}");
    }
}

#[test]
fn each_missing_part_comes_with_its_fix_and_is_then_found_under_the_prefix() {
    let prefix = TempDir::new().unwrap();
    let (bin, share) = (
        prefix.path().join("bin"),
        prefix.path().join("share/jumpjack"),
    );
    // By another process: a file that ours has open for writing, however briefly, may not run.
    let mut install = Command::new("install");
    install
        .arg("-D")
        .arg(jumpjack("doctor").get_program())
        .arg(bin.join("jumpjack"));
    assert!(install.status().unwrap().success());
    let report = || {
        let mut doctor = jumpjack_at(&bin.join("jumpjack"), "doctor");
        doctor
            .env("PATH", "/nowhere")
            .env("XDG_CACHE_HOME", prefix.path());
        doctor.outcome().expect_code(1).stdout
    };

    let before = report();
    for fix in [
        "install qemu-system-x86",
        "kernels/build host",
        "scripts/install",
        "kernels/build microvm",
        "rootfs/build",
    ] {
        assert!(before.contains(fix), "no {fix:?} in:\n{before}");
    }
    fs::create_dir_all(&share).unwrap();
    for name in ["host", "microvm", "busybox.ext4"] {
        fs::write(share.join(name), "").unwrap();
    }
    let after = report();
    for subject in ["host kernel", "guest kernel", "guest root"] {
        assert!(after.contains(&format!("ok    {subject}")), "{after}");
    }
}
