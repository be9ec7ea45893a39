//! Real guests under the monitor.

mod balloon;
mod devices;
mod diffs;
mod hosts;
mod hot_plug;
mod kaslr;
mod limiters;
mod machine;
mod memory_hotplug;
mod mmds;
mod nbd;
mod network;
mod page_server;
mod pmem;
mod settings;
mod shuffled;
mod snapshots;
mod tracing;
mod transfers;
mod transports;
mod vhost_user;
mod vmclock;
mod vsock;
mod ways;

use jumpjack_tests::{
    Guest, HOST_ADDRESS, Stage, kernel, make_tap, with_kvm, with_network, with_two_processors,
};
use serde_json::json;

/// Puts on the stage what a [`jumpjack_tests::Vm`] needs.
fn kernel_and_probe(stage: &Stage) {
    stage.link("kernel", kernel("microvm"));
    stage.link("probe", env!("CARGO_BIN_EXE_probe"));
}

/// Small, so that its snapshots are.
fn small_guest(stage: &Stage) -> Guest<'_> {
    Guest::new(stage, "kernel").machine("mem_size_mib", 128)
}

/// Calls `body` with a guest that is not yet booted.
fn with_guest(body: impl FnOnce(&Stage, Guest)) {
    with_kvm(kernel_and_probe, |stage| body(stage, small_guest(stage)));
}

/// As [`with_guest`], with two vCPUs that run at the same time.
fn with_parallel_guest(body: impl FnOnce(&Stage, Guest)) {
    with_two_processors(kernel_and_probe, |stage| {
        body(stage, small_guest(stage).machine("vcpu_count", 2));
    });
}

/// As [`with_guest`], in a network of its own. The guest has the interface `eth0`, on `tap0`.
fn with_networked_guest(body: impl FnOnce(&Stage, Guest)) {
    with_guest(|stage, guest| {
        with_network(|| {
            make_tap("tap0", HOST_ADDRESS);
            let interfaces = json!([{"iface_id": "eth0", "host_dev_name": "tap0"}]);
            body(stage, guest.with("network-interfaces", interfaces));
        });
    });
}
