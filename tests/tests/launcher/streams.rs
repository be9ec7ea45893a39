//! A command in a microVM behaves as a local one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use crate::launch::{CommandExt, Launch, binary_data, is_native, jumpjack, run};

#[test]
fn streams_and_status_pass_unchanged_and_without_noise() {
    let input = binary_data(1 << 20);
    // The sleeper holds both outputs open, and must not keep the launcher waiting.
    let mut launch = run()
        .script("sleep 9999 & cat; printf oops >/dev/stderr; exit 42")
        .launch();
    launch.feed(input.clone());
    let outcome = launch.finish().expect_code(42);
    assert!(
        outcome.bytes == input,
        "{} bytes came back",
        outcome.bytes.len()
    );
    assert_eq!(outcome.stderr, "oops");
    assert_eq!(outcome.fallback_notices, usize::from(!is_native()));
}

#[test]
fn the_guest_is_as_asked_and_arguments_stay_text() {
    let script = r#"
        nproc
        awk '/MemTotal/ { print int($2 / 1024 / 100) }' /proc/meminfo
        stat -c %a /proc/kallsyms
        cat /sys/class/net/lo/flags
        grep -o 'ours.a=1 ours.b=2' /proc/cmdline
        grep -c nproc /proc/cmdline
        echo "${HOST_SECRET-unset} $HOME"
        test -t 0 || test -t 1 || echo no terminal
        printf '[%s]' "$@"
    "#;
    let outcome = run()
        .env("HOST_SECRET", "leaked")
        .args([
            "--cpus",
            "2",
            "--memory",
            "0.25GiB",
            "--boot-args",
            "ours.a=1 ours.b=2",
        ])
        .script(script)
        .args(["name", "", "a \"b\" $c\n", "--cpus"])
        .arg(OsStr::from_bytes(b"\xff"))
        .outcome()
        .expect_code(0);
    let facts = "2\n2\n400\n0x9\nours.a=1 ours.b=2\n0\nunset /root\nno terminal\n";
    assert_eq!(
        outcome.stdout,
        format!("{facts}[][a \"b\" $c\n][--cpus][\u{fffd}]")
    );
    assert!(outcome.bytes.ends_with(b"[\xff]"));
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_closed_pipe_ends_the_writer() {
    let mut launch = Launch::unwatched(run().args(["--", "yes"]));
    let mut start = [0; 4];
    let read = launch.child.stdout.take().unwrap().read_exact(&mut start);
    assert_eq!(launch.finish().expect_code(128 + 13).stderr, "");
    assert_eq!((read.ok(), &start), (Some(()), b"y\ny\n"));
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn outputs_that_share_a_file_stay_in_order() {
    let log = tempfile::NamedTempFile::new().unwrap();
    jumpjack("emulate")
        .script("for n in $(seq 100); do echo $n; echo $n >&2; done")
        .stdout(log.as_file().try_clone().unwrap())
        .stderr(log.as_file().try_clone().unwrap())
        .outcome()
        .expect_code(0);
    let expected: String = (1..=100)
        .map(|number| format!("{number}\n{number}\n"))
        .collect();
    assert_eq!(fs::read_to_string(log.path()).unwrap(), expected);
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    jumpjack("emulate")
        .args(["echo", "lost"])
        .stdout(File::options().write(true).open("/dev/full").unwrap())
        .outcome()
        .expect_code(125)
        .expect_stderr(&["No space left"]);
}
