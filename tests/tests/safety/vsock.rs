//! A guest that abuses vsock's credit, or opens connections without end.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixListener;

use crate::driver::{Driver, Kind};
use crate::puppet::{soon, with_puppet};

const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const DATA: u16 = 5;
const CREDIT_UPDATE: u16 = 6;
const CREDIT_REQUEST: u16 = 7;
const HEADER: usize = 44;

/// From the guest's `port` to the host's port 9. The credit is a capacity, and how much is used.
fn packet(port: u32, operation: u16, credit: [u32; 2], length: u32) -> Vec<u8> {
    let kind = 1 | u32::from(operation) << 16;
    let words = [3, 0, 2, 0, port, 9, length, kind, 0, credit[0], credit[1]];
    let mut bytes = words.map(u32::to_le_bytes).concat();
    bytes.resize(HEADER + length as usize, b'x');
    bytes
}

fn operation(packet: &[u8]) -> u16 {
    packet[30].into()
}

#[test]
fn a_guest_that_sends_past_its_credit_is_reset_and_nothing_piles_up() {
    with_puppet(|stage, puppet| {
        let listener = UnixListener::bind(stage.path("vsock_9")).unwrap();
        let mut driver = Driver::start(puppet, Kind::Vsock);
        driver.send(&[packet(1, REQUEST, [4096, 0], 0)]);
        assert_eq!(operation(&driver.receive()), RESPONSE);

        let flood = vec![packet(1, DATA, [4096, 0], 64 << 10); 64];
        driver.send(&flood);
        let before = puppet.monitor.status_mib("RssAnon");
        (0..32).for_each(|_| driver.send(&flood));
        let growth = puppet.monitor.status_mib("RssAnon") - before;
        assert!(growth < 8, "128 MiB made it grow by {growth} MiB");
        assert_eq!(operation(&driver.receive()), RESET);

        let delivered = io::read_to_string(listener.accept().unwrap().0).unwrap();
        assert!((64 << 10..2 << 20).contains(&delivered.len()));
        puppet.assert_well();
    });
}

#[test]
fn credit_that_a_guest_makes_up_gets_it_no_buffering_and_no_more_than_the_host_sent() {
    with_puppet(|stage, puppet| {
        let listener = UnixListener::bind(stage.path("vsock_9")).unwrap();
        let mut driver = Driver::start(puppet, Kind::Vsock);
        driver.send(&[packet(1, REQUEST, [u32::MAX, 0], 0)]);
        assert_eq!(operation(&driver.receive()), RESPONSE);
        let mut host = listener.accept().unwrap().0;
        host.set_nonblocking(true).unwrap();

        // The guest gives no buffers, so the host's socket must fill and stay full.
        let mut sent = 0;
        let credits = [[u32::MAX, 0], [0, u32::MAX], [1, 1 << 31], [u32::MAX, 1]];
        for credit in credits.into_iter().cycle().take(40) {
            driver.send(&[CREDIT_UPDATE, CREDIT_REQUEST].map(|kind| packet(1, kind, credit, 0)));
            match host.write(&vec![b'h'; 1 << 20]) {
                Ok(length) => sent += length,
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
        }
        assert!((1..2 << 20).contains(&sent), "{sent}");

        drop(host);
        driver.send(&[packet(1, CREDIT_UPDATE, [u32::MAX, 0], 0)]);
        let packets = std::iter::repeat_with(|| driver.receive());
        let data = packets.take_while(|packet| operation(packet) == DATA);
        assert_eq!(
            data.map(|packet| packet.len() - HEADER).sum::<usize>(),
            sent
        );
    });
}

#[test]
fn a_flood_of_connections_is_capped_leaves_the_api_room_and_ends_with_a_reset() {
    with_puppet(|stage, puppet| {
        let _listener = UnixListener::bind(stage.path("vsock_9")).unwrap();
        let mut driver = Driver::start(puppet, Kind::Vsock);
        let before = puppet.monitor.descriptors();
        let requests: Vec<_> = (1..=20_000)
            .map(|port| packet(port, REQUEST, [4096, 0], 0))
            .collect();
        driver.send(&requests);

        let open = puppet.monitor.metric("/vsock/conns_added");
        assert!((100..=1023).contains(&open), "{open}");
        puppet.monitor.api.pause();
        crate::snapshot(&puppet.monitor.api, "Full", ".").done();
        puppet.monitor.api.resume();

        driver.restart();
        soon("they are closed", || puppet.monitor.descriptors() <= before);
        puppet.assert_well();
    });
}
