//! Every way for a run to end. `Launch::finish` checks that none leaves anything behind.

use std::io;
use std::thread;

use rustix::process::{Signal, kill_process};

use crate::launch::{CommandExt, jumpjack, run};

#[test]
fn signals_reach_the_command_past_unread_input() {
    let script = "trap 'echo caught' TERM; echo up; while :; do sleep 0.2; done";
    let mut launch = run().script(script).launch();
    let mut stdin = launch.stdin();
    thread::spawn(move || io::copy(&mut io::repeat(0), &mut stdin));
    launch.await_output("up");
    launch.signal(Signal::TERM);
    launch.await_output("caught");
    launch.signal(Signal::INT);
    assert_eq!(launch.finish().expect_code(130).stdout, "up\ncaught\n");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn the_third_signal_ends_a_command_that_will_not_stop() {
    let script =
        "trap 'n=$((n + 1)); echo caught $n' TERM; echo caught 0; while :; do sleep 0.2; done";
    let mut launch = jumpjack("emulate").script(script).launch();
    for count in 0..3 {
        launch.await_output(&format!("caught {count}"));
        launch.signal(Signal::TERM);
    }
    launch.finish().expect_code(143);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn one_signal_ends_a_machine_that_hangs() {
    let mut launch = jumpjack("emulate").script("echo up; sleep 9999").launch();
    launch.await_output("up");
    kill_process(launch.await_hypervisor(), Signal::STOP).unwrap();
    launch.signal(Signal::INT);
    launch
        .finish()
        .expect_code(130)
        .expect_stderr(&["does not answer"]);
}

#[test]
fn ctrl_c_stops_a_boot() {
    let mut launch = run().script("sleep 9999").launch();
    launch.await_hypervisor();
    launch.signal(Signal::INT);
    assert_eq!(launch.finish().expect_code(130).stderr, "");
}

#[test]
fn a_killed_launcher_takes_its_machine_and_files_along() {
    let mut launch = run().script("sleep 9999").launch();
    launch.await_hypervisor();
    launch.signal(Signal::KILL);
    assert_eq!(launch.finish().code, None);
}

#[test]
fn a_missing_command_gives_127() {
    let outcome = run().arg("no-such-program").outcome();
    outcome
        .expect_code(127)
        .expect_stderr(&["error: cannot run \"no-such-program\""]);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_file_that_is_no_program_gives_126() {
    let outcome = jumpjack("emulate").arg("/etc/passwd").outcome();
    outcome
        .expect_code(126)
        .expect_stderr(&["\"/etc/passwd\": Permission denied"]);
}

#[test]
fn a_guest_that_ends_without_a_status_gives_125_and_its_log() {
    let outcome = run()
        .script(r"printf '<0>last \033[2Jwords\n' >/dev/kmsg; reboot -f")
        .outcome();
    let outcome = outcome.expect_code(125).expect_stderr(&[
        "kernel log",
        r"last \u{1b}[2Jwords",
        "error: the microVM failed: it ended before the command did",
    ]);
    assert_eq!(outcome.stdout, "");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_panic_during_boot_is_shown() {
    let outcome = run()
        .args(["--boot-args", "rdinit=/missing", "true"])
        .outcome();
    outcome
        .expect_code(125)
        .expect_stderr(&["Kernel panic", "before the command began"]);
}
