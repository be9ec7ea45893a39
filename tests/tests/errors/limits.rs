//! Input past a limit is refused at once, by a process that has far less memory than it would need.

use std::process::Command;

use jumpjack_rando::sample::{Sample, bzimage};
use jumpjack_tests::{Outcome, Running, Stage, output_of, programs};
use serde_json::json;

use crate::{assert_refused, guest, on_stage};

const MIB: u64 = 1 << 20;

fn capped(stage: &Stage, program: &std::path::Path, arguments: &str) -> Outcome {
    let mut command = Command::new("prlimit");
    command
        .arg(format!("--as={}", 400 * MIB))
        .arg(program)
        .args(arguments.split(' '));
    Running::spawn(stage, "", &mut command).wait()
}

/// A sparse file that begins with `start`.
fn padded(stage: &Stage, name: &str, start: &[u8], mib: u64) {
    stage.write(name, start);
    let file = std::fs::File::options().write(true).open(stage.path(name));
    file.unwrap().set_len(mib * MIB).unwrap();
}

/// A bzImage whose kernel is followed by `mib` of zeros.
fn packed(stage: &Stage, packer: &str, mib: u64) {
    padded(stage, "payload", &Sample::new().elf(), mib);
    let script = format!("{packer} <payload >packed");
    output_of(
        Command::new("sh")
            .args(["-c", &script])
            .current_dir(stage.folder()),
    );
    stage.write(
        "bzimage",
        bzimage(&std::fs::read(stage.path("packed")).unwrap()),
    );
}

#[test]
fn a_kernel_that_is_too_large_or_unpacks_to_too_much() {
    on_stage(|stage| {
        let prepare = |name| {
            capped(
                stage,
                &programs().launcher,
                &format!("kernel prepare {name} -o out"),
            )
        };
        for packer in ["gzip -1", "zstd -1", "lz4 -l", "lzop -1"] {
            packed(stage, packer, 513);
            assert_refused(&prepare("bzimage"), 1, &["unpacks to", "limit of 512 MiB"]);
        }
        // Within the limit, but not within the cap.
        packed(stage, "zstd -1", 500);
        assert_refused(&prepare("bzimage"), 1, &["500 MiB of memory"]);

        padded(stage, "vmlinux", &Sample::new().elf(), 4097);
        assert_refused(&prepare("vmlinux"), 1, &["limit of 4096 MiB"]);
        padded(stage, "bzimage", &bzimage(b"payload"), 513);
        assert_refused(&prepare("bzimage"), 1, &["limit of 512 MiB"]);
        output_of(Command::new("mkfifo").arg(stage.path("fifo")));
        assert_refused(&prepare("fifo"), 1, &["a FIFO"]);
        assert_refused(&prepare("/dev/zero"), 1, &["a device"]);
        assert!(!stage.path("out").exists());
    });
}

#[test]
fn a_table_a_config_a_filter_or_a_state_file_past_its_limit() {
    on_stage(|stage| {
        let run = |flags: &str| {
            capped(
                stage,
                &programs().monitor,
                &format!("--no-api --config-file {flags}"),
            )
        };
        let small = || guest(stage).machine("mem_size_mib", 64);
        stage.write("vmlinux", Sample::new().elf());
        padded(stage, "large", &Sample::new().table(), 8192);
        let with_table = small()
            .boot("kernel_image_path", "vmlinux")
            .boot("relocs_path", "large");
        stage.write("table.json", with_table.config.to_string());
        stage.write(
            "device.json",
            small()
                .boot("kernel_image_path", "/dev/zero")
                .config
                .to_string(),
        );
        stage.write("deep", "[".repeat(40_000));
        stage.write(
            "vm.json",
            small().with("drives", json!([])).config.to_string(),
        );
        let state = [
            &b"jumpjack state\r\n\x01\0\0\0\0\0\0\0"[..],
            &(8192 * MIB - 32).to_le_bytes(),
        ]
        .concat();
        padded(stage, "state", &state, 8192);
        for (flags, cause) in [
            ("table.json", "limit of 64 MiB"),
            ("device.json", "a device"),
            ("large", "limit of 1024 KiB"),
            ("vm.json --metadata deep", "limit of 127 levels"),
            ("vm.json --seccomp-filter large", "limit of 1024 KiB"),
        ] {
            assert_refused(&run(flags), 1, &[cause]);
        }

        let monitor = jumpjack_tests::Monitor::start(stage, &[]);
        let request = json!({"snapshot_path": "state", "mem_file_path": "large"});
        let fault = monitor.api.put("/snapshot/load", request).fault();
        assert!(fault.contains("16 MiB"), "{fault}");
    });
}
