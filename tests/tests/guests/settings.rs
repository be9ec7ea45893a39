//! Settings of the API that the guest can see: a drive's file, the console, the processor, huge pages.

use std::collections::BTreeSet;
use std::fs;

use jumpjack_tests::{Guest, Vm, eventually, names_in, payload, with_emulated_host};
use serde_json::json;

use crate::page_server::restore_through_server;
use crate::ways::with_payload_drive;
use crate::{kernel_and_probe, small_guest, with_guest};

#[test]
fn a_patched_drive_has_the_new_files_size_and_bytes_also_after_a_snapshot() {
    const LENGTH: usize = 3 << 20;
    with_guest(|stage, guest| {
        stage.blank_disk("disk", 1);
        let file = fs::File::create(stage.path("larger")).unwrap();
        payload::Sender::default().send(file, LENGTH).unwrap();
        let vm = Vm::boot(guest.drive("disk", json!({})));
        let sectors = || vm.shell.run("cat /sys/block/vda/size");
        assert_eq!(sectors(), "2048");

        let request = json!({"drive_id": "disk", "path_on_host": "larger"});
        vm.api.patch("/drives/disk", request).done();
        eventually("the guest sees the size", || {
            (sectors() == "6144").then_some(())
        });
        let checksum = |vm: &Vm| vm.shell.run("/probe receive /dev/vda");
        assert_eq!(checksum(&vm), payload::checksum(LENGTH));
        assert_eq!(checksum(&vm.moved()), payload::checksum(LENGTH));
    });
}

#[test]
fn linux_gets_a_pit_and_hears_of_devices_twice_only_with_words_that_may_need_that() {
    with_guest(|stage, _| {
        stage.blank_disk("disk", 1);
        for (words, is_spared) in [("", true), ("nolapic_timer lapic=notscdeadline", false)] {
            let vm = Vm::boot(small_guest(stage).arguments(words).drive("disk", json!({})));
            let pit = format!("kvm-pit/{}\n", vm.monitor.pid());
            let is_pit = |id: &String| {
                fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|it| it == pit)
            };
            assert_eq!(names_in("/proc").iter().any(is_pit), !is_spared, "{words}");
            assert_eq!(
                vm.shell.run("dmesg").contains("error -16"),
                !is_spared,
                "{words}"
            );
            // Its timer goes on in a clone, whichever that is.
            let script = "usleep 1000; ls /sys/kernel | grep -c slab || cat /sys/block/vda/size";
            assert_eq!(vm.moved().shell.run(script), "0\n2048");
        }
    });
}

#[test]
fn linux_without_its_64_bit_entry_boots_by_pvh_and_can_flush_a_drive_by_default() {
    let set_up = |stage: &jumpjack_tests::Stage| {
        let mut bytes = fs::read(jumpjack_tests::kernel("microvm")).unwrap();
        bytes[24..32].fill(0xff);
        stage.write("kernel", bytes);
        stage.blank_disk("disk", 1);
    };
    jumpjack_tests::with_kvm(set_up, |stage| {
        let script = "echo cpus=$(nproc); echo cache=$(cat /sys/block/vda/queue/write_cache)
                      echo placeholder=$(cat /sys/block/vdb/size)";
        let guest = small_guest(stage)
            .machine("vcpu_count", 2)
            .drive("disk", json!({}));
        let guest = guest.drive("null", json!({"path_on_host": "/dev/null"}));
        let outcome = guest.script(script).finish();
        let facts = ["cpus", "cache", "placeholder"].map(|name| outcome.value(name));
        assert_eq!(facts, ["2", "write back", "0"]);
        assert!(outcome.log.contains("only by PVH"), "{outcome}");
    });
}

