//! Memory that the host adds and takes back.

use jumpjack_tests::{Snapshot, Transport, Vm, eventually, for_each_transport, payload};
use serde_json::json;

use crate::ways::with_payload_drive;
use crate::with_guest;

for_each_transport!(; long: it_holds_data_through_diffs_and_goes_back_to_the_host);

pub fn resize_memory(vm: &Vm, mib: u64) {
    vm.api
        .patch("/hotplug/memory", json!({"requested_size_mib": mib}))
        .done();
    eventually("the guest has the size", || {
        (vm.api.get("/hotplug/memory").ok()["plugged_size_mib"] == mib).then_some(())
    });
}

fn it_holds_data_through_diffs_and_goes_back_to_the_host(transport: Transport) {
    with_guest(|stage, guest| {
        let guest = with_payload_drive(stage, guest, "disk", payload::LENGTH)
            .machine("track_dirty_pages", true)
            .with("memory-hotplug", json!({"total_size_mib": 512}));
        let (vm, snapshot) = (Vm::boot(guest.on(transport)), Snapshot::new(stage));
        let total_mib = |vm: &Vm| {
            vm.shell
                .number("awk '/MemTotal/ {print $2 / 1024}' /proc/meminfo")
                .round()
        };
        let booted = total_mib(&vm);
        vm.save("Full", &snapshot);
        vm.api.resume();
        resize_memory(&vm, 200);
        assert_eq!(total_mib(&vm), booted + 200.0);
        // It is more than the boot's memory has room for, and the drive reads straight into it.
        vm.shell
            .run("mount -t tmpfs -o size=200M tmpfs /mnt; cat /dev/vda >/mnt/file");
        assert_eq!(vm.metric("/memory_hotplug/plug_bytes"), 200 << 20);
        vm.save("Diff", &snapshot);
        drop(vm);

        let vm = Vm::restore(stage, &snapshot);
        assert_eq!(
            vm.shell.run("/probe receive - </mnt/file; rm /mnt/file"),
            payload::checksum(payload::LENGTH)
        );
        let before = vm.monitor.status_mib("VmRSS");
        resize_memory(&vm, 0);
        let after = vm.monitor.status_mib("VmRSS");
        assert!(
            after + 60 < before && total_mib(&vm) == booted,
            "from {before} to {after} MiB"
        );
    });
}
