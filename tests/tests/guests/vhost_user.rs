//! Drives that qemu-storage-daemon serves.

use std::fs::{self, File};

use jumpjack_tests::payload::{self, Sender};
use jumpjack_tests::{Transport, VhostBackEnd, Vm, for_each_transport};
use serde_json::json;

use crate::ways::{local_disk, read_source, write_sink};
use crate::with_guest;

for_each_transport!(; pci: it_reads_writes_and_moves_with_a_snapshot; long: the_payload_crosses_it_and_a_snapshot);

fn it_reads_writes_and_moves_with_a_snapshot(transport: Transport) {
    const LENGTH: usize = 4 << 20;
    with_guest(|stage, guest| {
        let (source, sink) = (stage.local("source"), local_disk(stage, "sink", 4));
        Sender::default()
            .send(File::create(&source).unwrap(), LENGTH)
            .unwrap();
        let (reader, writer) = (
            VhostBackEnd::start(&source, false),
            VhostBackEnd::start(&sink, true),
        );
        let guest = guest
            .adding("drives", reader.drive("source"))
            .adding("drives", writer.drive("sink"));
        let vm = Vm::boot(guest.on(transport));
        assert_eq!(
            vm.shell.run("cat /sys/block/vda/ro /sys/block/vdb/ro"),
            "1\n0"
        );
        assert_eq!(
            vm.shell.run("/probe receive /dev/vda"),
            payload::checksum(LENGTH)
        );

        let vm = vm.moved();
        vm.shell
            .run("dd if=/dev/vda of=/dev/vdb bs=1M iflag=direct oflag=direct conv=fsync");
        assert!(fs::read(&source).unwrap() == fs::read(&sink).unwrap());
        vm.api
            .patch("/drives/sink", json!({"drive_id": "sink"}))
            .done();
        assert!(vm.metric("/vhost_user_block_sink/config_change_time_us") > 0);
        assert!(vm.metric("/vhost_user_block_sink/activate_time_us") > 0);
    });
}

fn the_payload_crosses_it_and_a_snapshot(transport: Transport) {
    with_guest(|stage, mut guest| {
        Sender::default()
            .send(
                File::create(stage.local("source")).unwrap(),
                payload::LENGTH,
            )
            .unwrap();
        local_disk(stage, "sink", 100);
        let back_ends =
            ["source", "sink"].map(|id| (id, VhostBackEnd::start(&stage.local(id), true)));
        for (id, back_end) in &back_ends {
            guest = guest.adding("drives", back_end.drive(id));
        }
        let vm = Vm::boot(guest.on(transport));
        write_sink(stage, read_source(vm, Vm::moved), Vm::moved);
    });
}