#[test]
fn the_console_goes_to_its_file_and_what_exceeds_its_limiter_is_dropped() {
    const ALLOWED: usize = 500;
    with_guest(|stage, guest| {
        // Less than a byte is added in the test's time.
        let bucket = json!({"size": ALLOWED, "refill_time": 1_000_000_000});
        let serial = json!({"serial_out_path": stage.local("serial"), "rate_limiter": bucket});
        let mut vm = Vm::boot(guest.arguments("loglevel=0").with("serial", serial));
        let text = vm
            .shell
            .run("seq -s , 400 | tee /dev/ttyS0; stty -F /dev/ttyS0 echo");
        assert!(text.len() > 2 * ALLOWED);
        let written = fs::read_to_string(stage.local("serial")).unwrap();
        assert_eq!(written, text[..ALLOWED]);
        assert!(!vm.monitor.outcome().console.contains("1,2,3"));
    });
}

#[test]
fn a_cpu_template_hides_a_feature_and_nothing_else() {
    let flags = |guest: Guest| -> BTreeSet<String> {
        let outcome = guest
            .script("echo flags=$(grep ^flags /proc/cpuinfo)")
            .launch()
            .wait();
        outcome
            .finished()
            .value("flags")
            .split(' ')
            .map(str::to_owned)
            .collect()
    };
    with_guest(|stage, guest| {
        let without_popcnt = format!("0b{}0{}", "x".repeat(8), "x".repeat(23));
        let template = json!({"cpuid_modifiers": [{
            "leaf": "0x1", "subleaf": "0x0", "flags": 0,
            "modifiers": [{"register": "ecx", "bitmap": without_popcnt}],
        }]});
        let plain = flags(guest.machine("vcpu_count", 2));
        // Its flags are those of either vCPU.
        let masked = flags(
            small_guest(stage)
                .machine("vcpu_count", 2)
                .with("cpu-config", template),
        );
        assert_eq!(
            Vec::from_iter(plain.symmetric_difference(&masked)),
            ["popcnt"]
        );
    });
}

/// Always emulated, since it changes a setting of the host's kernel.
#[test]
fn huge_pages_are_refused_until_reserved_and_then_hold_a_guest_and_its_clone() {
    const LENGTH: usize = 4 << 20;
    with_emulated_host(kernel_and_probe, |stage| {
        let guest = || small_guest(stage).machine("huge_pages", "2M");
        let refusal = guest().configure().api.action("InstanceStart").fault();
        assert!(refusal.contains("huge pages"), "{refusal}");

        if let Err(error) = fs::write("/proc/sys/vm/nr_hugepages", "96") {
            // The kernel of `kernels/build host` has none to give, so the refusal is all there is.
            let known = fs::read_to_string("/proc/filesystems").unwrap();
            return assert!(!known.contains("hugetlbfs"), "{error}");
        }
        let balloon =
            json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true});
        // With less memory, Linux has too little to spare to report any.
        let guest = guest()
            .machine("mem_size_mib", 192)
            .with("balloon", balloon);
        let mut parent = Vm::boot(with_payload_drive(stage, guest, "disk", LENGTH));
        // Another guest could take a page that went back, and this one would die at its next touch.
        eventually("the guest reports free pages", || {
            (parent.metric("/balloon/free_page_report_count") > 0).then_some(())
        });
        assert_eq!(parent.metric("/balloon/free_page_report_freed"), 0);
        assert!(parent.monitor.outcome().log.contains("frees no huge page"));
        parent.shell.run("cat /dev/vda >/kept");
        let [huge, small] =
            ["HugetlbPages", "RssAnon"].map(|field| parent.monitor.status_mib(field));
        assert!(
            huge > 16 && small < 16,
            "{huge} MiB huge, {small} MiB small"
        );

        let (clone, served) = restore_through_server(stage, &parent.into_snapshot());
        assert_eq!(
            clone.shell.run("/probe receive - </kept"),
            payload::checksum(LENGTH)
        );
        assert_eq!(served.page_size(), 2 << 20);
        assert!(clone.monitor.status_mib("HugetlbPages") > 0);
    });
}
