//! A guest that floods its console, the log, and every register that it can reach.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use jumpjack_tests::output_of;
use jumpjack_tests::small::{fully_equipped, on_network, on_stage};
use serde_json::json;

use crate::driver::{Driver, KINDS, QUEUE_LENGTH, STATUS};
use crate::puppet::{Access, Puppet, with_puppet};

const SERIAL: u32 = 0x3f8;
const FLOOD: u32 = 100_000;

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_serial_flood_that_nobody_reads_is_dropped_and_holds_nothing_up() {
    on_stage(|stage| {
        output_of(Command::new("mkfifo").arg(stage.path("pipe")));
        let mut reader = File::options();
        let _reader = reader
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(stage.path("pipe"));
        let mut puppet = Puppet::start(stage, |guest| {
            guest.with("serial", json!({"serial_out_path": "pipe"}))
        });
        puppet.run(&[Access::Output.repeated(FLOOD, SERIAL, 65)]);
        let [written, missed] = ["/uart/write_count", "/uart/missed_write_count"]
            .map(|name| puppet.monitor.metric(name));
        assert!(
            missed > 0 && written + missed == FLOOD as usize,
            "{written} {missed}"
        );
        assert_eq!(puppet.assert_well().matches("being dropped").count(), 1);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_limiter_keeps_a_serial_flood_from_filling_the_disk() {
    on_stage(|stage| {
        let limit = json!({"size": 1000, "refill_time": 1_000_000});
        let serial = json!({"serial_out_path": "serial", "rate_limiter": limit});
        let puppet = Puppet::start(stage, |guest| guest.with("serial", serial));
        puppet.run(&[Access::Output.repeated(FLOOD, SERIAL, 65)]);
        let length = stage.path("serial").metadata().unwrap().len();
        assert!((1000..2000).contains(&length), "{length}");
    });
}

#[test]
fn whatever_a_guest_repeats_the_log_and_the_trace_stop_growing() {
    on_network(|stage| {
        let flags = "--level Trace --boot-timer --trace-file trace";
        let mut puppet = Puppet::start(stage, |guest| fully_equipped(guest).flags(flags));
        let mut flood = vec![
            Access::Output.repeated(5000, 0x505, 1),
            Access::Output.repeated(5000, 0xf4, 1),
            Access::Output.repeated(5000, 0x1234, 1),
            Access::WriteByte.repeated(5000, 0xc000_0000, 123),
            Access::Write.repeated(5000, 0xc010_0000, 1),
        ];
        for kind in KINDS {
            let driver = Driver::start(&puppet, kind);
            flood.extend([driver.set(STATUS, 0), driver.set(QUEUE_LENGTH, 3)].repeat(15));
        }
        let sizes = [(); 2].map(|()| {
            puppet.run(&flood);
            let log = puppet.monitor.outcome().log;
            (
                log.lines().count(),
                stage.path("trace").metadata().unwrap().len(),
            )
        });
        let log = puppet.assert_well();
        assert!(
            sizes[0] == sizes[1] && log.contains("panicked"),
            "{sizes:?} {log}"
        );
    });
}

#[test]
fn junk_in_every_register_and_port_does_no_harm() {
    // These end the machine, as they should.
    let is_harmless = |port: &u32| ![0x64, 0x604, 0x605].contains(port);
    with_puppet(|_, puppet| {
        for value in [0, 1, 0x5555_5555, u32::MAX] {
            let ports = (0..0x700).filter(is_harmless);
            let ports =
                ports.flat_map(|port| [Access::Output, Access::Input].map(|it| it.at(port, value)));
            let pages = (0xc000_0000_u32..0xc000_a000).step_by(0x1000);
            let registers =
                pages.flat_map(|page| (page..page + 0x140).step_by(2).chain([page + 0xffe]));
            let accesses = [Access::Write, Access::WriteByte, Access::Read];
            let registers =
                registers.flat_map(|register| accesses.map(|it| it.at(register, value)));
            puppet.run(&ports.chain(registers).collect::<Vec<_>>());
        }
        for kind in KINDS {
            Driver::start(puppet, kind).assert_works();
        }
        puppet.assert_well();
    });
}
