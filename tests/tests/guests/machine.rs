//! The vCPUs, the boot protocol, and the ways that a guest ends.

use std::io::Write;

use jumpjack_rando::sample::Sample;
use jumpjack_tests::{Guest, Stage, busybox, kernel, seed, with_kvm};
use serde_json::json;

const SHOW_TOPOLOGY: &str = r#"
cd /sys/devices/system/cpu
echo online=$(cat online)
for cpu in cpu0 cpu$(($(nproc) - 1)); do
    echo cpu=$(cd $cpu; cat topology/physical_package_id topology/core_id topology/thread_siblings_list cache/index2/shared_cpu_list)
done
echo last_level_cache=$(cat cpu0/cache/index3/shared_cpu_list)
echo complaints=$(dmesg | grep -c -E 'Firmware (Bug|Warn)|ACPI.*(Error|Warning)|WARNING: CPU')
"#;

fn microvm(stage: &Stage) {
    stage.link("kernel", kernel("microvm"));
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn vcpus_are_one_package_of_cores_and_threads() {
    with_kvm(microvm, |stage| {
        let cases = [
            (3, false, ["0 0 0 0", "0 2 2 2"]),
            (32, true, ["0 0 0-1 0-1", "0 15 30-31 30-31"]),
        ];
        for (vcpus, smt, first_and_last) in cases {
            let outcome = Guest::new(stage, "kernel")
                .machine("vcpu_count", vcpus)
                .machine("smt", smt)
                .script(SHOW_TOPOLOGY)
                .finish();
            assert_eq!(outcome.value("online"), format!("0-{}", vcpus - 1));
            assert_eq!(outcome.values("cpu"), first_and_last, "{outcome}");
            assert_eq!(outcome.value("complaints"), "0");
            // On the first Zen processors, Linux takes eight to share it whatever CPUID says.
            if vcpus <= 8 {
                assert_eq!(outcome.value("last_level_cache"), outcome.value("online"));
            }
        }
    });
}

#[test]
fn without_acpi_the_mp_table_and_the_command_line_describe_the_machine() {
    with_kvm(
        |stage| {
            microvm(stage);
            stage.link("root", busybox());
        },
        |stage| {
            let script = "mount -t sysfs sysfs /sys; echo cpus=$(nproc); echo disk=$(readlink /sys/block/vda); echo finished=yes; stty echo; reboot -f";
            let guest = Guest::new(stage, "kernel").machine("vcpu_count", 2).drive(
                "root",
                json!({"is_root_device": true, "is_read_only": true}),
            );
            let outcome = guest.boot("boot_args", format!("console=ttyS0 loglevel=3 reboot=k panic=-1 acpi=off init=/bin/sh -- -c \"{script}\"")).finish();
            assert_eq!(outcome.value("cpus"), "2");
            assert!(
                outcome.value("disk").contains("virtio-mmio-cmdline"),
                "{outcome}"
            );
        },
    );
}

#[test]
fn init_gets_its_words_and_the_console_input_and_can_power_off() {
    with_kvm(microvm, |stage| {
        stage.blank_disk("disk", 1);
        let script = "echo sum=$(head -n 40 | md5sum); for word in \"$@\"; do echo \"word=$word\"; done; drain; poweroff -f";
        let guest = Guest::new(stage, "kernel")
            .drive("disk", json!({}))
            .script(script);
        let mut running = guest
            .boot(
                "boot_args",
                "console=ttyS0 loglevel=3 -- mem=1M \"a  b\" root=x é",
            )
            .start();
        // Many times the UART's buffer, and sent long before the guest has a driver.
        let input = "0123456789abcdefghijklmnopqrstuvwxyz\n".repeat(40);
        running
            .child
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        let outcome = running.wait();
        assert_eq!(
            outcome.values("word"),
            ["mem=1M", "a  b", "root=x", "é"],
            "{outcome}"
        );
        stage.write("input", input);
        let sum = jumpjack_tests::output_of(
            std::process::Command::new("md5sum").arg(stage.path("input")),
        );
        assert_eq!(outcome.value("sum")[..32], sum[..32]);
        assert!(
            outcome.status == Some(0)
                && outcome.log.contains("powered off")
                && outcome.values("finished").is_empty(),
            "{outcome}"
        );
    });
}

#[test]
fn a_panic_is_logged_and_ends_as_the_guest_chooses() {
    with_kvm(microvm, |stage| {
        // With no reboot= the kernel resets through ACPI.
        let outcome = Guest::new(stage, "kernel")
            .boot("boot_args", "panic=-1")
            .script("exit 1")
            .run();
        assert!(
            outcome.status == Some(0) && outcome.log.contains("the guest kernel panicked"),
            "{outcome}"
        );
    });
}

#[test]
fn small_guests_show_the_boot_protocol_and_a_triple_fault() {
    let print_rng_seed: &[&[u8]] = &[
        b"\x48\x8b\xb6\x50\x02\0\0",       // mov rsi, [rsi + setup_data]
        b"\xb9\x30\0\0\0\x66\xba\xf8\x03", // mov ecx, 48; mov dx, 0x3f8
        b"\xac\xee\xe2\xfc",               // lodsb; out dx, al; loop
        b"\xb0\xfe\xe6\x64\xf4",           // reset
    ];
    let ring_boot_timer: &[&[u8]] = &[
        b"\x48\xc7\x04\x25\x18\xa0\0\0\x03\0\x10\0", // a page directory at 1 MiB for the fourth GiB
        b"\xb8\x83\0\0\xc0\x48\x89\x04\x25\0\0\x10\0", // its first page
        b"\xb8\0\0\0\xc0\xc6\x00\x7b",               // mov byte [0xc0000000], 123
        b"\xb0\xfe\xe6\x64\xf4",
    ];
    with_kvm(
        |stage| {
            stage.write(
                "seed",
                Sample::with_code(&print_rng_seed.concat()).prepared(),
            );
            stage.write(
                "timer",
                Sample::with_code(&ring_boot_timer.concat()).prepared(),
            );
            stage.write("fault", Sample::with_code(b"\x0f\x0b").prepared());
        },
        |stage| {
            let node = || {
                assert_eq!(
                    Guest::new(stage, "seed")
                        .boot("randomization_seed", seed(7))
                        .run()
                        .status,
                    Some(0)
                );
                std::fs::read(stage.path("console")).unwrap()
            };
            let (first, second) = (node(), node());
            assert_eq!(first[..16], *b"\0\0\0\0\0\0\0\0\x09\0\0\0\x20\0\0\0");
            assert_ne!(first[16..], second[16..]);

            let timed = Guest::new(stage, "timer")
                .flags("--boot-timer --id vm-1 --show-level")
                .run();
            assert!(
                timed
                    .log
                    .contains(" [vm-1:fc_vcpu 0:INFO] Guest-boot-time = "),
                "{timed}"
            );

            let fault = Guest::new(stage, "fault").run();
            assert!(
                fault.status == Some(1)
                    && fault.log.contains("error: the guest had a triple fault"),
                "{fault}"
            );
        },
    );
}

#[test]
fn huge_pages_are_advised_only_where_a_boot_fills_them_and_are_not_needed() {
    let mut sample = Sample::with_code(b"\x66\xba\xf8\x03\xb0\x21\xee\xf4");
    sample.bytes.resize(4 << 20, 1);
    sample.bss = 8 << 20;
    with_kvm(
        |stage| stage.write("kernel", sample.prepared()),
        |stage| {
            let advised_and_huge_kib = || {
                let mut running = Guest::new(stage, "kernel").start();
                running.wait_for("!");
                let maps =
                    std::fs::read_to_string(format!("/proc/{}/smaps", running.child.id())).unwrap();
                let kib = |map: &str, field: &str| {
                    map.lines().find_map(|line| {
                        line.strip_prefix(field)?
                            .trim_end_matches("kB")
                            .trim()
                            .parse::<u64>()
                            .ok()
                    })
                };
                // Each mapping ends with its flags; "hg" is the advice.
                let advised = maps
                    .split_inclusive("\nVmFlags:")
                    .zip(maps.split("\nVmFlags:").skip(1));
                let advised =
                    advised.filter(|(_, rest)| rest.lines().next().unwrap().contains(" hg"));
                advised.fold((0, 0), |(size, huge), (map, _)| {
                    (
                        size + kib(map, "Size:").unwrap(),
                        huge + kib(map, "AnonHugePages:").unwrap(),
                    )
                })
            };
            // The kernel's six whole huge pages, and a 64th of the RAM with one more.
            assert_eq!(advised_and_huge_kib().0, (12 + 6) << 10);
            // SAFETY: this takes no pointers. It turns huge pages off for this process and its children.
            let status = unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) };
            assert_eq!(status, 0);
            assert_eq!(advised_and_huge_kib().1, 0);
        },
    );
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_root_that_does_not_mount_and_a_missing_init_are_named_in_the_log() {
    let set_up = |stage: &Stage| {
        microvm(stage);
        stage.link("root", busybox());
        stage.blank_disk("blank", 8);
        stage.blank_disk("empty", 8);
        let mut format = std::process::Command::new("/sbin/mke2fs");
        jumpjack_tests::output_of(format.args(["-q", "-t", "ext4"]).arg(stage.path("empty")));
    };
    with_kvm(set_up, |stage| {
        for (root, arguments, cause) in [
            (Some("blank"), "", "cannot mount its root \"/dev/vda\""),
            (None, "", "no root to mount"),
            (
                Some("root"),
                "init=/bin/shh",
                "cannot run its init \"/bin/shh\"",
            ),
            (Some("empty"), "", "no \"/sbin/init\""),
        ] {
            // With no console, as by default.
            let arguments = format!("reboot=k panic=-1 8250.nr_uarts=0 {arguments}");
            let mut guest = Guest::new(stage, "kernel").boot("boot_args", arguments);
            if let Some(root) = root {
                guest = guest.drive(root, json!({"is_root_device": true, "is_read_only": true}));
            }
            let outcome = guest.run();
            assert!(
                outcome.console.is_empty() && outcome.log.contains(cause),
                "{outcome}"
            );
        }
    });
}
