//! Flags that work, and the ways in which the process ends. `errors` has the flags that do not.

use std::os::unix::process::ExitStatusExt;

use jumpjack_tests::{Monitor, Running};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::tiny_guest::{REBOOT, REPORT_BOOT, TRIPLE_FAULT, count, order, press};
use crate::{halting, on_stage, read, state, tiny};

pub fn signal(monitor: &Monitor, signal: Signal) {
    kill_process(Pid::from_child(&monitor.running.child), signal).unwrap();
}

#[test]
fn the_flag_and_the_routes_give_one_version() {
    on_stage(|stage| {
        let printed = Running::start(stage, &["--version"]).wait().console;
        let version = printed
            .lines()
            .next()
            .unwrap()
            .strip_prefix("Firecracker v")
            .unwrap();
        let mut monitor = Monitor::start(stage, &["--id", "vm-7"]);
        let line = format!("Running Firecracker v{version} ");
        let log = monitor.running.until(|it| it.log.contains(&line)).log;
        assert!(log.lines().next().unwrap().contains(&line), "{log}");
        let api = &monitor.api;
        assert_eq!(api.get("/version").ok()["firecracker_version"], version);
        let instance = json!({"id": "vm-7", "state": "Not started", "vmm_version": version, "app_name": "Firecracker"});
        assert_eq!(api.get("/").ok(), instance);
    });
}

#[test]
fn the_jailers_flags_are_taken_and_words_after_two_dashes_are_not() {
    on_stage(|stage| {
        let flags = "--start-time-us 1 --start-time-cpu-us 1 --parent-cpu-time-us 1 --no-seccomp -- --bogus";
        assert_eq!(state(&halting(stage).flags(flags).launch().api), "Running");
    });
}

#[test]
fn a_second_monitor_leaves_the_first_ones_socket_alone() {
    on_stage(|stage| {
        let api = &Monitor::start(stage, &[]).api;
        let outcome = Running::start(stage, &["--api-sock", api.socket().to_str().unwrap()]).wait();
        assert!(
            outcome.status == Some(1) && outcome.log.contains("exists"),
            "{outcome}"
        );
        assert_eq!(state(api), "Not started");
    });
}

#[test]
fn no_api_makes_no_socket() {
    on_stage(|stage| {
        let mut running = tiny(stage).flags("--api-sock api").start();
        std::io::Write::write_all(running.child.stdin.as_mut().unwrap(), b"c").unwrap();
        running.wait_for("a1");
        assert!(!stage.path("api").exists());
    });
}

#[test]
fn a_reboot_ends_it_with_0_and_a_triple_fault_with_1() {
    on_stage(|stage| {
        for (key, status) in [(REBOOT, 0), (TRIPLE_FAULT, 1)] {
            let mut monitor = tiny(stage).launch();
            // An idle client must not keep it alive.
            let _client = monitor.api.connect();
            press(&mut monitor, key);
            assert_eq!(monitor.wait().status, Some(status));
        }
    });
}

#[test]
fn ctrl_alt_del_reaches_the_guest() {
    on_stage(|stage| {
        let monitor = tiny(stage).launch();
        monitor.api.action("SendCtrlAltDel").done();
        assert_eq!(monitor.wait().status, Some(0));
    });
}

#[test]
fn ctrl_alt_del_fails_once_the_keyboards_buffer_is_full() {
    on_stage(|stage| {
        let api = &halting(stage).launch().api;
        let statuses = [(); 5].map(|()| api.action("SendCtrlAltDel").status);
        assert_eq!(statuses, [204, 204, 204, 204, 400]);
    });
}

#[test]
fn fatal_signals_give_firecrackers_statuses() {
    on_stage(|stage| {
        for (number, status) in [
            (Signal::BUS, 149),
            (Signal::SEGV, 150),
            (Signal::XFSZ, 151),
            (Signal::XCPU, 154),
            (Signal::HUP, 156),
            (Signal::ILL, 157),
        ] {
            for monitor in [halting(stage).configure(), halting(stage).launch()] {
                signal(&monitor, number);
                assert_eq!(monitor.wait().status, Some(status), "{number:?}");
            }
        }
    });
}

#[test]
fn sigterm_and_sigint_kill_it() {
    on_stage(|stage| {
        for number in [Signal::TERM, Signal::INT] {
            // A test run in the background inherits an ignored SIGINT, and would pass it on.
            // SAFETY: the default action needs no handler.
            unsafe { libc::signal(number.as_raw(), libc::SIG_DFL) };
            let mut monitor = halting(stage).launch();
            signal(&monitor, number);
            assert_eq!(
                monitor.running.child.wait().unwrap().signal(),
                Some(number.as_raw())
            );
        }
    });
}

#[test]
fn sigpipe_and_a_stop_do_no_harm() {
    on_stage(|stage| {
        let mut monitor = tiny(stage).launch();
        for number in [Signal::PIPE, Signal::STOP, Signal::CONT] {
            signal(&monitor, number);
        }
        assert_eq!(state(&monitor.api), "Running");
        assert_eq!(count(&mut monitor), "a1");
    });
}

#[test]
fn the_boot_timer_is_there_only_with_its_flag() {
    on_stage(|stage| {
        for (guest, is_logged) in [
            (tiny(stage).flags("--boot-timer"), true),
            (tiny(stage), false),
        ] {
            let mut monitor = guest.launch();
            order(&mut monitor, REPORT_BOOT);
            assert_eq!(
                monitor.outcome().log.contains("] Guest-boot-time = "),
                is_logged
            );
        }
    });
}

#[test]
fn the_console_can_go_to_a_file_and_loses_what_is_over_its_limit() {
    on_stage(|stage| {
        let bucket = json!({"size": 1, "refill_time": 360_000_000});
        let serial = json!({"serial_out_path": "serial", "rate_limiter": bucket});
        let monitor = tiny(stage).with("serial", serial).launch();
        monitor.api.action("SendCtrlAltDel").done();
        assert_eq!(monitor.wait().console, "");
        assert_eq!(read(stage, "serial"), "a");
    });
}
