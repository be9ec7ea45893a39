use super::*;

const SYN: u8 = 2;
const ACK: u8 = 16;
const REMOTE: &str = "198.51.100.7";
const OWN: &str = "198.51.100.1";

fn route(to: Ipv4Addr) -> Route {
    match to.to_string().as_str() {
        OWN => Route::Local,
        "255.255.255.255" => Route::None,
        // Even where the kernel has a route, some addresses are barred.
        _ => Route::Remote,
    }
}

fn ip(protocol: u8, from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    let [from, to] = [from, to].map(|it| it.parse::<Ipv4Addr>().unwrap().octets());
    let length = u16::try_from(20 + payload.len()).unwrap().to_be_bytes();
    let middle = [0, 0, 0, 0, 64, protocol, 0, 0];
    [
        &[0; 12][..],
        &[8, 0, 0x45, 0],
        &length,
        &middle,
        &from,
        &to,
        payload,
    ]
    .concat()
}

fn tcp(port: u16, to: &str, to_port: u16, flags: u8) -> Vec<u8> {
    let ports = [port.to_be_bytes(), to_port.to_be_bytes()].concat();
    ip(
        6,
        "10.0.2.15",
        to,
        &[&ports[..], &[0; 8], &[0x50, flags], &[0; 6]].concat(),
    )
}

fn udp(from: &str, port: u16, to: &str, to_port: u16) -> Vec<u8> {
    ip(
        17,
        from,
        to,
        &[port, to_port, 8, 0].map(u16::to_be_bytes).concat(),
    )
}

fn passes(firewall: &Firewall, frame: &[u8]) -> bool {
    firewall.outbound(frame, route) == Verdict::Pass
}

#[test]
fn the_host_is_reached_only_on_the_ports_that_are_allowed() {
    let firewall = Firewall {
        host_ports: vec![7],
        ..Firewall::default()
    };
    for (to, expected) in [
        (REMOTE, [true, true]),
        (OWN, [true, false]),
        ("10.0.2.2", [true, false]),
        ("10.0.2.3", [false, false]),
        ("127.0.0.1", [false, false]),
        ("0.0.0.0", [false, false]),
        ("169.254.77.1", [false, false]),
        ("224.0.0.1", [false, false]),
        ("255.255.255.255", [false, false]),
    ] {
        let by_tcp = [7, 53].map(|port| passes(&firewall, &tcp(999, to, port, SYN)));
        let by_udp = [7, 53].map(|port| passes(&firewall, &udp("10.0.2.15", 999, to, port)));
        let by_icmp = passes(&firewall, &ip(1, "10.0.2.15", to, &[8; 8]));
        assert_eq!(
            (by_tcp, by_udp, by_icmp),
            (expected, expected, to == REMOTE),
            "{to}"
        );
    }
}

#[test]
fn the_hosts_name_server_gets_only_plain_dns() {
    let firewall = Firewall {
        forwards_dns: true,
        host_ports: vec![853],
        ..Firewall::default()
    };
    let verdicts = [53, 853, 80].map(|port| passes(&firewall, &tcp(999, "10.0.2.3", port, SYN)));
    assert_eq!(verdicts, [true, false, false]);
}

#[test]
fn a_published_port_may_answer_the_host_but_not_call_it() {
    let published = vec!["1:80".parse().unwrap()];
    let firewall = Firewall {
        published,
        ..Firewall::default()
    };
    let segments = [(80, SYN | ACK), (80, ACK), (80, SYN), (81, SYN | ACK)];
    let verdicts =
        segments.map(|(port, flags)| passes(&firewall, &tcp(port, "10.0.2.2", 22, flags)));
    assert_eq!(verdicts, [true, true, false, false]);
}

#[test]
fn only_the_latest_clients_of_a_published_udp_port_can_be_answered() {
    let published = vec!["1:80/udp".parse().unwrap()];
    let firewall = Firewall {
        published,
        ..Firewall::default()
    };
    for port in 1..60_000 {
        firewall.note_inbound(&udp("10.0.2.2", port, "10.0.2.15", 80));
    }
    firewall.note_inbound(&udp("10.0.2.2", 50_000, "10.0.2.15", 81));
    let answers = [(80, 50_000), (80, 60_000), (81, 50_000), (80, 1)]
        .map(|(port, client)| passes(&firewall, &udp("10.0.2.15", port, "10.0.2.2", client)));
    assert_eq!(answers, [true, false, false, false]);
}

#[test]
fn a_frame_that_could_be_read_in_two_ways_is_dropped() {
    let (firewall, sound) = (Firewall::default(), tcp(999, REMOTE, 80, SYN));
    // IPv6, a VLAN, the version, a short header, a fragment's two fields, and another sender.
    for (at, byte) in [
        (12, 0x86),
        (12, 0x81),
        (14, 0x65),
        (14, 0x44),
        (20, 0x20),
        (21, 1),
        (29, 16),
    ] {
        let mut frame = sound.clone();
        frame[at] = byte;
        assert_eq!(firewall.outbound(&frame, route), Verdict::Drop, "{at}");
    }
    let longer = [&sound[..], &[0]].concat();
    let verdicts = (0..=longer.len()).map(|length| passes(&firewall, &longer[..length]));
    assert!(verdicts.eq((0..=longer.len()).map(|length| length == sound.len())));
}
