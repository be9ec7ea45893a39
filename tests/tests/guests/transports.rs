//! One guest with every device that the monitor serves itself, on each transport, before and after a snapshot.

use jumpjack_tests::{HOST_ADDRESS, Transport, Vm, for_each_transport, payload};
use serde_json::json;

use crate::balloon::hint;
use crate::memory_hotplug::resize_memory;
use crate::pmem::{assert_holds, mount_with_dax, new_file_system};
use crate::ways::{Stream, read_source, with_drives, with_payload_drive, write_sink};
use crate::with_networked_guest;

for_each_transport!(; pci: every_device_works_before_and_after_a_snapshot; long: the_payload_crosses_each_device_and_a_snapshot);

fn every_device_works_before_and_after_a_snapshot(transport: Transport) {
    const LENGTH: usize = 4 << 20;
    with_networked_guest(|stage, guest| {
        let image = new_file_system(stage, "pmem");
        let balloon = json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_hinting": true});
        let mut guest = with_payload_drive(
            stage,
            with_payload_drive(stage, guest, "plain", LENGTH),
            "ring",
            LENGTH,
        )
        .adding("pmem", json!({"id": "pmem0", "path_on_host": image}))
        .with("memory-hotplug", json!({"total_size_mib": 256}))
        .with("balloon", balloon)
        .with("entropy", json!({}));
        guest.config["drives"][1]["io_engine"] = "Async".into();
        let vm = Vm::boot(guest.on(transport));
        let on_pci = vm
            .shell
            .number("readlink -f /sys/block/vda | grep -c pci0000 || true");
        assert_eq!(on_pci > 0.0, transport == Transport::Pci);
        vm.shell.join_network();
        mount_with_dax(&vm, "pmem0");
        resize_memory(&vm, 64);
        vm.shell.run("cat /dev/vda >/copy");

        let use_each = |vm: &Vm, name: &str| {
            for file in ["/dev/vda", "/dev/vdb", "- </copy"] {
                assert_eq!(
                    vm.shell.run(&format!("/probe receive {file}")),
                    payload::checksum(LENGTH)
                );
            }
            vm.shell
                .run("dd if=/copy of=/dev/vdb bs=1M oflag=direct conv=fsync");
            vm.shell.run(&format!(
                "ping -c1 {HOST_ADDRESS}; head -c 64 /dev/hwrng >/dev/null"
            ));
            vm.shell
                .run(&format!("echo {name} >/mnt/{name}; sync /mnt/{name}"));
            assert!(hint(vm) > 0 && vm.metric("/pmem_pmem0/queue_event_count") > 0);
            assert_eq!(vm.metric("/block_ring/write_bytes"), LENGTH);
        };
        use_each(&vm, "parent");
        let vm = vm.moved();
        use_each(&vm, "clone");
        resize_memory(&vm, 0);
        assert_eq!(
            vm.shell.run("/probe receive - </copy"),
            payload::checksum(LENGTH)
        );
        vm.shell.run("umount /mnt");
        assert_holds(&image, &["parent", "clone"]);
        assert_eq!(
            vm.shell
                .run("cat /proc/sys/kernel/tainted; dmesg | grep -i 'ACPI.*error' || true"),
            "0"
        );
    });
}

fn the_payload_crosses_each_device_and_a_snapshot(transport: Transport) {
    with_networked_guest(|stage, guest| {
        let mut guest = with_drives(stage, guest).on(transport);
        (0..2).for_each(|drive| guest.config["drives"][drive]["io_engine"] = "Async".into());
        let mut vm = Vm::boot(guest);
        vm.shell.join_network();
        vm = write_sink(stage, read_source(vm, Vm::moved), Vm::moved);
        for stream in [Stream::Tcp, Stream::Vsock] {
            vm = stream.receive_from_guest(stream.send_to_guest(vm, Vm::moved), Vm::moved);
        }
    });
}
