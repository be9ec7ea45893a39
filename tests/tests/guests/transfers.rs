//! 100 MiB cross block, net and vsock in each direction: plainly, and across a snapshot.

use std::convert::identity;
use std::fs;

use jumpjack_tests::payload::LENGTH;
use jumpjack_tests::{Vm, eventually};
use serde_json::json;

use crate::ways::{Stream, read_source, with_drives, write_sink};
use crate::{with_guest, with_networked_guest};

#[test]
fn block_carries_the_payload_and_counts_what_the_guest_counts() {
    with_guest(|stage, guest| {
        let vm = Vm::boot(with_drives(stage, guest));
        let vm = write_sink(stage, read_source(vm, identity), identity);

        let guests_count = |drive: &str, column: u8| {
            let script = format!("awk '{{print ${column}}}' /sys/block/{drive}/stat");
            vm.shell.run(&script).parse::<usize>().unwrap()
        };
        // The guest has also read the partition tables.
        let [read, also_read] = ["vda", "vdb"].map(|drive| 512 * guests_count(drive, 3));
        assert!(read >= LENGTH);
        assert_eq!(vm.metric("/block_source/read_bytes"), read);
        assert_eq!(vm.metric("/block/read_bytes"), read + also_read);
        assert_eq!(
            vm.metric("/block_source/read_count"),
            guests_count("vda", 1)
        );
        assert_eq!(vm.metric("/block_source/write_bytes"), 0);
        assert_eq!(vm.metric("/block_sink/write_bytes"), LENGTH);
        assert_eq!(vm.metric("/block/write_count"), guests_count("vdb", 5));
        assert_eq!(vm.metric("/block/rate_limiter_throttled_events"), 0);
    });
}

/// The bytes and packets that the host's kernel has taken from the TAP, and those it has given.
fn tap_counts() -> [[usize; 2]; 2] {
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let row = table.split_once("tap0:").unwrap().1.split_whitespace();
    let row: Vec<usize> = row.take(16).map(|word| word.parse().unwrap()).collect();
    [[row[0], row[1]], [row[8], row[9]]]
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn net_carries_the_payload_in_offloaded_frames_and_counts_what_the_tap_counts() {
    const LARGEST_PLAIN_FRAME: usize = 1514;
    with_networked_guest(|_, guest| {
        let vm = Vm::boot(guest);
        vm.shell.join_network();
        let vm = Stream::Tcp.receive_from_guest(Stream::Tcp.send_to_guest(vm, identity), identity);

        vm.api.pause();
        for (direction, [bytes, packets]) in ["tx", "rx"].into_iter().zip(tap_counts()) {
            let metric = |name| vm.metric(&format!("/net_eth0/{direction}_{name}_count"));
            assert!(
                bytes > LENGTH && bytes / packets > LARGEST_PLAIN_FRAME,
                "{direction}: {bytes} in {packets}"
            );
            assert_eq!(metric("packets"), packets, "{direction}");
            assert_eq!(metric("bytes"), bytes, "{direction}");
        }
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn vsock_carries_the_payload_and_counts_it() {
    with_guest(|_, guest| {
        let vm = Stream::Vsock.send_to_guest(Vm::boot(guest), identity);
        let counts =
            |vm: &Vm| ["rx", "tx"].map(|way| vm.metric(&format!("/vsock/{way}_bytes_count")));
        // The rest is the shell's commands and answers.
        let payloads = |vm: &Vm| counts(vm).map(|count| (count / LENGTH, count % LENGTH < 1024));
        assert_eq!(payloads(&vm), [(1, true), (0, true)], "{:?}", counts(&vm));
        let vm = Stream::Vsock.receive_from_guest(vm, identity);
        assert_eq!(payloads(&vm), [(1, true), (1, true)], "{:?}", counts(&vm));
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn block_transfers_finish_in_a_restored_guest() {
    fn limit(vm: &Vm, drive: &str, size: usize) {
        let bucket = json!({"size": size, "refill_time": 10_000, "one_time_burst": LENGTH / 2});
        let request = json!({"drive_id": drive, "rate_limiter": {"bandwidth": bucket}});
        vm.api.patch(&format!("/drives/{drive}"), request).done();
    }
    fn move_under_way<'a>(vm: Vm<'a>, drive: &str, counter: &str) -> Vm<'a> {
        let counter = format!("/block_{drive}/{counter}");
        eventually("the transfer is under way", || {
            (vm.metric(&counter) > LENGTH / 10).then_some(())
        });
        vm.api.pause();
        assert!(vm.metric(&counter) < LENGTH);
        let vm = vm.moved();
        limit(&vm, drive, 0);
        vm
    }
    with_guest(|stage, guest| {
        let vm = Vm::boot(with_drives(stage, guest));
        // However fast the host is, these hold back the second half until they are lifted.
        limit(&vm, "source", 1 << 20);
        limit(&vm, "sink", 1 << 20);
        let vm = read_source(vm, |vm| move_under_way(vm, "source", "read_bytes"));
        write_sink(stage, vm, |vm| move_under_way(vm, "sink", "write_bytes"));
    });
}

#[test]
fn tcp_connections_carry_on_in_a_restored_guest() {
    with_networked_guest(|_, guest| {
        let vm = Vm::boot(guest);
        vm.shell.join_network();
        Stream::Tcp.receive_from_guest(Stream::Tcp.send_to_guest(vm, Vm::moved), Vm::moved);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn vsock_transfers_finish_through_a_restored_guests_listeners() {
    with_guest(|_, guest| {
        let vm = Stream::Vsock.send_to_guest(Vm::boot(guest), Vm::moved);
        Stream::Vsock.receive_from_guest(vm, Vm::moved);
    });
}
