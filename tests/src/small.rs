//! Guests of a few instructions, which even a KVM that cannot boot Linux runs.

use std::fs::File;

use jumpjack_rando::sample::Sample;
use serde_json::{Value, json};

use crate::{Guest, MMDS_ADDRESS, Stage, tiny_guest, with_kvm, with_network};

/// Puts a `kernel` that halts, the `tiny` guest and a `disk` on the stage.
pub fn furnish(stage: &Stage) {
    stage.write("kernel", Sample::new().prepared());
    stage.write("tiny", tiny_guest::kernel());
    stage.blank_disk("disk", 1);
}

/// A [furnished](furnish) stage on a host that has a KVM of any kind. It can hold sockets.
pub fn on_stage(work: impl FnOnce(&Stage)) {
    let furnished = |stage: &Stage| {
        furnish(stage);
        work(stage);
    };
    if File::options().write(true).open("/dev/kvm").is_ok() {
        Stage::here(furnished);
    } else {
        with_kvm(|_| {}, |_| Stage::here(furnished));
    }
}

/// As [`on_stage`], in a network of its own, where the monitor makes the TAPs that it is given.
pub fn on_network(work: impl FnOnce(&Stage)) {
    on_stage(|stage| with_network(|| work(stage)));
}

/// A guest that does nothing.
pub fn halting(stage: &Stage) -> Guest<'_> {
    Guest::new(stage, "kernel").machine("mem_size_mib", 64)
}

/// The [`tiny_guest`].
pub fn tiny(stage: &Stage) -> Guest<'_> {
    halting(stage).boot("kernel_image_path", "tiny")
}

/// A guest with one of each device, for [`on_network`].
pub fn equipped(guest: Guest<'_>) -> Guest<'_> {
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": false, "stats_polling_interval_s": 1});
    guest
        .drive("disk", json!({"drive_id": "root", "is_root_device": true}))
        .with("network-interfaces", json!([interface("eth0", "tap0")]))
        .with("mmds-config", mmds_config())
        .with("vsock", json!({"guest_cid": 3, "uds_path": "vsock"}))
        .with("balloon", balloon)
        .with("entropy", json!({}))
}

/// As [`equipped`], with the devices that it leaves out for a smaller snapshot or a plainer host.
pub fn fully_equipped(guest: Guest<'_>) -> Guest<'_> {
    let stage = guest.stage;
    stage.blank_disk("ring", 1);
    stage.blank_disk("pmem", 2);
    let mut guest = equipped(guest)
        .drive("ring", json!({"io_engine": "Async"}))
        .adding("pmem", json!({"id": "pmem0", "path_on_host": "pmem"}))
        .with("memory-hotplug", json!({"total_size_mib": 256}));
    guest.config["balloon"]["free_page_hinting"] = true.into();
    guest
}

/// The body of a network interface.
pub fn interface(id: &str, tap: &str) -> Value {
    json!({"iface_id": id, "host_dev_name": tap})
}

/// Puts the metadata service on `eth0`.
pub fn mmds_config() -> Value {
    json!({"network_interfaces": ["eth0"], "version": "V2", "ipv4_address": MMDS_ADDRESS})
}
