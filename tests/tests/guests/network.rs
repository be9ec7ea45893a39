//! What the guest sees of its network interface, and moving it to another TAP.

use std::fs;
use std::net::Ipv4Addr;

use jumpjack_tests::{HOST_ADDRESS, Snapshot, Vm, make_tap};
use serde_json::json;

use crate::with_networked_guest;

const MAC: &str = "06:00:c0:a8:4d:02";

/// Pings the host, and gives the TAPs on which the host has met the guest's MAC.
fn taps_after_ping(vm: &Vm, host: Ipv4Addr) -> Vec<String> {
    vm.shell.run(&format!("ping -c 1 -W 600 {host}"));
    let table = fs::read_to_string("/proc/thread-self/net/arp").unwrap();
    let rows = table.lines().filter(|row| row.contains(MAC));
    rows.map(|row| row.rsplit(' ').next().unwrap().to_owned())
        .collect()
}

#[test]
fn the_guest_takes_the_mac_the_mtu_and_the_offloads() {
    const OFFLOADS: [(&str, usize); 8] = [
        ("CSUM", 0),
        ("GUEST_CSUM", 1),
        ("GUEST_TSO4", 7),
        ("GUEST_TSO6", 8),
        ("GUEST_UFO", 10),
        ("HOST_TSO4", 11),
        ("HOST_TSO6", 12),
        ("HOST_UFO", 14),
    ];
    with_networked_guest(|_, guest| {
        make_tap("tap1", Ipv4Addr::new(192, 168, 78, 1));
        let interfaces = json!([
            {"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": MAC, "mtu": 1400},
            {"iface_id": "plain", "host_dev_name": "tap1"},
        ]);
        let vm = Vm::boot(guest.with("network-interfaces", interfaces));
        let show = |files| vm.shell.run(&format!("cd /sys/class/net; cat {files}"));
        assert_eq!(show("eth0/address"), MAC);
        assert_eq!(show("eth0/mtu eth1/mtu"), "1400\n1500");
        let features = show("eth0/device/features");
        for (name, bit) in OFFLOADS {
            assert_eq!(&features[bit..=bit], "1", "{name} in {features}");
        }
        vm.shell.join_network();
        assert_eq!(taps_after_ping(&vm, HOST_ADDRESS), ["tap0"]);
    });
}

#[test]
fn an_override_puts_a_clone_on_another_tap_while_its_parent_keeps_the_first() {
    with_networked_guest(|stage, mut guest| {
        guest.config["network-interfaces"][0]["guest_mac"] = MAC.into();
        let parent = Vm::boot(guest);
        parent.shell.join_network();
        let snapshot = Snapshot::new(stage);
        parent.save("Full", &snapshot);
        parent.api.resume();

        let other_host = Ipv4Addr::new(192, 168, 78, 1);
        make_tap("tap1", other_host);
        let overrides = json!([{"iface_id": "eth0", "host_dev_name": "tap1"}]);
        let clone = Vm::restore_with(stage, &snapshot, json!({"network_overrides": overrides}));
        clone.shell.run("ip address add 192.168.78.2/24 dev eth0");
        assert_eq!(taps_after_ping(&clone, other_host), ["tap1"]);
        assert!(taps_after_ping(&parent, HOST_ADDRESS).contains(&"tap0".into()));
    });
}
