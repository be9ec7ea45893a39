//! The config file's syntax and values.

use jumpjack_tests::{Outcome, Running, Stage};
use serde_json::json;

use crate::{assert_refused, guest, on_stage};

fn run_with(stage: &Stage, contents: impl AsRef<[u8]>) -> Outcome {
    stage.write("vm.json", contents);
    Running::start(stage, &["--no-api", "--config-file", "vm.json"]).wait()
}

#[test]
fn a_file_that_is_not_the_right_json() {
    on_stage(|stage| {
        assert_refused(
            &Running::start(stage, &["--no-api", "--config-file", "none"]).wait(),
            1,
            &["\"none\"", "No such file"],
        );
        assert_refused(
            &Running::start(stage, &["--no-api", "--config-file", "/dev/zero"]).wait(),
            1,
            &["limit of 1024 KiB"],
        );
        let cases: [(&[u8], _); 6] = [
            (b"", "line 1"),
            (b"{\n  \"drives\": [],\n}", "line 3 column 1"),
            (b"[]", "boot-source"),
            (b"{}", "missing field `boot-source`"),
            (
                br#"{"boot-source": {"kernel_image_path": "kernel", "randomisation": "kaslr"}}"#,
                "unknown field `randomisation`",
            ),
            (b"{\"caf\xe9\": 1}", "UTF-8"),
        ];
        for (contents, cause) in cases {
            assert_refused(&run_with(stage, contents), 1, &["\"vm.json\"", cause]);
        }
    });
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    on_stage(|stage| {
        let text =
            serde_json::to_string_pretty(&guest(stage).boot("initrd_path", "café").config).unwrap();
        let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| {
            text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()
        };
        for saved in [
            windows.clone().into_bytes(),
            utf16(&windows, u16::to_le_bytes),
            utf16(&windows, u16::to_be_bytes),
        ] {
            assert_refused(
                &run_with(stage, saved),
                1,
                &["initrd_path: cannot use \"café\""],
            );
        }
    });
}

#[test]
fn values_that_are_out_of_range_or_name_nothing() {
    on_stage(|stage| {
        let cases = [
            (guest(stage).machine("vcpu_count", 0), "0 vCPUs"),
            (guest(stage).machine("vcpu_count", 33), "33 vCPUs"),
            (
                guest(stage)
                    .machine("vcpu_count", 3)
                    .machine("ht_enabled", true),
                "3 vCPUs",
            ),
            (guest(stage).machine("mem_size_mib", 0), "mem_size_mib"),
            (
                guest(stage).machine("mem_size_mib", u64::MAX),
                "18446744073709551615 MiB",
            ),
            (
                guest(stage).with(
                    "balloon",
                    json!({"amount_mib": 257, "deflate_on_oom": true}),
                ),
                "257 MiB",
            ),
            (
                guest(stage).with(
                    "mmds-config",
                    json!({"network_interfaces": ["eth0"], "ipv4_address": "169.254.77.2"}),
                ),
                "\"eth0\"",
            ),
            (
                guest(stage).with("cpu-config", json!("absent.json")),
                "\"absent.json\"",
            ),
            (
                guest(stage).with("cpu-config", json!({"cpuid": []})),
                "unknown field `cpuid`",
            ),
            (
                guest(stage).arguments(&"x".repeat(2000)),
                "limit is 2047 bytes",
            ),
            (guest(stage).arguments("a=\"b"), "not closed"),
            (guest(stage).arguments("a\0b"), "NUL"),
        ];
        for (guest, cause) in cases {
            assert_refused(&guest.run(), 1, &[cause]);
        }
    });
}

#[test]
fn a_bad_seed_is_not_repeated_and_a_name_cannot_forge_a_line() {
    on_stage(|stage| {
        for seed in [json!("1234567".repeat(9)), json!(1_234_567)] {
            let outcome = guest(stage).boot("randomization_seed", seed).run();
            assert_refused(&outcome, 1, &["randomization_seed", "64 hex digits"]);
            assert!(!outcome.log.contains("1234567"), "{outcome}");
        }
        let outcome = guest(stage)
            .with("a\nb", json!(1))
            .boot("initrd_path", "x\nerror: \x1b[2J")
            .run();
        assert_refused(&outcome, 1, &["x\\nerror: \\u{1b}[2J"]);
        assert!(
            outcome.log.contains("key \"a\\nb\" is not known"),
            "{outcome}"
        );
    });
}

#[test]
fn a_misspelt_key_field_or_value_gets_a_suggestion() {
    on_stage(|stage| {
        let config = guest(stage).config.to_string();
        for (right, wrong) in [
            ("boot-source", "boot_source"),
            ("mem_size_mib", "mem_size_mb"),
            ("kernel_image_path", "kernelImagePath"),
        ] {
            let outcome = run_with(stage, config.replace(right, wrong));
            assert_refused(&outcome, 1, &[wrong, &format!("did you mean \"{right}\"?")]);
        }
        let outcome = guest(stage).machine("huge_pages", "transparant").run();
        assert_refused(&outcome, 1, &["did you mean \"Transparent\"?"]);

        // Firecracker ignores an unknown key at the top, so it gets a warning only.
        let outcome = guest(stage)
            .with("network_interfaces", json!([]))
            .boot("initrd_path", "none")
            .run();
        assert!(
            outcome.log.contains("did you mean \"network-interfaces\"?"),
            "{outcome}"
        );
    });
}
