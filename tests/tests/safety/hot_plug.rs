//! Hot-plugging, against a guest that does not cooperate and a monitor that has been taken over.

use jumpjack_tests::small::{halting, interface, on_network, on_stage};
use jumpjack_tests::{Monitor, Stage, Transport};
use serde_json::{Value, json};

use crate::driver::{Descriptor, Driver, KINDS, Kind, SCRATCH, WRITABLE, select_config};
use crate::puppet::{Access, Puppet, with_puppet_on};
use crate::seccomp::{assert_ends, filters_of};
use crate::tracee::Tracee;

const INSERTED: u32 = 0x610;
const TO_EJECT: u32 = 0x614;
const EJECT: u32 = 0x618;

fn drive(engine: &str) -> Value {
    json!({"drive_id": "new", "path_on_host": "disk", "is_root_device": false, "io_engine": engine})
}

fn launch(stage: &Stage) -> Monitor<'_> {
    halting(stage).on(Transport::Pci).launch()
}

#[test]
fn a_new_thread_has_its_own_filter_over_the_spawners_and_can_start_none() {
    const THREAD: u64 = 0x3d_0f00;
    on_network(|stage| {
        stage.blank_disk("pmem", 2);
        let devices = [
            (
                "/drives/new",
                drive("Sync"),
                "block new",
                libc::SYS_io_uring_enter,
            ),
            (
                "/drives/new",
                drive("Async"),
                "block new",
                libc::SYS_pwritev2,
            ),
            (
                "/pmem/new",
                json!({"id": "new", "path_on_host": "pmem"}),
                "pmem new",
                libc::SYS_connect,
            ),
            (
                "/network-interfaces/new",
                interface("new", "tap0"),
                "net new",
                libc::SYS_fdatasync,
            ),
        ];
        for (route, body, thread, anothers_call) in devices {
            for (call, first) in [
                (anothers_call, u64::MAX),
                (libc::SYS_clone, THREAD),
                (libc::SYS_openat, 0),
            ] {
                let monitor = launch(stage);
                monitor.api.put(route, body.clone()).done();
                assert_eq!(filters_of(Tracee::id_of(&monitor, thread)), 3);
                assert_ends(monitor, thread, call, [first, 0, 0, 0]);
            }
        }
        let monitor = launch(stage);
        let result = Tracee::thread(&monitor, "spawner").result_of(libc::SYS_clone3, [0; 4]);
        assert_eq!(result, i64::from(-libc::ENOSYS));
    });
}

#[test]
fn without_an_api_a_monitor_with_pci_has_no_spawner() {
    on_stage(|stage| {
        let mut running = jumpjack_tests::small::tiny(stage)
            .on(Transport::Pci)
            .start();
        std::io::Write::write_all(running.child.stdin.as_mut().unwrap(), b"c").unwrap();
        running.wait_for("a1");
        let tasks = format!("/proc/{}/task", running.child.id());
        let name = |id| std::fs::read_to_string(format!("{tasks}/{id}/comm")).unwrap_or_default();
        let names: String = jumpjack_tests::names_in(&tasks)
            .into_iter()
            .map(name)
            .collect();
        assert!(
            names.contains("fc_vcpu") && !names.contains("spawner"),
            "{names}"
        );
    });
}

#[test]
fn a_guest_can_delay_an_unplug_once_and_then_loses_the_device() {
    on_stage(|stage| {
        let mut puppet = Puppet::start(stage, |guest| guest.on(Transport::Pci));
        let api = puppet.monitor.api.clone();
        let read = |puppet: &Puppet, port| puppet.run(&[Access::InputDword.at(port, 0)]);
        let vendor = |puppet: &Puppet| {
            puppet.run(&[select_config(1, 0), Access::InputDword.at(0xcfc, 0)]) & 0xffff
        };
        api.put("/drives/new", drive("Async")).done();
        assert_eq!([read(&puppet, INSERTED), read(&puppet, INSERTED)], [2, 0]);
        let mut driver = Driver::start_at(&puppet, Kind::Block, 0);
        puppet.run(&[Access::OutputDword.at(EJECT, !0)]);

        // A paused guest is not waited for.
        api.pause();
        assert!(
            api.delete("/drives/new")
                .fault()
                .contains("repeat the request")
        );
        crate::snapshot(&api, "Full", ".").done();
        let clone = Monitor::start(stage, &[]);
        clone
            .api
            .put(
                "/snapshot/load",
                json!({"snapshot_path": "state", "mem_file_path": "memory"}),
            )
            .done();
        assert!(clone.api.delete("/drives/new").fault().contains("paused"));
        drop(clone);
        api.resume();
        assert_eq!(read(&puppet, TO_EJECT), 2);
        driver.assert_works();
        let [publish, notify] = driver.stage(0, [0; 200]);
        puppet.run(&[publish, notify]);
        api.pause();
        api.delete("/drives/new").done();
        api.resume();
        puppet.run(&[notify]);
        assert_eq!(vendor(&puppet), 0xffff);
        assert!(puppet.monitor.metric("/block/read_count") > 0);
        assert!(puppet.assert_well().contains("unplugged by force"));

        api.put("/drives/new", drive("Sync")).done();
        Driver::start_at(&puppet, Kind::Block, 0).assert_works();
    });
}

