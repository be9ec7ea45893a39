//! The balloon gives the guest's memory back to the host.

use jumpjack_tests::{Guest, Vm, eventually, payload};
use serde_json::{Value, json};

use crate::ways::with_payload_drive;
use crate::with_guest;

/// How much of the guest's 256 MiB it uses and then frees.
const USED_MIB: u64 = 128;

fn boot<'a>(guest: Guest<'a>, field: &str, value: impl Into<Value>) -> Vm<'a> {
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": false, field: value.into()});
    Vm::boot(guest.machine("mem_size_mib", 256).with("balloon", balloon))
}

fn use_memory(vm: &Vm) {
    vm.shell.run(&format!(
        "mount -t tmpfs -o size=100% tmpfs /mnt; dd if=/dev/zero of=/mnt/file bs=1M count={USED_MIB}"
    ));
}

fn statistics_once(vm: &Vm, what: &str, is_enough: impl Fn(&Value) -> bool) -> Value {
    eventually(what, || {
        Some(vm.api.get("/balloon/statistics").ok()).filter(&is_enough)
    })
}

/// Needs statistics to be on.
pub fn resize_balloon(vm: &Vm, mib: u64) {
    vm.api.patch("/balloon", json!({"amount_mib": mib})).done();
    statistics_once(vm, "the balloon has its size", |statistics| {
        statistics["actual_pages"] == 256 * mib
    });
}

/// Has the guest hint at its free pages once. Returns how many bytes the host has taken.
pub fn hint(vm: &Vm) -> usize {
    vm.api
        .request("PATCH", "/balloon/hinting/start", None)
        .done();
    eventually("the run is over", || {
        (vm.api.get("/balloon/hinting/status").ok() == json!({"host_cmd": 1, "guest_cmd": 0}))
            .then_some(())
    });
    vm.metric("/balloon/free_page_hint_freed")
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn hinting_lowers_resident_memory_and_takes_no_page_that_the_guest_is_using() {
    with_guest(|stage, guest| {
        let vm = boot(
            with_payload_drive(stage, guest, "disk", payload::LENGTH),
            "free_page_hinting",
            true,
        );
        use_memory(&vm);
        vm.shell.run("rm /mnt/file");
        let before = vm.monitor.status_mib("VmRSS");
        hint(&vm);
        assert!(
            vm.monitor.status_mib("VmRSS") + USED_MIB / 2 < before,
            "from {before} MiB"
        );

        // With nothing acknowledged, the guest has to take its pages back from under the device.
        vm.shell
            .begin("cat /dev/vda >/mnt/file; /probe receive - </mnt/file");
        for _ in 0..20 {
            vm.api
                .patch(
                    "/balloon/hinting/start",
                    json!({"acknowledge_on_stop": false}),
                )
                .done();
            vm.shell.run("true");
        }
        assert_eq!(vm.shell.result(), payload::checksum(payload::LENGTH));
        vm.api.patch("/balloon/hinting/stop", json!({})).done();
    });
}

#[test]
fn inflating_lowers_resident_memory_and_deflating_gives_the_guest_working_pages() {
    with_guest(|stage, guest| {
        let guest = with_payload_drive(stage, guest, "disk", payload::LENGTH);
        let vm = boot(guest, "stats_polling_interval_s", 1);
        use_memory(&vm);
        vm.shell.run("rm /mnt/file");
        let before = vm.monitor.status_mib("VmRSS");
        assert!(before > USED_MIB, "{before} MiB");

        // So large that most of it must be pages that were used.
        resize_balloon(&vm, 180);
        let after = vm.monitor.status_mib("VmRSS");
        assert!(
            after + USED_MIB / 2 < before,
            "from {before} to {after} MiB"
        );
        assert!(vm.metric("/balloon/inflate_count") > 0);

        resize_balloon(&vm, 0);
        let checksum = vm
            .shell
            .run("cat /dev/vda >/mnt/file; /probe receive - </mnt/file");
        assert_eq!(checksum, payload::checksum(payload::LENGTH));
        assert!(vm.metric("/balloon/deflate_count") > 0);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn statistics_follow_the_guests_memory_also_after_a_snapshot() {
    with_guest(|_, guest| {
        let vm = boot(guest, "stats_polling_interval_s", 3600);
        let interval = json!({"stats_polling_interval_s": 1});
        vm.api.patch("/balloon/statistics", interval).done();
        resize_balloon(&vm, 16);
        let total = vm.shell.run("awk '/MemTotal/ {print $2}' /proc/meminfo");
        let total = total.parse::<u64>().unwrap() << 10;
        let idle = statistics_once(&vm, "the total is the guest's own", |statistics| {
            statistics["total_memory"] == total
        });

        let vm = vm.moved();
        use_memory(&vm);
        let number = |statistics: &Value, name: &str| statistics[name].as_u64().unwrap_or(u64::MAX);
        let busy = statistics_once(&vm, "less memory is free", |statistics| {
            number(statistics, "free_memory") < number(&idle, "free_memory") - (USED_MIB << 19)
        });
        assert!(number(&busy, "minor_faults") > number(&idle, "minor_faults"));
        assert_eq!([&busy["target_mib"], &busy["actual_mib"]], [16, 16]);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn free_page_reporting_lowers_resident_memory_unasked() {
    with_guest(|_, guest| {
        let vm = boot(guest, "free_page_reporting", true);
        use_memory(&vm);
        let before = vm.monitor.status_mib("VmRSS");
        assert!(before > USED_MIB, "{before} MiB");
        vm.shell.run("rm /mnt/file");
        eventually("the pages are given back", || {
            (vm.monitor.status_mib("VmRSS") + USED_MIB / 2 < before).then_some(())
        });
    });
}
