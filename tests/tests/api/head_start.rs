//! The work that a monitor does before `InstanceStart`, which nothing but the time may show.

use std::fs;
use std::io::Write;

use jumpjack_rando::sample::Sample;
use jumpjack_tests::{Guest, Monitor, Stage, eventually, names_in, seed, status_field};
use serde_json::json;

use crate::{assert_fault, halting, on_stage};

/// A kernel that prints its command line's first letter and then `letter`, and reboots.
fn printing(letter: u8) -> Sample {
    let first_letter = b"\x8b\x86\x28\x02\0\0\x8a\x00\x66\xba\xf8\x03\xee";
    Sample::with_code(
        &[
            first_letter,
            &[0xb0, letter][..],
            b"\xee\xb0\xfe\xe6\x64\xf4",
        ]
        .concat(),
    )
}

fn guest(stage: &Stage) -> Guest<'_> {
    stage.write("kernel", printing(b'1').prepared());
    halting(stage).boot("boot_args", "a")
}

fn vms(monitor: &Monitor) -> usize {
    let folder = format!("/proc/{}/fd", monitor.pid());
    let target = |name| fs::read_link(format!("{folder}/{name}")).ok();
    let targets = names_in(&folder).into_iter().filter_map(target);
    targets
        .filter(|it| it.as_os_str() == "anon_inode:kvm-vm")
        .count()
}

/// Waits until there is one VM, and nothing works on it.
pub fn settle(monitor: &Monitor) {
    let is_idle =
        || !(monitor.threads().iter()).any(|it| matches!(&*it.1, "head start" | "sweeper"));
    eventually("the VM is made ahead", || {
        (is_idle() && vms(monitor) == 1).then_some(())
    });
}

fn finish(monitor: Monitor) -> String {
    monitor.api.action("InstanceStart").done();
    monitor.wait().console
}

#[test]
fn the_vm_that_was_made_ahead_is_the_one_that_starts() {
    on_stage(|stage| {
        let monitor = halting(stage).configure();
        settle(&monitor);
        let read_so_far = || {
            let counts = fs::read_to_string(format!("/proc/{}/io", monitor.pid())).unwrap();
            counts
                .split_whitespace()
                .nth(1)
                .unwrap()
                .parse::<usize>()
                .unwrap()
        };
        let before = read_so_far();
        monitor.api.action("InstanceStart").done();
        // The kernel has two pages.
        assert!(read_so_far() - before < 4096 && vms(&monitor) == 1);
    });
}

#[test]
fn a_kernel_that_is_written_over_boots_as_it_is_at_the_start() {
    on_stage(|stage| {
        // Without the wait, the write may fall in the same tick of the file's clock, or into the load.
        for waits in [true, false, false, false] {
            let monitor = guest(stage).configure();
            if waits {
                settle(&monitor);
            }
            let mut file = fs::File::options()
                .write(true)
                .open(stage.path("kernel"))
                .unwrap();
            let modified = file.metadata().unwrap().modified().unwrap();
            file.write_all(&printing(b'2').prepared()).unwrap();
            file.set_modified(modified).unwrap();
            drop(file);
            assert_eq!(finish(monitor), "a2");
        }
    });
}

#[test]
fn a_kernel_that_is_written_through_a_mapping_boots_as_it_is_at_the_start() {
    on_stage(|stage| {
        let guest = guest(stage);
        let file = fs::File::options()
            .read(true)
            .write(true)
            .open(stage.path("kernel"))
            .unwrap();
        // SAFETY: nothing else changes the file.
        let mut mapping = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
        // Only the first write to a page stamps the file.
        mapping.copy_from_slice(&printing(b'1').prepared());
        let monitor = guest.configure();
        std::thread::sleep(std::time::Duration::from_millis(100));
        mapping.copy_from_slice(&printing(b'2').prepared());
        assert_eq!(finish(monitor), "a2");
    });
}

#[test]
fn a_kernel_that_is_renamed_over_counts_only_once_it_is_put_again() {
    on_stage(|stage| {
        for (puts_again, console) in [(false, "a1"), (true, "a2")] {
            let guest = guest(stage);
            let monitor = guest.configure();
            settle(&monitor);
            stage.write("new", printing(b'2').prepared());
            fs::rename(stage.path("new"), stage.path("kernel")).unwrap();
            if puts_again {
                monitor.api.configure(&guest.config);
            }
            assert_eq!(finish(monitor), console);
        }
    });
}

#[test]
fn each_later_setting_counts() {
    on_stage(|stage| {
        let monitor = guest(stage).configure();
        let (api, absent_leaf) = (
            &monitor.api,
            json!({"leaf": "0x7777", "subleaf": "0", "flags": 0, "modifiers": []}),
        );
        for (route, bad, good, cause) in [
            (
                "/machine-config",
                json!({"vcpu_count": 1, "mem_size_mib": 8}),
                json!({"vcpu_count": 1, "mem_size_mib": 64}),
                "8 MiB",
            ),
            (
                "/cpu-config",
                json!({"cpuid_modifiers": [absent_leaf]}),
                json!({}),
                "0x7777",
            ),
            (
                "/boot-source",
                json!({"kernel_image_path": "kernel", "randomization": "fgkaslr"}),
                json!({"kernel_image_path": "kernel", "boot_args": "b"}),
                "cannot randomize functions",
            ),
        ] {
            settle(&monitor);
            api.put(route, bad).done();
            assert_fault(&api.action("InstanceStart"), cause);
            api.put(route, good).done();
        }
        settle(&monitor);
        assert_eq!(finish(monitor), "b1");
    });
}

#[test]
fn a_flood_of_changes_leaves_one_vm_and_no_thread_without_a_filter() {
    on_stage(|stage| {
        let monitor = halting(stage).configure();
        settle(&monitor);
        for count in (1..=4).cycle().take(24) {
            monitor
                .api
                .patch("/machine-config", json!({"vcpu_count": count}))
                .done();
            assert!(vms(&monitor) <= 3);
        }
        monitor.api.action("InstanceStart").done();
        let threads = monitor.threads();
        assert_eq!(threads.iter().filter(|it| it.1.contains("vcpu")).count(), 4);
        for (id, name) in threads.iter().filter(|it| it.1 != "sweeper") {
            assert_eq!(status_field(*id, "Seccomp"), "2", "{name}");
        }
        eventually("the others are closed", || {
            (vms(&monitor) == 1).then_some(())
        });
    });
}

#[test]
fn what_a_load_has_to_say_is_logged_once_and_at_the_start() {
    on_stage(|stage| {
        let guest = guest(stage).boot("randomization_seed", seed(1));
        stage.write("kernel", printing(b'1').elf());
        let mut monitor = guest.configure();
        settle(&monitor);
        monitor
            .api
            .patch("/machine-config", json!({"vcpu_count": 2}))
            .done();
        settle(&monitor);
        assert!(!monitor.outcome().log.contains("not randomized"));
        monitor.api.action("InstanceStart").done();
        let log = monitor.wait().log;
        let counts =
            ["no relocation table", "seed has no effect"].map(|it| log.matches(it).count());
        assert_eq!(counts, [1, 1], "{log}");
    });
}
