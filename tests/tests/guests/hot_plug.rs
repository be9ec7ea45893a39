//! Devices that come and go, of which the guest learns through ACPI.

use jumpjack_tests::small::interface;
use jumpjack_tests::{HOST_ADDRESS, NbdServer, Transport, Vm, make_tap, with_network};
use serde_json::json;

use crate::pmem::{assert_holds, mount_with_dax, new_file_system};
use crate::ways::in_guest_soon;
use crate::with_guest;

#[test]
fn the_guest_finds_each_device_unasked_and_writes_everything_before_it_lets_go() {
    plug_and_unplug("");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn it_does_so_under_full_acpi_too() {
    plug_and_unplug("acpi=on");
}

fn plug_and_unplug(words: &str) {
    with_guest(|stage, guest| {
        with_network(|| {
            make_tap("tap0", HOST_ADDRESS);
            let [disk, remote, pmem] =
                ["disk", "remote", "pmem"].map(|name| new_file_system(stage, name));
            let server = NbdServer::start(&remote, "--format raw --persistent");
            let drive = |path, engine| json!({"drive_id": "new", "is_root_device": false, "path_on_host": path, "io_engine": engine});
            let vm = Vm::boot(guest.arguments(words).on(Transport::Pci));
            vm.api
                .put("/network-interfaces/eth0", interface("eth0", "tap0"))
                .done();
            vm.api
                .put("/pmem/new", json!({"id": "new", "path_on_host": pmem}))
                .done();
            in_guest_soon(&vm, "[ -e /dev/pmem0 -a -e /sys/class/net/eth0 ]");
            vm.shell.join_network();
            mount_with_dax(&vm, "pmem0");

            // The clone has what was plugged in, hears of what was on its way, and can plug more.
            vm.api.pause();
            vm.api.put("/drives/new", drive(json!(disk), "Sync")).done();
            let vm = vm.moved();
            vm.shell.run(&format!(
                "ping -c1 {HOST_ADDRESS}; echo pmem >/mnt/pmem; umount /mnt"
            ));
            for (name, next) in [
                ("sync", Some(drive(json!(disk), "Async"))),
                ("async", Some(drive(json!(server.uri()), "Sync"))),
                ("nbd", None),
            ] {
                in_guest_soon(&vm, "ls /dev/vd? >/dev/null");
                vm.shell.run(&format!(
                    "mkdir /{name}; mount -t ext4 /dev/vd? /{name}; echo {name} >/{name}/{name}"
                ));
                vm.api.delete("/drives/new").done();
                assert_eq!(vm.shell.run("ls /sys/block"), "pmem0");
                next.inspect(|body| vm.api.put("/drives/new", body.clone()).done());
            }
            vm.api.delete("/pmem/new").done();
            vm.api.delete("/network-interfaces/eth0").done();
            assert_eq!(
                vm.shell.run(
                    "ls /sys/block; ls /sys/bus/pci/devices | wc -l; cat /proc/sys/kernel/tainted"
                ),
                "2\n0"
            );
            for image in [&disk, &remote] {
                // The guest never unmounted it, so its journal is still to be replayed.
                jumpjack_tests::output_of(
                    std::process::Command::new("/sbin/e2fsck")
                        .args(["-p", "-E", "journal_only"])
                        .arg(image),
                );
            }
            assert_holds(&disk, &["sync", "async"]);
            assert_holds(&remote, &["nbd"]);
            assert_holds(&pmem, &["pmem"]);
        });
    });
}
