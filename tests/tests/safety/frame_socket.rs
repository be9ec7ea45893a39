//! A network interface on a Unix socket, whose other end is slow or gone.

use std::io::Read;

use jumpjack_tests::small::{halting, interface, on_network, on_stage};
use jumpjack_tests::{Monitor, PATIENCE, Stage, Transport};
use serde_json::json;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::driver::{Descriptor, Driver, Kind, SCRATCH};
use crate::puppet::{Puppet, soon};

const HEADER: [u8; 12] = [0; 12];

fn listen(stage: &Stage) -> Socket {
    let listener = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    listener
        .bind(&SockAddr::unix(stage.path("net.sock")).unwrap())
        .unwrap();
    listener.listen(8).unwrap();
    listener
}

#[test]
fn a_plugged_interface_waits_for_a_slow_reader_and_outlives_it() {
    on_stage(|stage| {
        let listener = listen(stage);
        let mut puppet = Puppet::start(stage, |guest| guest.on(Transport::Pci));
        let api = puppet.monitor.api.clone();
        api.put(
            "/network-interfaces/eth0",
            interface("eth0", "unix:net.sock"),
        )
        .done();
        let mut wire = listener.accept().unwrap().0;
        wire.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut driver = Driver::start_at(&puppet, Kind::Net, 0);

        // No send buffer that the monitor asks for holds all of these.
        let frame = vec![7; 65_534];
        puppet.store(SCRATCH, &[&HEADER[..], &frame].concat());
        driver.describe(1, &[Descriptor(SCRATCH, 12 + 65_534, 0, 0)]);
        driver.offer(1, [0; 200]);
        wire.send(&frame).unwrap();
        assert!(driver.receive()[12..] == frame);
        assert!(driver.answered(1) < 200);
        let mut bytes = vec![0; 70_000];
        for number in 0..200 {
            if number == 5 {
                api.pause();
                api.resume();
            }
            let length = wire.read(&mut bytes).unwrap();
            assert!(bytes[..length] == frame);
        }
        driver.await_answers(1);

        driver.offer(1, [0; 200]);
        drop(wire);
        driver.await_answers(1);
        soon("the log names the cause", || {
            puppet.assert_well().contains("has closed its socket")
        });
        assert_eq!(puppet.assert_well().matches("interface eth0").count(), 1);
    });
}

#[test]
fn a_clone_gets_a_socket_only_if_its_guest_uses_no_offloads() {
    on_network(|stage| {
        let _listener = listen(stage);
        let load = |name: &str| {
            let overrides = [json!({"iface_id": "eth0", "host_dev_name": name})];
            let request = json!({"snapshot_path": "state", "mem_file_path": "memory", "network_overrides": overrides});
            Monitor::start(stage, &[])
                .api
                .put("/snapshot/load", request)
        };
        let on_socket = (halting(stage)
            .adding("network-interfaces", interface("eth0", "unix:net.sock")))
        .launch();
        on_socket.api.pause();
        crate::snapshot(&on_socket.api, "Full", ".").done();
        load("unix:net.sock").done();
        load("tap1").done();

        let puppet = Puppet::start(stage, |guest| {
            guest.adding("network-interfaces", interface("eth0", "tap0"))
        });
        let driver = Driver::start(&puppet, Kind::Net);
        // It agrees on the first feature, which is the checksum offload.
        let greeting = [
            (0x70, 0),
            (0x24, 0),
            (0x20, 1),
            (0x24, 1),
            (0x20, 1),
            (0x70, 11),
        ];
        puppet.run(&greeting.map(|(register, value)| driver.set(register, value)));
        puppet.monitor.api.pause();
        crate::snapshot(&puppet.monitor.api, "Full", ".").done();
        load("tap2").done();
        let fault = load("unix:net.sock").fault();
        assert!(
            fault.contains("net eth0") && fault.contains("offloads"),
            "{fault}"
        );
    });
}
