//! Which frames the service keeps from the host's network, and what it makes of them.

use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpRepr};

use super::guest::{GUEST, GUEST_MAC, Guest, IPV4, SERVICE, SERVICE_MAC};
use super::segment::{RAW_PORT, packet, syn};

const ARP: [u8; 2] = [8, 6];
const VLAN_7: [u8; 4] = [0x81, 0, 0, 7];
const OUTER_VLAN_9: [u8; 4] = [0x88, 0xa8, 0, 9];

type Party = ([u8; 6], [u8; 4]);

fn arp(operation: u8, from: Party, to: Party) -> Vec<u8> {
    [
        &[0, 1, 8, 0, 6, 4, 0, operation][..],
        &from.0,
        &from.1,
        &to.0,
        &to.1,
    ]
    .concat()
}

fn who_has(address: [u8; 4]) -> Vec<u8> {
    arp(1, (GUEST_MAC, GUEST.octets()), ([0; 6], address))
}

fn changed_syn(change: impl FnOnce(&mut Ipv4Packet<Vec<u8>>)) -> Vec<u8> {
    let mut ip = Ipv4Packet::new_unchecked(packet(&syn(RAW_PORT)));
    change(&mut ip);
    ip.fill_checksum();
    ip.into_inner()
}

#[test]
fn arp_finds_the_service() {
    let mut guest = Guest::v1();
    guest
        .port
        .receive(&guest.frame(ARP, &who_has(SERVICE.octets())));
    assert!(guest.port.deadline().unwrap() <= std::time::Instant::now());
    let reply = arp(
        2,
        (SERVICE_MAC, SERVICE.octets()),
        (GUEST_MAC, GUEST.octets()),
    );
    let frame = [&GUEST_MAC[..], &SERVICE_MAC, &ARP, &reply].concat();
    assert_eq!(guest.port.next_frame(), Some(frame));
    assert_eq!(
        (guest.port.next_frame(), guest.port.deadline()),
        (None, None)
    );
    let counts = guest.service.take_counts();
    assert_eq!(
        [
            counts["rx_accepted"],
            counts["tx_frames"],
            counts["tx_count"],
            counts["tx_bytes"]
        ],
        [1, 1, 1, 42]
    );
}

#[test]
fn frames_for_others_are_left_to_the_network() {
    let mut guest = Guest::v1();
    let elsewhere = changed_syn(|ip| ip.set_dst_addr([169, 254, 77, 3].into()));
    for tags in [vec![], VLAN_7.to_vec(), VLAN_7.repeat(3)] {
        guest.tags = tags;
        assert!(!guest.port.claims(&guest.frame(IPV4, &elsewhere)));
        assert!(
            !guest
                .port
                .claims(&guest.frame(ARP, &who_has([192, 0, 2, 1])))
        );
        assert!(
            !guest
                .port
                .claims(&guest.frame([0x86, 0xdd], &packet(&syn(RAW_PORT))))
        );
    }
}

#[test]
fn tagged_frames_are_answered_with_their_tags() {
    for tags in [VLAN_7.to_vec(), [OUTER_VLAN_9, VLAN_7, VLAN_7].concat()] {
        let mut guest = Guest::v1();
        guest.tags = tags;
        assert_eq!(guest.ask("GET /long", &[]).0, 200);
        guest.send_frame(&guest.frame(ARP, &who_has(SERVICE.octets())));
        assert!(guest.port.next_frame().unwrap()[12..].starts_with(&guest.tags));
    }
}

#[test]
fn no_pile_of_tags_carries_a_frame_past_the_service() {
    let mut guest = Guest::v1();
    guest.tags = [0x81, 0, 0, 0].repeat(40);
    guest.send_segment(&syn(RAW_PORT));
    assert_eq!(guest.next_packet(), None);
    let counts = guest.service.take_counts();
    assert_eq!([counts["rx_accepted_err"], counts["rx_bad_eth"]], [1, 1]);
}

#[test]
fn fragments_and_other_protocols_go_nowhere() {
    let mut guest = Guest::v1();
    guest.send_packet(&changed_syn(|ip| ip.set_more_frags(true)));
    guest.send_packet(&changed_syn(|ip| ip.set_frag_offset(1480)));
    guest.send_packet(&changed_syn(|ip| ip.set_next_header(IpProtocol::Udp)));
    assert_eq!(
        (guest.next_packet(), guest.count("rx_accepted_unusual")),
        (None, 3)
    );
}

#[test]
fn other_ports_refuse_connections() {
    let mut guest = Guest::v1();
    guest.send_segment(&TcpRepr {
        dst_port: 443,
        ..syn(RAW_PORT)
    });
    assert!(guest.segments()[0].rst());
    assert_eq!(guest.count("connections_created"), 0);
}

#[test]
fn an_offloaded_segment_of_64_kib_is_served_as_far_as_the_window_goes() {
    let mut guest = Guest::v1();
    let established = guest.shake_hands(syn(RAW_PORT));
    let requests = "GET /latest/id HTTP/1.1\r\n\r\n".repeat(2400);
    guest.send_segment(&TcpRepr {
        payload: requests.as_bytes(),
        ..established
    });
    let first = guest
        .segments()
        .into_iter()
        .find(|segment| segment.segment_len() > 0)
        .unwrap();
    assert!(first.ack_number() > established.seq_number);
    assert!(first.into_inner()[20..].starts_with(b"HTTP/1.1 200 "));
}
