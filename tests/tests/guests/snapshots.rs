//! Pausing, and what a restored guest keeps and what it gets anew.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::thread::sleep;
use std::time::{Duration, Instant};

use jumpjack_tests::{Guest, Snapshot, Stage, Vm, eventually, payload};
use serde_json::json;

use crate::balloon::resize_balloon;
use crate::page_server::restore_through_server;
use crate::ways::with_payload_drive;
use crate::{small_guest, with_guest, with_parallel_guest};

#[test]
fn a_paused_guest_does_nothing_until_it_is_resumed() {
    with_parallel_guest(|stage, guest| {
        let vm = Vm::boot(with_payload_drive(stage, guest, "disk", 4096));
        vm.shell.begin("while echo >/dev/vda; do sync; done");
        let writes = || vm.metric("/block/write_count");
        let wait_for_more =
            |than| eventually("the guest writes", || (writes() > than).then_some(()));
        wait_for_more(0);

        vm.api.pause();
        let at_pause = writes();
        sleep(Duration::from_secs(2));
        assert_eq!(writes(), at_pause);
        vm.api.resume();
        wait_for_more(at_pause);
    });
}

#[test]
fn clones_get_different_random_bytes_even_without_the_io_apic() {
    const RESEEDS: &str = "dmesg | grep -c 'reseeded due to virtual machine fork' || true";
    with_guest(|stage, _| {
        for arguments in ["", "noapic"] {
            let parent = Vm::boot(small_guest(stage).arguments(arguments));
            // Linux heeds the new generation only once it has a seed at all.
            parent.shell.run("head -c 1 /dev/random >/dev/null");
            assert_eq!(parent.shell.run(RESEEDS), "0");
            let snapshot = parent.into_snapshot();
            let [first, second] = [(); 2].map(|()| {
                let clone = Vm::restore(stage, &snapshot);
                eventually("the clone reseeds", || {
                    (clone.shell.run(RESEEDS) == "1").then_some(())
                });
                clone.shell.run("head -c 32 /dev/urandom | xxd -p -c 32")
            });
            assert_eq!(first.len(), 64);
            assert_ne!(first, second, "with {arguments:?}");
        }
    });
}

#[test]
fn clones_share_their_parents_layout_and_say_so() {
    let layout = |vm: &Vm| {
        let fingerprint = vm.api.get("/randomization").ok()["fingerprint"].clone();
        let order = vm
            .shell
            .run("head -n 3000 /proc/kallsyms | cut -d ' ' -f 3 | md5sum");
        (
            fingerprint,
            order,
            vm.shell.run("grep -m 1 ' _text' /proc/kallsyms"),
        )
    };
    with_guest(|stage, _| {
        let boot = || {
            Vm::boot(
                small_guest(stage)
                    .arguments("jumpjack.expose_symbols jumpjack.randomization=fgkaslr"),
            )
        };
        let parent = boot();
        assert_eq!(
            parent.api.get("/randomization").ok()["from_snapshot"],
            false
        );
        let (parents, strangers) = (layout(&parent), layout(&boot()));
        assert!(parents.0 != strangers.0 && parents.1 != strangers.1);

        let snapshot = parent.into_snapshot();
        for mut clone in [(); 2].map(|()| Vm::restore(stage, &snapshot)) {
            assert_eq!(layout(&clone), parents);
            let report = clone.api.get("/randomization").ok();
            assert_eq!(report["mode"], "fgkaslr");
            assert_eq!(
                [&report["from_snapshot"], &report["shared_with_clones"]],
                [true, true]
            );
            let log = clone.monitor.outcome().log;
            assert!(log.contains("layout") && log.contains("clone"), "{log}");
        }
    });
}

#[test]
fn both_vcpus_work_on_in_a_clone_of_a_clone() {
    with_guest(|stage, guest| assert_both_work_on(stage, guest.machine("vcpu_count", 2)));
}

/// On two emulated processors, QEMU 10.0 corrupts a vCPU in about one restore in fifty.
#[test]
#[ignore = "scripts/test --long runs it"]
fn both_vcpus_work_on_side_by_side_in_a_clone_of_a_clone() {
    with_parallel_guest(assert_both_work_on);
}

