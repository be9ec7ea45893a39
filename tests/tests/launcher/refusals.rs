//! Bad input is refused before anything boots.

use std::net::TcpListener;

use crate::launch::{CommandExt, jumpjack, run};

#[test]
fn run_names_the_bad_value_and_exits_125() {
    for (option, value, cause) in [
        ("--memory", "lots", "512M or 2G"),
        ("--cpus", "33", "32"),
        ("--seed", "12ab", "64 hex digits"),
        ("--seed-file", "/dev/zero", "64 hex digits"),
        ("--randomization", "some", "fgkaslr"),
        ("--kernel", "/no/such/kernel", "No such file"),
        ("--rootfs", "/no/such/root", "No such file"),
        ("--rootfs", "/etc/passwd", "no ext4 file system"),
        ("--rootfs", "/dev/null", "no ext4 file system"),
    ] {
        let outcome = run().args([option, value]).outcome();
        let outcome = outcome
            .expect_code(125)
            .expect_stderr(&["error: ", value, cause]);
        assert_eq!(outcome.fallback_notices, 0);
    }
}

#[test]
fn emulate_refuses_a_port_that_is_taken() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    let outcome = jumpjack("emulate")
        .args(["--forward", &port, "true"])
        .outcome();
    outcome
        .expect_code(125)
        .expect_stderr(&[&port, "in use", "help: "]);
}

#[test]
fn emulate_does_not_make_the_whole_host_writable() {
    let outcome = jumpjack("emulate").current_dir("/").arg("true").outcome();
    outcome
        .expect_code(125)
        .expect_stderr(&["the current folder is /"]);
}
