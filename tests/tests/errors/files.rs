//! Kernels, tables, initrds and drives, and what is asked of them.

use std::process::Command;

use jumpjack_rando::sample::{Sample, bzimage};
use jumpjack_tests::{Guest, Outcome, output_of, programs, seed};
use serde_json::json;

use crate::{assert_refused, guest, on_stage};

#[test]
fn a_missing_cut_or_foreign_kernel() {
    on_stage(|stage| {
        let (elf, packed) = (Sample::new().elf(), bzimage(&Sample::new().payload()));
        stage.write("empty", "");
        stage.write("text", "hello\n");
        stage.write("cut", &elf[..5000]);
        stage.write("cut-bzimage", &packed[..5000]);
        stage.write("arm", [&elf[..18], &[183], &elf[19..]].concat());
        stage.link("program", &programs().monitor);
        stage.link("folder", stage.folder());
        output_of(Command::new("mkfifo").arg(stage.path("fifo")));
        let cases = [
            ("missing", "No such file"),
            ("empty", "an empty file"),
            ("text", "not a Linux kernel"),
            ("cut", "it has 5000 bytes"),
            ("cut-bzimage", "it has 5000 bytes"),
            ("arm", "built for AArch64"),
            ("program", "a program"),
            ("folder", "a folder"),
            ("fifo", "a FIFO"),
        ];
        for (name, cause) in cases {
            assert_refused(
                &Guest::new(stage, name).run(),
                1,
                &[&format!("\"{name}\""), cause],
            );
        }
    });
}

#[test]
fn a_missing_cut_or_foreign_table() {
    on_stage(|stage| {
        let sample = Sample::new();
        stage.write("vmlinux", sample.elf());
        stage.write("cut", &sample.table()[..16]);
        stage.write(
            "foreign",
            Sample {
                narrow: vec![0x80_0000],
                ..sample
            }
            .table(),
        );
        for (name, cause) in [
            ("missing", "No such file"),
            ("cut", "cut short"),
            ("foreign", "another kernel"),
            ("vmlinux", "not a whole relocation table"),
        ] {
            assert_refused(
                &Guest::new(stage, "vmlinux").boot("relocs_path", name).run(),
                1,
                &[&format!("\"{name}\""), cause],
            );
        }
    });
}

#[test]
fn too_little_memory_or_too_large_an_initrd() {
    on_stage(|stage| {
        stage.write("bzimage", bzimage(&Sample::new().payload()));
        stage.blank_disk("large", 300);
        stage.blank_disk("snug", 245);
        for kernel in ["kernel", "bzimage"] {
            assert_refused(
                &Guest::new(stage, kernel).machine("mem_size_mib", 17).run(),
                1,
                &[kernel, "17 MiB", "more memory"],
            );
            assert_refused(
                &Guest::new(stage, kernel).boot("initrd_path", "large").run(),
                1,
                &["\"large\" of 300 MiB", "256 MiB"],
            );
            assert_refused(
                &Guest::new(stage, kernel).boot("initrd_path", "snug").run(),
                1,
                &["\"snug\" of 245 MiB", "256 MiB"],
            );
        }
        assert_refused(&guest(stage).arguments("mem=16M").run(), 1, &["mem="]);
    });
}

#[test]
fn a_mode_that_cannot_be_had_is_never_a_quiet_downgrade() {
    on_stage(|stage| {
        stage.write("vmlinux", Sample::new().elf());
        stage.write("fixed", bzimage(b"payload"));
        stage.write(
            "bzimage",
            [&bzimage(b"payload")[..], b"KASLR disabled"].concat(),
        );
        let asking = |kernel, mode| Guest::new(stage, kernel).boot("randomization", mode);
        let cases = [
            (asking("vmlinux", "kaslr"), "no relocation table"),
            (asking("vmlinux", "fgkaslr"), "cannot randomize functions"),
            (asking("kernel", "fgkaslr"), "cannot randomize functions"),
            (asking("kernel", "kaslr").arguments("nokaslr"), "nokaslr"),
            (asking("fixed", "kaslr"), "CONFIG_RANDOMIZE_BASE"),
            (asking("bzimage", "fgkaslr"), "cannot randomize functions"),
            (
                asking("bzimage", "auto").boot("randomization_seed", seed(1)),
                "randomization_seed",
            ),
            // A bzImage's loader obeys the word even there.
            (
                asking("bzimage", "kaslr").arguments("-- nokaslr"),
                "nokaslr",
            ),
            (asking("kernel", "KASLR"), "\"KASLR\""),
        ];
        for (guest, cause) in cases {
            assert_refused(&guest.run(), 1, &[cause]);
        }
    });
}

#[test]
fn bad_drives_and_sockets() {
    on_stage(|stage| {
        stage.blank_disk("a", 1);
        stage.blank_disk("b", 1);
        let root = || json!({"is_root_device": true});
        let vsock = |cid: u32, path: &str| {
            guest(stage).with("vsock", json!({"guest_cid": cid, "uds_path": path}))
        };
        let cases = [
            (
                guest(stage).drive("missing", json!({})),
                "drive \"missing\"",
            ),
            (
                guest(stage).drive("/dev/zero", json!({})),
                "neither a file nor a block device",
            ),
            (
                guest(stage).drive("a", root()).drive("b", root()),
                "both \"a\" and \"b\"",
            ),
            (
                guest(stage).drive(
                    "a",
                    json!({"is_root_device": true, "partuuid": "1 init=/x"}),
                ),
                "partuuid",
            ),
            (
                (0..18).fold(guest(stage), |guest, id| {
                    guest.drive("a", json!({"drive_id": id.to_string(), "shared": true}))
                }),
                "limit is 17",
            ),
            (vsock(2, "v"), "guest_cid"),
            (vsock(3, "a"), "the file exists"),
            (vsock(3, &"v".repeat(108)), "108 bytes"),
        ];
        for (guest, cause) in cases {
            assert_refused(&guest.run(), 1, &[cause]);
        }
        assert!(stage.path("a").exists());
    });
}

#[test]
fn no_access_to_kvm() {
    // On the emulated host, where the test may take /dev/kvm away without touching the real one.
    on_stage(|stage| {
        stage.write("config.json", guest(stage).config.to_string());
        let script = "chmod 0 /dev/kvm; setpriv --bounding-set -all \"$@\" 2>denied; echo $?; rm /dev/kvm; \"$@\" 2>absent; echo $?";
        let monitor = programs().monitor.to_str().unwrap();
        let statuses = stage.jumpjack(&[
            "emulate",
            "--",
            "sh",
            "-c",
            script,
            "sh",
            monitor,
            "--no-api",
            "--config-file",
            "config.json",
        ]);
        for ((file, cause), status) in [("denied", "join the group"), ("absent", "No such file")]
            .into_iter()
            .zip(statuses.split_terminator('\n').chain([""]))
        {
            let log = std::fs::read_to_string(stage.path(file)).unwrap();
            assert_refused(
                &Outcome {
                    status: status.parse().ok(),
                    console: String::new(),
                    log,
                },
                1,
                &["/dev/kvm", cause],
            );
        }
    });
}