#[test]
fn an_unplug_flushes_last_and_a_failed_flush_is_not_passed_over_the_first_time() {
    on_stage(|stage| {
        let puppet = Puppet::start(stage, |guest| guest.on(Transport::Pci));
        let api = puppet.monitor.api.clone();
        api.put("/drives/new", drive("Sync")).done();
        let mut thread = Tracee::thread(&puppet.monitor, "block new");
        std::thread::scope(|scope| {
            let answer = scope.spawn(|| api.delete("/drives/new"));
            thread.run_to_call(libc::SYS_fdatasync);
            thread.finish_call(Some(libc::EIO));
            drop(thread);
            assert!(answer.join().unwrap().fault().contains("cannot flush"));
        });
        // No driver gets it back, so nothing is written after that flush.
        let mut driver = Driver::start_at(&puppet, Kind::Block, 0);
        driver.block_request(0, 0, Descriptor(SCRATCH + 512, 512, WRITABLE, 0));
        driver.offer(0, [0]);
        api.pause();
        assert!(
            crate::snapshot(&api, "Full", ".")
                .fault()
                .contains("repeat its DELETE")
        );
        api.delete("/drives/new").done();
        assert_eq!(driver.answered(0), 0);
        crate::snapshot(&api, "Full", ".").done();
    });
}

#[test]
fn plugging_and_unplugging_leaks_nothing() {
    on_network(|stage| {
        stage.blank_disk("pmem", 2);
        let monitor = launch(stage);
        let devices = [
            ("/drives/new", drive("Async")),
            ("/pmem/new", json!({"id": "new", "path_on_host": "pmem"})),
            ("/network-interfaces/new", interface("new", "tap0")),
        ];
        let cycle = || {
            devices
                .iter()
                .for_each(|(route, body)| monitor.api.put(route, body.clone()).done());
            devices
                .iter()
                .for_each(|(route, _)| monitor.api.delete(route).done());
        };
        let held = || {
            let maps = std::fs::read_to_string(format!("/proc/{}/maps", monitor.pid())).unwrap();
            [
                monitor.descriptors(),
                monitor.threads().len(),
                maps.lines().count(),
            ]
        };
        cycle();
        let before = held();
        (0..70).for_each(|_| cycle());
        crate::puppet::soon("it holds no more", || {
            held().iter().zip(before).all(|(&now, was)| now <= was)
        });
    });
}

#[test]
fn junk_in_configuration_space_and_in_every_bar_does_no_harm() {
    with_puppet_on(Transport::Pci, |_, puppet| {
        for value in [0, 1, 0x5555_5555, 0xc010_4000, 0xfec0_0000, u32::MAX] {
            for (slot, kind) in (1..).zip(KINDS) {
                Driver::start(puppet, kind);
                let bar = 0xc010_0000 + 0x4000 * slot;
                let parts = [0, 0x100, 0x200, 0x1000, 0x2000, 0x3000].into_iter();
                let offsets = parts.flat_map(|part| part..part + 0x40).chain([0x3ffe]);
                let accesses = [
                    Access::Write,
                    Access::WriteWord,
                    Access::WriteByte,
                    Access::Read,
                ];
                let registers =
                    offsets.flat_map(|offset| accesses.map(|it| it.at(bar + offset, value)));
                // MSI-X stays off, since a junk message could be an INIT for the puppet.
                let config = (0..64)
                    .filter(|&dword| dword != 0x98 / 4)
                    .flat_map(|dword| {
                        let ports = [
                            Access::OutputDword.at(0xcfc, value),
                            Access::Output.at(0xcff, value),
                            Access::InputDword.at(0xcfd, 0),
                        ];
                        [select_config(slot, 4 * dword)].into_iter().chain(ports)
                    });
                let elsewhere = [select_config(slot, 0x10), Access::OutputDword.at(0xcfc, 0)];
                puppet.run(&registers.chain(config).chain(elsewhere).collect::<Vec<_>>());
            }
        }
        for kind in KINDS {
            Driver::start(puppet, kind).assert_works();
        }
        puppet.assert_well();
    });
}
