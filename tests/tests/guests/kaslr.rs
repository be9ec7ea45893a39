//! Both bases, as the guest itself sees them.

use jumpjack_machine::MemoryMap;
use jumpjack_rando::{GIB, Kernel, Layout, MIB};
use jumpjack_tests::{
    Guest, Outcome, Stage, busybox, debian_kernel, for_each_linux, kernel, seed, with_kvm,
};
use serde_json::json;

const LINKED_TEXT: u64 = 0xffff_ffff_8100_0000;
const FIXED_DIRECT_MAP: u64 = 0xffff_8880_0000_0000;

/// The first netlink socket lies in the direct map, whose base is a multiple of 1 GiB.
const SHOW_LAYOUT: &str = r#"
echo 1 >/proc/sys/kernel/kptr_restrict
echo text=$(grep -m1 ' _text$' /proc/kallsyms | cut -d' ' -f1)
echo physical=$(grep 'Kernel code' /proc/iomem | cut -d- -f1)
echo socket=$(sed -n '2s/ .*//p' /proc/net/netlink)
echo flags=$(od -An -tx1 -j529 -N1 /sys/kernel/boot_params/data)
echo rdrand=$(grep -c -m1 -w rdrand /proc/cpuinfo)
echo arguments="$*"
dmesg | head -n 20 | grep -q 'crng init done' && echo seeded=early
"#;

#[derive(Debug, Clone, Copy, PartialEq)]
struct Seen {
    text: u64,
    physical: u64,
    direct_map: u64,
    has_flag: bool,
}

const FIXED: Seen = Seen {
    text: LINKED_TEXT,
    physical: 16 * MIB,
    direct_map: FIXED_DIRECT_MAP,
    has_flag: false,
};

fn seen(outcome: &Outcome) -> Seen {
    Seen {
        text: outcome.address("text"),
        physical: outcome.address("physical"),
        direct_map: outcome.address("socket") / GIB * GIB,
        has_flag: outcome.address("flags") & 2 != 0,
    }
}

fn showing_layout<'a>(stage: &'a Stage, kernel: &str) -> Guest<'a> {
    Guest::new(stage, kernel)
        .boot("expose_symbols", true)
        .script(SHOW_LAYOUT)
}

fn assert_layouts_differ_and_repeat(stage: &Stage) {
    let seeded = showing_layout(stage, "kernel")
        .boot("randomization_seed", seed(1))
        .arguments("random.trust_cpu=off");
    let outcome = seeded.finish();
    assert_eq!(
        (outcome.value("rdrand"), outcome.value("seeded")),
        ("1", "early")
    );
    let (first, second) = (seen(&outcome), seen(&seeded.finish()));
    assert!(first.has_flag);
    assert_eq!((first.text, first.physical), (second.text, second.physical));
    for secret in [
        seed(1),
        format!("{:x}", first.text),
        format!("{:x}", first.physical),
    ] {
        assert!(!outcome.log.contains(&secret), "{outcome}");
    }

    // One boot in a hundred gets the same physical base by chance.
    let mut fresh = (0..5).map(|_| seen(&showing_layout(stage, "kernel").finish()));
    assert!(fresh.any(|other| other.text != first.text
        && other.physical != first.physical
        && other.direct_map != first.direct_map));
}

#[test]
fn microvm_gets_new_bases_unless_it_is_given_a_seed() {
    with_kvm(
        |stage| stage.link("kernel", kernel("microvm")),
        assert_layouts_differ_and_repeat,
    );
}