fn assert_both_work_on(stage: &Stage, guest: Guest) {
    const LENGTH: usize = 4 << 20;
    let vm = Vm::boot(with_payload_drive(stage, guest, "disk", LENGTH));
    // A sum that loses a register, and a sleep that loses its timer, never come right.
    vm.shell.begin(
            "for cpu in 1 2; do taskset $cpu sh -c 'until [ -e /stop ]; do /probe receive /dev/vda; usleep 10000; done >/sums$0' $cpu & done; wait",
        );
    let wait_for_more_sums = |vm: &Vm| {
        for file in ["/sums1", "/sums2"] {
            let count = || vm.shell.number(&format!("cat {file} 2>/dev/null | wc -l"));
            let before = count();
            eventually("each vCPU goes on", || (count() > before).then_some(()));
        }
    };
    let vm = (0..2).fold(vm, |vm, _| {
        wait_for_more_sums(&vm);
        vm.moved()
    });
    wait_for_more_sums(&vm);
    vm.shell.run("touch /stop");
    assert_eq!(vm.shell.result(), "");
    assert_eq!(
        vm.shell.run("sort -u /sums1 /sums2"),
        payload::checksum(LENGTH)
    );
}

#[test]
fn a_vsock_connection_lasts_in_the_parent_and_ends_in_a_clone_with_its_own_path() {
    with_guest(|stage, guest| {
        let parent = Vm::boot(guest);
        parent.shell.begin("/probe echo 7 1");
        let mut connection = parent.shell.connect(7);
        let mut echo = || {
            let mut answer = [0; 4];
            connection.write_all(b"ping").unwrap();
            connection.read_exact(&mut answer).unwrap();
            assert_eq!(&answer, b"ping");
        };
        echo();
        let snapshot = Snapshot::new(stage);
        parent.save("Full", &snapshot);
        parent.api.resume();
        echo();

        // The echo ends with its one connection.
        let clone = Vm::restore(stage, &snapshot);
        assert!(clone.shell.result().starts_with("listening=yes"));
        let service = UnixListener::bind(format!("{}_52", clone.shell.socket().display())).unwrap();
        clone.shell.begin("echo from the clone | /probe call 52");
        let greeting = std::io::read_to_string(service.accept().unwrap().0).unwrap();
        assert_eq!(greeting, "from the clone\n");
        echo();
    });
}

#[test]
fn the_clock_skips_the_time_spent_in_a_snapshot_unless_clock_realtime_is_set() {
    const GAP: Duration = Duration::from_secs(5);
    /// The guest's clock is read to a hundredth, and may drift from the host's.
    const SLACK: f64 = 1.0;
    let uptime = |vm: &Vm| vm.shell.number("cut -d ' ' -f 1 /proc/uptime");
    let check = |stage: &Stage, source: &str| {
        // Under emulation the TSC drifts, and Linux would stop trusting it.
        let arguments = format!("clocksource={source} tsc=reliable");
        let parent = Vm::boot(small_guest(stage).arguments(&arguments));
        eventually("the guest takes that clock", || {
            let current = "cat /sys/devices/system/clocksource/clocksource0/current_clocksource";
            (parent.shell.run(current) == source).then_some(())
        });
        let started = Instant::now();
        let before = uptime(&parent);
        let snapshot = parent.into_snapshot();
        sleep(GAP);

        let continued = uptime(&Vm::restore(stage, &snapshot)) - before;
        let outside_the_gap = (started.elapsed() - GAP).as_secs_f64();
        assert!(
            (0.0..outside_the_gap + SLACK).contains(&continued),
            "{continued} s of {outside_the_gap} s"
        );

        let clone = Vm::restore_with(stage, &snapshot, json!({"clock_realtime": true}));
        let advanced = uptime(&clone) - before;
        let possible = GAP.as_secs_f64()..started.elapsed().as_secs_f64() + SLACK;
        assert!(
            possible.contains(&advanced),
            "{advanced} s by {source}, not {possible:?}"
        );
    };
    with_guest(|stage, _| {
        check(stage, "kvm-clock");
        check(stage, "tsc");
    });
}

#[test]
fn a_page_server_supplies_the_pages_that_are_touched_and_hears_of_the_balloon() {
    const MIB: u64 = 8;
    const LENGTH: usize = 8 << 20;
    with_guest(|stage, guest| {
        let balloon =
            json!({"amount_mib": 0, "deflate_on_oom": false, "stats_polling_interval_s": 1});
        let parent =
            Vm::boot(with_payload_drive(stage, guest, "disk", LENGTH).with("balloon", balloon));
        parent.shell.run("cat /dev/vda >/kept");
        let (clone, served) = restore_through_server(stage, &parent.into_snapshot());
        let checksum = |file| clone.shell.run(&format!("/probe receive - <{file}"));
        assert_eq!(checksum("/kept"), payload::checksum(LENGTH));
        assert_eq!(served.page_size(), 4096);
        assert!(
            (MIB..64).contains(&served.copied_mib()),
            "{} MiB",
            served.copied_mib()
        );

        resize_balloon(&clone, MIB);
        assert_eq!(served.removed_mib(), MIB);
        resize_balloon(&clone, 0);
        // The monitor's own writes fault too.
        assert_eq!(checksum("/dev/vda"), payload::checksum(LENGTH));
    });
}
