//! Drives.

use std::process::Command;

use jumpjack_tests::{Guest, Stage, debian_kernel, kernel, output_of, with_kvm};
use serde_json::json;

fn e2fsprogs(stage: &Stage, words: &[&str]) -> String {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    output_of(
        Command::new(words[0])
            .args(&words[1..])
            .env("PATH", path)
            .current_dir(stage.folder()),
    )
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_file_survives_a_reboot_and_a_read_only_drive_stays_as_it_is() {
    with_kvm(
        |stage| {
            stage.link("kernel", kernel("microvm"));
            stage.blank_disk("data", 32);
            e2fsprogs(stage, &["mke2fs", "-q", "-t", "ext4", "data"]);
            stage.write("fixed", [7; 4096]);
        },
        |stage| {
            let guest = |script| {
                let drives = Guest::new(stage, "kernel").drive("data", json!({})).drive(
                    "fixed",
                    json!({"is_read_only": true, "cache_type": "Unsafe"}),
                );
                drives.script(script).finish()
            };
            let first = guest(
                "mount /dev/vda /mnt && cat /bin/busybox /bin/busybox >/mnt/file && echo sum=$(md5sum </mnt/file) && umount /mnt
                 for disk in vda vdb; do echo disk=$(cd /sys/block/$disk; cat serial; echo; cat size ro queue/write_cache); done
                 echo flushes=$(awk '{print $16}' /sys/block/vda/stat)
                 echo x >/dev/vdb || echo refused=yes",
            );
            assert_eq!(
                first.values("disk"),
                ["data 65536 0 write back", "fixed 8 1 write through"]
            );
            assert!(first.value("flushes").parse::<u32>().unwrap() > 0);
            assert_eq!(first.value("refused"), "yes");

            let second = guest("mount -o ro /dev/vda /mnt && echo sum=$(md5sum </mnt/file)");
            assert_eq!(second.value("sum"), first.value("sum"));
            e2fsprogs(stage, &["e2fsck", "-f", "-n", "data"]);
            e2fsprogs(stage, &["debugfs", "-R", "dump file dumped", "data"]);
            assert!(
                std::fs::read(stage.path("dumped")).unwrap()
                    == std::fs::read(stage.path("busybox")).unwrap().repeat(2)
            );
            assert_eq!(std::fs::read(stage.path("fixed")).unwrap(), [7; 4096]);
        },
    );
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn debians_kernel_finds_all_17_drives_through_acpi() {
    const MODULES: [&str; 2] = ["virtio_mmio.ko.xz", "virtio_blk.ko.xz"];
    with_kvm(
        |stage| {
            let debian = debian_kernel("6.12");
            stage.link("vmlinuz", debian.join("vmlinuz"));
            stage.jumpjack(&["kernel", "prepare", "vmlinuz", "--output", "kernel"]);
            for (folder, module) in ["virtio", "block"].into_iter().zip(MODULES) {
                stage.link(
                    module,
                    debian
                        .join("modules/kernel/drivers")
                        .join(folder)
                        .join(module),
                );
            }
        },
        |stage| {
            let names: Vec<String> = (0..17).map(|number| format!("disk{number}")).collect();
            let guest = names
                .iter()
                .fold(Guest::new(stage, "kernel"), |guest, name| {
                    stage.write(name, format!("{name:<511}\n"));
                    guest.drive(name, json!({}))
                });
            let script = "insmod /virtio_mmio.ko.xz; insmod /virtio_blk.ko.xz
                          echo path=$(readlink /sys/block/vda); echo disks=$(cat /dev/vd?); drain; poweroff -f";
            let outcome = guest.script_with(script, &MODULES).run();
            assert!(outcome.value("path").contains("LNRO0005:00"), "{outcome}");
            assert_eq!(outcome.value("disks"), names.join(" "));
            assert!(
                outcome.status == Some(0) && outcome.log.contains("powered off"),
                "{outcome}"
            );
        },
    );
}