fn prepare_debian(stage: &Stage, series: &str) {
    stage.link("vmlinuz", debian_kernel(series).join("vmlinuz"));
    stage.jumpjack(&["kernel", "prepare", "vmlinuz", "--output", "kernel"]);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn debian_6_1_gets_new_bases_unless_it_is_given_a_seed() {
    with_kvm(
        |stage| prepare_debian(stage, "6.1"),
        assert_layouts_differ_and_repeat,
    );
}

for_each_linux!(; long: debians_kernel_gets_new_bases_unless_it_is_given_a_seed);

fn debians_kernel_gets_new_bases_unless_it_is_given_a_seed(series: &str) {
    with_kvm(
        |stage| prepare_debian(stage, series),
        assert_layouts_differ_and_repeat,
    );
}

#[test]
fn the_command_line_can_turn_it_off_or_fence_it_in() {
    with_kvm(
        |stage| stage.link("kernel", kernel("microvm")),
        |stage| {
            let off = showing_layout(stage, "kernel")
                .arguments("nokaslr")
                .finish();
            assert_eq!(seen(&off), FIXED);
            assert!(
                off.log.contains("not randomized") && off.log.contains("nokaslr"),
                "{off}"
            );

            let fenced = showing_layout(stage, "kernel")
                .arguments("mem=160M memmap=96M$16M -- nokaslr")
                .finish();
            assert!(
                seen(&fenced).has_flag && (112 * MIB..160 * MIB).contains(&seen(&fenced).physical),
                "{fenced}"
            );
        },
    );
}

#[test]
fn a_kernel_above_the_device_hole_boots_and_sees_all_of_its_memory() {
    with_kvm(
        |stage| stage.link("kernel", kernel("microvm")),
        |stage| {
            let (kernel, mib) = (Kernel::open(stage.path("kernel")).unwrap(), 4608);
            let free = MemoryMap::new(mib).unwrap().free_ram();
            let is_high = |byte: &u8| {
                Layout::choose(&kernel, &free, &[*byte; 32].into())
                    .unwrap()
                    .range()
                    .start
                    .0
                    > 4 * GIB + 64 * MIB
            };
            let script =
                format!("{SHOW_LAYOUT}\necho total=$(awk '/MemTotal/ {{print $2}}' /proc/meminfo)");
            let guest = showing_layout(stage, "kernel")
                .script(&script)
                .machine("mem_size_mib", mib);
            let outcome = guest
                .boot("randomization_seed", seed((0..=255).find(is_high).unwrap()))
                .finish();
            assert!(outcome.address("physical") > 4 * GIB, "{outcome}");
            assert!(
                outcome.value("total").parse::<u64>().unwrap() > 4400 << 10,
                "{outcome}"
            );
        },
    );
}

#[test]
fn a_bzimage_randomizes_itself_unless_the_mode_is_none() {
    with_kvm(
        // Under a misleading name, since the format is told by content.
        |stage| {
            stage.link(
                "vmlinux.elf",
                kernel("microvm").with_file_name("arch/x86/boot/bzImage"),
            )
        },
        |stage| {
            let guest = || showing_layout(stage, "vmlinux.elf").arguments("-- one  \"two words\"");
            let own = seen(&guest().finish());
            assert!(
                own.has_flag && own.direct_map != FIXED_DIRECT_MAP,
                "{own:x?}"
            );

            let off = guest().boot("randomization", "none").finish();
            assert_eq!(seen(&off), FIXED);
            assert_eq!(off.value("arguments"), "one two words");
        },
    );
}

#[test]
fn the_papers_config_file_and_flags_work_as_they_are() {
    with_kvm(
        |stage| {
            stage.link("vmlinux", kernel("microvm").with_file_name("vmlinux"));
            stage.link(
                "vmlinux.relocs",
                kernel("microvm").with_file_name("arch/x86/boot/compressed/vmlinux.relocs"),
            );
            std::fs::copy(busybox(), stage.path("rootfs")).unwrap();
        },
        |stage| {
            // With no UART, init reports on a second drive.
            let arguments = "reboot=k panic=1 pci=off nomodules 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd \
                init=/bin/sh -- -c \"mount -t proc proc /proc; head -n 1 /proc/kallsyms >/dev/vdb; reboot -f\"";
            let boot = |source| {
                stage.blank_disk("report", 1);
                let machine = json!({"vcpu_count": 1, "mem_size_mib": 256, "ht_enabled": false, "track_dirty_pages": false});
                let guest = Guest::new(stage, "vmlinux")
                    .with("boot-source", source)
                    .with("machine-config", machine);
                let guest = guest
                    .drive(
                        "rootfs",
                        json!({"is_root_device": true, "is_read_only": false}),
                    )
                    .drive("report", json!({}));
                let outcome = guest
                    .flags("--api-sock api --log-path file.log --level Debug --boot-timer")
                    .run();
                assert_eq!(outcome.status, Some(0), "{outcome}");
                u64::from_str_radix(
                    str::from_utf8(&std::fs::read(stage.path("report")).unwrap()[..16]).unwrap(),
                    16,
                )
                .unwrap()
            };
            assert_eq!(
                boot(json!({"kernel_image_path": "vmlinux", "boot_args": arguments})),
                LINKED_TEXT
            );
            assert!(
                std::fs::read_to_string(stage.path("file.log"))
                    .unwrap()
                    .contains("is not randomized")
            );
            let source = json!({"kernel_image_path": "vmlinux", "boot_args": arguments, "relocs_path": "vmlinux.relocs"});
            assert!((0..4).any(|_| boot(source.clone()) != LINKED_TEXT));
        },
    );
}
