//! `jumpjack doctor`, and where an installed launcher looks for its parts.

use std::env;
use std::fs;
use std::path::Path;
use std::process::Command;

use jumpjack_tests::{kernel, output_of, programs};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::launch::{CommandExt, default_kernel, is_native, jumpjack, jumpjack_at, run};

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

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut checks = report["checks"].as_array().unwrap().iter();
    checks.find(|it| it["name"] == name).expect(name)
}

fn report_of(doctor: &mut Command, status: i32) -> Value {
    serde_json::from_str(&doctor.arg("--json").outcome().expect_code(status).stdout).unwrap()
}

#[test]
fn the_json_agrees_with_the_text_and_kvm_is_ok_only_where_it_boots_linux() {
    run();
    let text = jumpjack("doctor").outcome().expect_code(0).stdout;
    let report = report_of(&mut jumpjack("doctor"), 0);
    let way = if is_native() { "native" } else { "emulated" };
    assert_eq!(report["guests_boot"], way);
    assert_eq!(report["ready"], true);
    assert_eq!(check(&report, "kvm")["ok"], is_native());
    assert_eq!(text.contains("ok    KVM"), is_native(), "{text}");
    let default = default_kernel();
    assert_eq!(check(&report, "guest_kernel")["path"], json!(default));

    let checks = report["checks"].as_array().unwrap();
    let names: Vec<_> = checks.iter().flat_map(|it| it["name"].as_str()).collect();
    assert_eq!(
        names.join(" "),
        "processor kvm huge_pages qemu host_kernel monitor guest_kernel guest_root virtiofsd passt namespaces"
    );
    let lines = text.lines().filter(|line| !line.starts_with(' '));
    for (check, line) in checks.iter().zip(lines) {
        assert_eq!(check["ok"], line.starts_with("ok "), "{line}");
        assert!(line.contains(check["detail"].as_str().unwrap()), "{line}");
    }
    for other in ["--self-test", "--native"] {
        let outcome = jumpjack("doctor").args(["--json", other]).outcome();
        outcome.expect_code(2).expect_stderr(&["--json", other]);
    }
}

/// By another process: a file that ours has open for writing, however briefly, may not run.
pub fn install(file: &Path, destination: &Path) {
    output_of(Command::new("install").arg("-D").arg(file).arg(destination));
}

pub fn install_script(script: &str, destination: &Path) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("#!/bin/sh\n{script}\n")).unwrap();
    install(file.path(), destination);
}

#[test]
fn what_only_an_option_needs_is_reported_and_leaves_the_status_alone() {
    run();
    let prefix = TempDir::new().unwrap();
    let path = |name| prefix.path().join(name);
    install(&programs().launcher, &path("bin/jumpjack"));
    install_script("", &path("bin/jumpjack-vmm"));
    install_script("echo refused >&2; exit 1", &path("bin/unshare"));
    let report_with = |virtiofsd| {
        install_script(virtiofsd, &path("libexec/jumpjack/virtiofsd"));
        let mut doctor = jumpjack_at(&path("bin/jumpjack"), "doctor");
        let folders = format!("{}:{}", path("bin").display(), env::var("PATH").unwrap());
        report_of(doctor.env("PATH", folders), 0)
    };

    let report = report_with("echo virtiofsd 1.13.0");
    assert_eq!(check(&report, "virtiofsd")["version"], "1.13.0");
    for (name, ok, options) in [
        ("virtiofsd", true, json!(["-v"])),
        ("passt", true, json!(["--network user"])),
        ("namespaces", false, json!(["-v", "--network user"])),
    ] {
        let check = check(&report, name);
        assert_eq!((&check["ok"], &check["needed_by"]), (&ok.into(), &options));
        assert_eq!(check["fix"].is_null(), ok, "{check}");
    }
    for (script, cause) in [
        ("echo virtiofsd backend 1.6.1", "1.6.1, which is older"),
        ("echo virtiofsd 1.12.0", "older than 1.13"),
        ("echo virtiofsd version 7.2.0", "written in Rust"),
        ("echo no libseccomp >&2; exit 127", "no libseccomp"),
    ] {
        let report = report_with(script);
        let check = check(&report, "virtiofsd");
        assert_eq!(check["ok"], false);
        assert!(check["detail"].as_str().unwrap().contains(cause), "{check}");
    }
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
    install(&programs().launcher, &bin.join("jumpjack"));
    let doctor = || {
        let mut doctor = jumpjack_at(&bin.join("jumpjack"), "doctor");
        doctor
            .env("PATH", "/nowhere")
            .env("XDG_CACHE_HOME", prefix.path());
        doctor
    };
    let report = || doctor().outcome().expect_code(1).stdout;
    assert_eq!(report_of(&mut doctor(), 1)["ready"], false);

    let before = report();
    for fix in [
        "install qemu-system-x86",
        "kernels/build host",
        "scripts/install",
        "kernels/build microvm",
        "rootfs/build",
        "apt-get install passt",
        "install util-linux",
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
