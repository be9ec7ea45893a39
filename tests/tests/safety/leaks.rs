//! Many monitors, in a row and at once, leave nothing behind.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use jumpjack_rando::sample::Sample;
use jumpjack_tests::small::{equipped, halting, interface, on_network, tiny};
use jumpjack_tests::{Guest, Running, Stage, names_in, programs, tiny_guest};
use serde_json::json;

/// All that a monitor could leave. The test has a network of its own, and so its own list of sockets.
#[derive(Debug, PartialEq)]
struct Traces {
    files: Vec<String>,
    processes: Vec<String>,
    sockets_and_interfaces: [usize; 2],
}

impl Traces {
    fn on(stage: &Stage) -> Self {
        let is_here = |pid: &String| {
            fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|it| it == stage.folder())
        };
        let lines = |name| {
            fs::read_to_string(format!("/proc/thread-self/net/{name}"))
                .unwrap()
                .lines()
                .count()
        };
        let is_tests = |name: &String| {
            ["console", "log", ".json"]
                .iter()
                .any(|end| name.ends_with(end))
        };
        Self {
            files: names_in(stage.folder())
                .into_iter()
                .filter(|name| !is_tests(name))
                .collect(),
            processes: names_in("/proc").into_iter().filter(is_here).collect(),
            sockets_and_interfaces: ["unix", "dev"].map(lines),
        }
    }
}

fn numbered(guest: Guest<'_>, number: usize) -> Guest<'_> {
    let mut guest = equipped(guest);
    guest.config["drives"][0]["is_read_only"] = true.into();
    guest
        .with(
            "network-interfaces",
            json!([interface("eth0", &format!("tap{number}"))]),
        )
        .with(
            "vsock",
            json!({"guest_cid": 3, "uds_path": format!("vsock{number}")}),
        )
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_thousand_starts_and_stops_leave_nothing() {
    const AT_ONCE: usize = 10;
    on_network(|stage| {
        stage.write(
            "kernel",
            Sample::with_code(b"\xb0\xfe\xe6\x64\xf4").prepared(),
        );
        let before = Traces::on(stage);
        // Each lane uses one socket and one TAP again and again. Most of a cycle is waiting for KVM.
        let lane = |number| {
            let config = format!("{number}.json");
            stage.write(&config, numbered(halting(stage), number).config.to_string());
            for _ in 0..1000 / AT_ONCE {
                let mut command = Command::new(&programs().monitor);
                command
                    .args(["--no-api", "--config-file", &config])
                    .env("TMPDIR", stage.folder());
                let outcome = Running::spawn(stage, &config, &mut command).wait();
                assert_eq!(outcome.status, Some(0), "{outcome}");
            }
        };
        std::thread::scope(|scope| {
            (0..AT_ONCE).for_each(|number| drop(scope.spawn(move || lane(number))))
        });
        assert_eq!(Traces::on(stage), before);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn fifty_monitors_at_once_hold_the_same_descriptors_and_leave_nothing() {
    on_network(|stage| {
        let before = Traces::on(stage);
        // Paused, because a tiny guest never sleeps.
        let start = |number| {
            let mut monitor = numbered(tiny(stage), number).launch();
            assert_eq!(tiny_guest::count(&mut monitor), "a1");
            monitor.api.pause();
            monitor
        };
        let monitors: Vec<_> = (0..50).map(start).collect();
        assert_eq!(Traces::on(stage).processes.len(), 50);
        jumpjack_tests::eventually("each has closed its last client", || {
            let counts: BTreeSet<_> = monitors.iter().map(|it| it.descriptors()).collect();
            (counts.len() == 1).then_some(())
        });
        for mut monitor in monitors {
            monitor.api.resume();
            tiny_guest::press(&mut monitor, tiny_guest::REBOOT);
            assert_eq!(monitor.wait().status, Some(0));
        }
        assert_eq!(Traces::on(stage), before);
    });
}

#[test]
fn requests_that_work_and_requests_that_fail_leave_no_descriptor() {
    on_network(|stage| {
        let monitor = equipped(halting(stage)).launch();
        monitor.api.pause();
        let before = monitor.descriptors();
        for round in 0..100 {
            for (path, status) in [("disk", 204), (".", 400)] {
                let drive = json!({"drive_id": "root", "path_on_host": path});
                assert_eq!(monitor.api.patch("/drives/root", drive).status, status);
            }
            crate::snapshot(&monitor.api, "Full", "nowhere").fault();
            if round % 20 == 0 {
                crate::snapshot(&monitor.api, "Full", ".").done();
            }
        }
        jumpjack_tests::eventually("they are closed", || {
            (monitor.descriptors() <= before).then_some(())
        });
    });
}
