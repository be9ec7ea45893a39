//! A fuzz target for the firewall.

use super::firewall::{Firewall, Verdict};
use super::route::Route;

/// Where every address is the host's own, nothing passes that could open a connection or carry a
/// datagram. Says whether the frame was understood.
pub fn frame(bytes: &[u8]) -> bool {
    const SYN: u8 = 2;
    let firewall = Firewall::default();
    firewall.note_inbound(bytes);
    let verdict = firewall.outbound(bytes, |_| Route::Local);
    if verdict == Verdict::Pass && bytes[12..14] != [8, 6] {
        let segment = &bytes[14 + usize::from(bytes[14] & 15) * 4..];
        assert!(bytes[12..14] == [8, 0] && bytes[23] == 6 && segment[13] & SYN == 0);
    }
    verdict != Verdict::Drop
}

/// A SYN, an ACK, a datagram, a ping and an ARP request.
pub fn frames() -> Vec<Vec<u8>> {
    let packet = |(protocol, flags): (u8, u8)| {
        let ip = [
            0x45, 0, 0, 40, 0, 0, 0, 0, 64, protocol, 0, 0, 10, 0, 2, 15, 192, 0, 2, 1,
        ];
        let ports_and_length = [1, 1, 0, 80, 0, 20];
        [
            &[0; 12][..],
            &[8, 0],
            &ip,
            &ports_and_length,
            &[0; 6],
            &[0x50, flags],
            &[0; 6],
        ]
        .concat()
    };
    let packets = [(6, 2), (6, 16), (17, 0), (1, 0)].map(packet);
    packets
        .into_iter()
        .chain([super::frames::arp_request()])
        .collect()
}
