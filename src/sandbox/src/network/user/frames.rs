//! The two frames that the launcher itself sends.

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    EthernetRepr, Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet, IpProtocol, Ipv4Packet,
    Ipv4Repr,
};

use super::{GATEWAY, GATEWAY_MAC, GUEST};
use crate::network::mac_for;

pub const ETHERNET_HEADER: usize = 14;
const ICMP_HEADER: usize = 8;

fn guest_mac() -> EthernetAddress {
    EthernetAddress(mac_for(GUEST))
}

fn frame(header: EthernetRepr, length: usize, fill: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let mut frame = EthernetFrame::new_unchecked(vec![0; ETHERNET_HEADER + length]);
    header.emit(&mut frame);
    fill(frame.payload_mut());
    frame.into_inner()
}

/// The guest's question for the gateway's hardware address.
pub fn arp_request() -> Vec<u8> {
    let request = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr: guest_mac(),
        source_protocol_addr: GUEST,
        target_hardware_addr: EthernetAddress::default(),
        target_protocol_addr: GATEWAY,
    };
    let header = EthernetRepr {
        src_addr: guest_mac(),
        dst_addr: EthernetAddress::BROADCAST,
        ethertype: EthernetProtocol::Arp,
    };
    frame(header, request.buffer_len(), |it| {
        request.emit(&mut ArpPacket::new_unchecked(it))
    })
}

/// The gateway's answer to a `packet` that it will not pass on, so that its sender need not wait.
pub fn refusal(packet: &Ipv4Packet<&[u8]>) -> Vec<u8> {
    let bytes: &[u8] = packet.as_ref();
    let quoted = &bytes[..bytes.len().min(usize::from(packet.header_len()) + 8)];
    let ip = Ipv4Repr {
        src_addr: GATEWAY,
        dst_addr: GUEST,
        next_header: IpProtocol::Icmp,
        payload_len: ICMP_HEADER + quoted.len(),
        hop_limit: 64,
    };
    let header = EthernetRepr {
        src_addr: GATEWAY_MAC,
        dst_addr: guest_mac(),
        ethertype: EthernetProtocol::Ipv4,
    };
    frame(header, ip.buffer_len() + ip.payload_len, |bytes| {
        let mut answer = Ipv4Packet::new_unchecked(bytes);
        ip.emit(&mut answer, &ChecksumCapabilities::default());
        answer.payload_mut()[ICMP_HEADER..].copy_from_slice(quoted);
        let mut message = Icmpv4Packet::new_unchecked(answer.payload_mut());
        message.set_msg_type(Icmpv4Message::DstUnreachable);
        message.set_msg_code(Icmpv4DstUnreachable::CommProhibited.into());
        message.fill_checksum();
    })
}
