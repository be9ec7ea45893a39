//! Ethernet, VLAN tags and ARP.
//!
//! The TCP stack sees only IP packets. An answer goes back the way its question came, so there is
//! no route or neighbour table that could be wrong about the guest's network.

use std::net::Ipv4Addr;

use smoltcp::wire::{ArpOperation, ArpPacket, ArpRepr, EthernetAddress, Ipv4Packet};

const OWN_MAC: EthernetAddress = EthernetAddress([0x06, 0x01, 0x23, 0x45, 0x67, 0x01]);
const MAC_BYTES: usize = 6;
const HEADER_BYTES: usize = 14;

const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];
const TAG_TYPES: [[u8; 2]; 2] = [[0x81, 0x00], [0x88, 0xa8]];
const TAG_BYTES: usize = 4;
const MAX_TAG_BYTES: usize = 3 * TAG_BYTES;

const IPV4_DESTINATION_AT: usize = 16;
const ARP_TARGET_AT: usize = 24;
const ARP_BYTES: usize = 28;

/// How much of the start of a frame [`Port::claims`](crate::Port::claims) needs.
pub const CLAIM_BYTES: usize = HEADER_BYTES + MAX_TAG_BYTES + ARP_BYTES;
/// The largest packet that makes a frame of 1514 bytes, whatever tags it has.
pub const MAX_PACKET_BYTES: usize = 1500 - MAX_TAG_BYTES;

/// A frame that must not reach the host's network.
pub enum Claimed<'a> {
    Arp(Sender<'a>, &'a [u8]),
    Ipv4(Sender<'a>, &'a [u8]),
    /// Its tags hide where it goes. Linux strips any number of tags for VLAN 0, so it could well
    /// arrive at the service's address outside.
    TooManyTags,
}

/// Recognizes a frame for `address`, given at least its first [`CLAIM_BYTES`].
pub fn claim(frame: &[u8], address: Ipv4Addr) -> Option<Claimed<'_>> {
    let (mac, tagged) = frame.get(MAC_BYTES..)?.split_first_chunk()?;
    for tag_bytes in (0..=MAX_TAG_BYTES).step_by(TAG_BYTES) {
        let (tags, rest) = tagged.split_at_checked(tag_bytes)?;
        let (kind, payload) = rest.split_first_chunk()?;
        let sender = Sender { mac, tags };
        let is_ours = |at: usize| payload.get(at..at + 4) == Some(&address.octets());
        match *kind {
            IPV4 if is_ours(IPV4_DESTINATION_AT) => return Some(Claimed::Ipv4(sender, payload)),
            ARP if is_ours(ARP_TARGET_AT) => return Some(Claimed::Arp(sender, payload)),
            kind if TAG_TYPES.contains(&kind) => {}
            _ => return None,
        }
    }
    Some(Claimed::TooManyTags)
}

/// Where on the link a frame came from.
pub struct Sender<'a> {
    mac: &'a [u8; MAC_BYTES],
    tags: &'a [u8],
}

impl Sender<'_> {
    pub fn way_back(&self) -> WayBack {
        WayBack([self.mac, &OWN_MAC.0, self.tags].concat())
    }
}

/// The start of each frame for one sender, up to the frame's type.
#[derive(Clone)]
pub struct WayBack(Vec<u8>);

impl WayBack {
    /// Frames an IPv4 packet, which no router in the guest will then pass on.
    pub fn frame(&self, mut packet: Vec<u8>) -> Vec<u8> {
        let mut header = Ipv4Packet::new_unchecked(&mut packet);
        header.set_hop_limit(1);
        header.fill_checksum();
        [&self.0, &IPV4[..], &packet].concat()
    }

    /// The frame that answers an ARP packet, if that is a question.
    pub fn arp_reply(&self, packet: &[u8]) -> smoltcp::wire::Result<Option<Vec<u8>>> {
        let ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            target_protocol_addr,
            ..
        } = ArpRepr::parse(&ArpPacket::new_checked(packet)?)?
        else {
            return Ok(None);
        };
        let mut reply = [0; ARP_BYTES];
        ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: OWN_MAC,
            source_protocol_addr: target_protocol_addr,
            target_hardware_addr: source_hardware_addr,
            target_protocol_addr: source_protocol_addr,
        }
        .emit(&mut ArpPacket::new_unchecked(&mut reply));
        Ok(Some([&self.0, &ARP[..], &reply].concat()))
    }
}
