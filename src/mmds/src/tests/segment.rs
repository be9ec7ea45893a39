//! TCP segments that no well-behaved stack would have to agree with.

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
};

use super::guest::{GUEST, Guest, SERVICE};

/// Below the ports of the guest's real clients.
pub const RAW_PORT: u16 = 1000;

pub fn syn(src_port: u16) -> TcpRepr<'static> {
    TcpRepr {
        src_port,
        dst_port: 80,
        control: TcpControl::Syn,
        seq_number: TcpSeqNumber(0),
        ack_number: None,
        window_len: u16::MAX,
        window_scale: None,
        max_seg_size: Some(9000),
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

/// The segment as an IP packet. Its TCP checksum is left out, as with offloading.
pub fn packet(segment: &TcpRepr) -> Vec<u8> {
    let header = Ipv4Repr {
        src_addr: GUEST,
        dst_addr: SERVICE,
        next_header: IpProtocol::Tcp,
        payload_len: segment.buffer_len(),
        hop_limit: 64,
    };
    let mut ip = Ipv4Packet::new_unchecked(vec![0; header.buffer_len() + segment.buffer_len()]);
    header.emit(&mut ip, &ChecksumCapabilities::default());
    segment.emit(
        &mut TcpPacket::new_unchecked(ip.payload_mut()),
        &GUEST.into(),
        &SERVICE.into(),
        &ChecksumCapabilities::ignored(),
    );
    ip.into_inner()
}

impl Guest {
    pub fn send_segment(&mut self, segment: &TcpRepr) {
        self.send_packet(&packet(segment));
    }

    /// All that the service sends now, which nobody acknowledges.
    pub fn segments(&mut self) -> Vec<TcpPacket<Vec<u8>>> {
        std::iter::from_fn(|| self.next_packet())
            .map(|packet| TcpPacket::new_unchecked(packet[20..].to_vec()))
            .collect()
    }

    /// Sends `syn`, and returns the empty segment that would finish the handshake.
    pub fn shake_hands(&mut self, syn: TcpRepr<'static>) -> TcpRepr<'static> {
        self.send_segment(&syn);
        let answer = self.segments().remove(0);
        assert!(answer.syn() && answer.ack_number() == syn.seq_number + 1);
        TcpRepr {
            control: TcpControl::None,
            seq_number: syn.seq_number + 1,
            ack_number: Some(answer.seq_number() + 1),
            max_seg_size: None,
            window_scale: None,
            sack_permitted: false,
            ..syn
        }
    }
}
