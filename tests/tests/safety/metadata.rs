//! Malformed frames for the metadata service, through the network device.

use jumpjack_tests::{GUEST_ADDRESS, MMDS_ADDRESS};

use crate::driver::{Driver, Kind};
use crate::puppet::with_puppet;

const VIRTIO_HEADER: usize = 12;
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const ARP: [u8; 2] = [8, 6];

fn frame(kind: [u8; 2], packet: &[u8]) -> Vec<u8> {
    [&[0; VIRTIO_HEADER][..], &[0xff; 6], &MAC, &kind, packet].concat()
}

fn who_has_the_service() -> Vec<u8> {
    let (guest, service) = (GUEST_ADDRESS.octets(), MMDS_ADDRESS.octets());
    let question = [
        &[0, 1, 8, 0, 6, 4, 0, 1][..],
        &MAC,
        &guest,
        &[0; 6],
        &service,
    ];
    frame(ARP, &question.concat())
}

/// With no checksums, as a driver that offloads them sends it.
fn syn(port: u16) -> Vec<u8> {
    let ip = [0x45, 0, 0, 44, 0, 0, 0x40, 0, 64, 6, 0, 0];
    let tcp = [
        0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x60, 2, 0xff, 0xff, 0, 0, 0, 0, 2, 4, 5, 0xb4,
    ];
    let (guest, service) = (GUEST_ADDRESS.octets(), MMDS_ADDRESS.octets());
    frame(
        [8, 0],
        &[&ip[..], &guest, &service, &port.to_be_bytes(), &tcp].concat(),
    )
}

/// Cut at each length, far too long, and with each byte changed.
fn spoilt(sound: &[u8]) -> Vec<Vec<u8>> {
    let mut frames = vec![[sound, &[0xff; 65_000]].concat()];
    for at in 1..sound.len() {
        frames.push(sound[..at].to_vec());
        frames.extend(
            [0, 1, 0x4f, 0xff].map(|byte| [&sound[..at], &[byte], &sound[at + 1..]].concat()),
        );
    }
    frames
}

#[test]
fn malformed_frames_and_a_syn_flood_leave_the_service_answering() {
    with_puppet(|_, puppet| {
        let mut driver = Driver::start(puppet, Kind::Net);
        driver.send(&spoilt(&who_has_the_service()));
        driver.send(&spoilt(&syn(1)));
        assert!(puppet.monitor.metric("/mmds/rx_accepted_err") > 0);

        let before = puppet.monitor.status_mib("RssAnon");
        driver.send(&(1..=u16::MAX).step_by(4).map(syn).collect::<Vec<_>>());
        let [made, ended] = ["created", "destroyed"]
            .map(|what| puppet.monitor.metric(&format!("/mmds/connections_{what}")));
        assert!(made > 0 && made - ended <= 30, "{made} {ended}");
        let growth = puppet.monitor.status_mib("RssAnon") - before;
        assert!(growth < 8, "it grew by {growth} MiB");

        // What waits from the flood comes first, and has a limit too.
        let is_answered = (0..500).any(|_| {
            driver.send(&[who_has_the_service()]);
            let reply = driver.receive();
            reply[VIRTIO_HEADER..][12..14] == ARP
                && reply[VIRTIO_HEADER..][28..32] == MMDS_ADDRESS.octets()
        });
        assert!(is_answered);
        puppet.assert_well();
    });
}
