//! pmem, as a file system with DAX.

use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_tests::{Stage, Transport, Vm, busybox, for_each_transport, output_of, with_kvm};
use serde_json::json;

use crate::ways::local_disk;
use crate::{kernel_and_probe, small_guest, with_guest};

for_each_transport!(; long: a_read_only_file_keeps_its_bytes_whatever_the_guest_writes, it_can_be_the_root);

/// An ext4 whose blocks are pages, as DAX needs.
pub fn new_file_system(stage: &Stage, name: &str) -> PathBuf {
    let image = local_disk(stage, name, 16);
    output_of(
        Command::new("/sbin/mke2fs")
            .args(["-q", "-t", "ext4", "-b", "4096"])
            .arg(&image),
    );
    image
}

pub fn mount_with_dax(vm: &Vm, device: &str) {
    vm.shell.run(&format!(
        "mount -t ext4 -o dax /dev/{device} /mnt; grep -q 'mnt.*dax' /proc/mounts"
    ));
}

/// Asserts that `image` has a file for each of `names` that holds its name.
pub fn assert_holds(image: &Path, names: &[&str]) {
    for name in names {
        let held = output_of(
            Command::new("/sbin/debugfs")
                .arg("-R")
                .arg(format!("cat /{name}"))
                .arg(image),
        );
        assert_eq!(held.trim(), *name);
    }
}

fn a_read_only_file_keeps_its_bytes_whatever_the_guest_writes(transport: Transport) {
    with_guest(|stage, guest| {
        std::fs::write(stage.local("image"), "kept").unwrap();
        let pmem = json!({"id": "ro", "path_on_host": stage.local("image"), "read_only": true});
        let vm = Vm::boot(guest.adding("pmem", pmem).on(transport));
        vm.shell
            .run("printf lost | dd of=/dev/pmem0 conv=fsync; echo 3 >/proc/sys/vm/drop_caches");
        assert_eq!(
            vm.shell
                .run("tr -d '\\0' </dev/pmem0; blockdev --getsize64 /dev/pmem0"),
            "kept2097152"
        );
        assert_eq!(std::fs::read(stage.local("image")).unwrap(), b"kept");
    });
}

fn it_can_be_the_root(transport: Transport) {
    let set_up = |stage: &Stage| {
        kernel_and_probe(stage);
        stage.link("root", busybox());
    };
    with_kvm(set_up, |stage| {
        std::fs::copy(stage.path("root"), stage.local("root")).unwrap();
        let other = json!({"id": "other", "path_on_host": local_disk(stage, "other", 2)});
        let root = json!({"id": "root", "path_on_host": stage.local("root"), "root_device": true, "read_only": true});
        let init = r#"init=/bin/sh -- -c "mount -t proc proc /proc; echo root=$(cat /proc/cmdline); stty echo; reboot -f""#;
        let outcome = small_guest(stage)
            .adding("pmem", other)
            .adding("pmem", root)
            .arguments(init)
            .on(transport)
            .run();
        assert!(
            outcome.status == Some(0) && outcome.value("root").contains("root=/dev/pmem1 ro"),
            "{outcome}"
        );
    });
}
