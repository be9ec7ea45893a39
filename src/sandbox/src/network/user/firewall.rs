//! Which of the guest's frames pass to passt.
//!
//! passt connects to whatever address it is asked for, the host's own among them. The guest is root on
//! its side, so the rules must hold here, for frames of any shape.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Mutex;

use jumpjack_base::lock;
use smoltcp::wire::{
    EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket, UdpPacket,
};

use super::route::Route;
use super::{GATEWAY, GUEST, NAME_SERVER, Published, frames};

const DNS_PORT: u16 = 53;
/// At least this many of the latest clients of published UDP ports are remembered, and at most twice as many.
const FLOWS: usize = 16_384;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Pass,
    Drop,
    /// With this answer.
    Refuse(Vec<u8>),
}

#[derive(Default)]
pub struct Firewall {
    pub host_ports: Vec<u16>,
    pub published: Vec<Published>,
    pub forwards_dns: bool,
    /// The newer and the older.
    pub(super) flows: Mutex<[HashSet<Flow>; 2]>,
}

/// The guest's UDP port, and its peer.
type Flow = (u16, SocketAddrV4);

impl Firewall {
    /// Judges a frame of the guest's.
    pub fn outbound(&self, frame: &[u8], route: impl FnOnce(Ipv4Addr) -> Route) -> Verdict {
        if EthernetFrame::new_checked(frame).is_ok_and(|it| it.ethertype() == EthernetProtocol::Arp)
        {
            return Verdict::Pass;
        }
        let Some(packet) = whole_packet(frame).filter(|it| it.src_addr() == GUEST) else {
            return Verdict::Drop;
        };
        let to = packet.dst_addr();
        let is_allowed = match packet.next_header() {
            IpProtocol::Tcp => TcpPacket::new_checked(packet.payload()).ok().map(|tcp| {
                // Only a SYN makes passt connect. All else belongs to a connection that was allowed.
                let is_answer = tcp.ack() && self.is_published(tcp.src_port(), false);
                !tcp.syn() || is_answer || self.may_reach(to, Some(tcp.dst_port()), route)
            }),
            IpProtocol::Udp => UdpPacket::new_checked(packet.payload()).ok().map(|udp| {
                let flow = (udp.src_port(), SocketAddrV4::new(to, udp.dst_port()));
                let is_answer = lock(&self.flows).iter().any(|it| it.contains(&flow));
                is_answer || self.may_reach(to, Some(udp.dst_port()), route)
            }),
            IpProtocol::Icmp => Some(self.may_reach(to, None, route)),
            _ => Some(false),
        };
        match is_allowed {
            Some(true) => Verdict::Pass,
            Some(false) => Verdict::Refuse(frames::refusal(&packet)),
            None => Verdict::Drop,
        }
    }

    /// Notes who sends to a published UDP port, and so may get an answer.
    pub fn note_inbound(&self, frame: &[u8]) {
        if let Some(packet) = whole_packet(frame).filter(|it| it.next_header() == IpProtocol::Udp)
            && let Ok(udp) = UdpPacket::new_checked(packet.payload())
            && self.is_published(udp.dst_port(), true)
        {
            let [newer, older] = &mut *lock(&self.flows);
            newer.insert((
                udp.dst_port(),
                SocketAddrV4::new(packet.src_addr(), udp.src_port()),
            ));
            if newer.len() == FLOWS {
                *older = std::mem::take(newer);
            }
        }
    }

    /// Whether the guest may be the first to send there.
    pub fn may_reach(
        &self,
        to: Ipv4Addr,
        port: Option<u16>,
        route: impl FnOnce(Ipv4Addr) -> Route,
    ) -> bool {
        let is_open = port.is_some_and(|port| self.host_ports.contains(&port));
        let is_special =
            to.is_loopback() || to.is_link_local() || to.is_multicast() || to.octets()[0] == 0;
        if is_special || to == GATEWAY {
            return !is_special && is_open;
        }
        // passt forwards DNS over TLS too, which would be a second port of the host's.
        if to == NAME_SERVER {
            return self.forwards_dns && port == Some(DNS_PORT);
        }
        match route(to) {
            Route::Remote => true,
            Route::Local => is_open,
            Route::None => false,
        }
    }

    fn is_published(&self, port: u16, is_udp: bool) -> bool {
        (self.published.iter()).any(|it| (it.guest_port, it.is_udp) == (port, is_udp))
    }
}

/// One that is IPv4, and that passt cannot read otherwise than we do: no fragment, and nothing after it.
fn whole_packet(frame: &[u8]) -> Option<Ipv4Packet<&[u8]>> {
    let frame = EthernetFrame::new_checked(frame).ok()?;
    let packet = Ipv4Packet::new_checked(frame.payload()).ok()?;
    let is_ipv4 = frame.ethertype() == EthernetProtocol::Ipv4 && packet.version() == 4;
    let is_whole = !packet.more_frags() && packet.frag_offset() == 0;
    let fills_frame = usize::from(packet.total_len()) == frame.payload().len();
    (is_ipv4 && is_whole && fills_frame && packet.header_len() >= 20).then_some(packet)
}

#[cfg(test)]
mod tests;
