//! The service as one network interface sees it.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smoltcp::wire::{self, IpProtocol, Ipv4Packet, TcpPacket, TcpSeqNumber};

use crate::Service;
use crate::connection::Connection;
use crate::ethernet::{self, Claimed, WayBack};
use crate::tcp::Endpoint;

const HTTP_PORT: u16 = 80;
pub const MAX_CONNECTIONS: usize = 30;
/// Beyond this many, replies are lost as on a busy link, and the guest asks again.
pub const MAX_WAITING_REPLIES: usize = 64;

/// Takes an interface's frames for the service, and gives the frames that answer them.
///
/// It holds no memory while it has no connection.
pub struct Port {
    service: Arc<Service>,
    /// In the order of their turns to send.
    connections: VecDeque<Connection>,
    /// ARP replies, resets and acknowledgements: small frames, which nothing will make again.
    replies: VecDeque<Vec<u8>>,
}

impl Port {
    /// A port with no connections. Any that a restored guest remembers are reset when it uses them.
    pub fn new(service: Arc<Service>) -> Self {
        Self {
            service,
            connections: VecDeque::new(),
            replies: VecDeque::new(),
        }
    }

    /// Whether a frame from the guest belongs in [`receive`](Self::receive), and not on the host's
    /// network. `frame_start` is the whole frame, or at least [`CLAIM_BYTES`](crate::CLAIM_BYTES).
    pub fn claims(&self, frame_start: &[u8]) -> bool {
        ethernet::claim(frame_start, self.service.settings.address()).is_some()
    }

    /// Takes a whole Ethernet frame from the guest. Its TCP checksum need not be finished.
    pub fn receive(&mut self, frame: &[u8]) {
        self.receive_at(frame, self.service.started.elapsed());
    }

    /// Runs the timers, and gives the next Ethernet frame for the guest: at most 1514 bytes, with
    /// full checksums.
    pub fn next_frame(&mut self) -> Option<Vec<u8>> {
        if self.is_idle() {
            return None;
        }
        self.next_frame_at(self.service.started.elapsed())
    }

    /// When to call [`next_frame`](Self::next_frame) again, even if nothing arrives. It is in the
    /// past while a frame is waiting, so do not wait for it while the guest has no room.
    pub fn deadline(&mut self) -> Option<Instant> {
        if self.is_idle() {
            return None;
        }
        let now = self.service.started.elapsed();
        Some(self.service.started + now + self.delay_at(now)?)
    }

    fn is_idle(&self) -> bool {
        self.connections.is_empty() && self.replies.is_empty()
    }

    pub(crate) fn receive_at(&mut self, frame: &[u8], now: Duration) {
        let outcome = match ethernet::claim(frame, self.service.settings.address()) {
            Some(Claimed::Arp(sender, packet)) => sender
                .way_back()
                .arp_reply(packet)
                .map(|reply| self.reply(reply)),
            Some(Claimed::Ipv4(sender, packet)) => {
                self.receive_ipv4(packet, sender.way_back(), now)
            }
            Some(Claimed::TooManyTags) | None => {
                self.service.counters.rx_bad_eth.bump();
                Err(wire::Error)
            }
        };
        self.service.counters.rx_accepted.bump();
        if outcome.is_err() {
            self.service.counters.rx_accepted_err.bump();
        }
        self.forget_ended(now);
    }

    pub(crate) fn next_frame_at(&mut self, now: Duration) -> Option<Vec<u8>> {
        let frame = self.replies.pop_front().or_else(|| {
            (0..self.connections.len()).find_map(|_| {
                self.connections.rotate_left(1);
                self.connections.back_mut()?.next_frame(now)
            })
        });
        if let Some(frame) = &frame {
            self.service.counters.tx_frames.bump();
            self.service.counters.tx_count.bump();
            self.service.counters.tx_bytes.add(frame.len());
        }
        self.forget_ended(now);
        frame
    }

    pub(crate) fn delay_at(&mut self, now: Duration) -> Option<Duration> {
        if !self.replies.is_empty() {
            return Some(Duration::ZERO);
        }
        self.connections
            .iter_mut()
            .map(|connection| connection.delay(now))
            .min()
    }

    fn receive_ipv4(
        &mut self,
        packet: &[u8],
        way_back: WayBack,
        now: Duration,
    ) -> wire::Result<()> {
        let ip = Ipv4Packet::new_checked(packet)?;
        if ip.next_header() != IpProtocol::Tcp || ip.more_frags() || ip.frag_offset() != 0 {
            self.service.counters.rx_accepted_unusual.bump();
            return Ok(());
        }
        let tcp = TcpPacket::new_checked(ip.payload())?;
        self.service.counters.rx_count.bump();

        let client = SocketAddrV4::new(ip.src_addr(), tcp.src_port());
        let is_http = tcp.dst_port() == HTTP_PORT;
        if is_http && tcp.syn() && !tcp.ack() && !tcp.rst() {
            self.open(client, tcp.seq_number(), way_back.clone(), now)?;
        }
        let known = self
            .connections
            .iter_mut()
            .find(|known| is_http && known.client == client && known.spans(tcp.seq_number()));
        let reply = match known {
            Some(connection) => connection.receive(packet, &self.service, now),
            None => Endpoint::closed(ip.dst_addr(), now)
                .receive(packet, now)
                .map(|reset| way_back.frame(reset)),
        };
        self.reply(reply);
        Ok(())
    }

    /// Makes a place for a new connection. The newest always gets one, so that a flood of
    /// connections cannot lock the guest out.
    fn open(
        &mut self,
        client: SocketAddrV4,
        first_sequence: TcpSeqNumber,
        way_back: WayBack,
        now: Duration,
    ) -> wire::Result<()> {
        if let Some(index) = self.connections.iter().position(|old| old.client == client) {
            if self.connections[index].first_sequence == first_sequence {
                return Ok(());
            }
            // The guest has forgotten the old one, and needs no reset.
            self.forget(index);
        }
        if self.connections.len() == MAX_CONNECTIONS {
            let index = (0..MAX_CONNECTIONS).min_by_key(|&index| self.connections[index].worth());
            let evicted = index.and_then(|index| self.forget(index));
            self.reply(evicted.and_then(|mut connection| connection.reset(now)));
        }
        let mut endpoint = Endpoint::closed(self.service.settings.address(), now);
        endpoint
            .socket()
            .listen(HTTP_PORT)
            .map_err(|_| wire::Error)?;
        self.connections
            .push_back(Connection::new(client, first_sequence, endpoint, way_back));
        self.service.counters.connections_created.bump();
        Ok(())
    }

    fn reply(&mut self, frame: Option<Vec<u8>>) {
        match frame {
            Some(frame) if self.replies.len() < MAX_WAITING_REPLIES => {
                self.replies.push_back(frame)
            }
            Some(_) => self.service.counters.tx_errors.bump(),
            None => {}
        }
    }

    fn forget(&mut self, index: usize) -> Option<Connection> {
        self.service.counters.connections_destroyed.bump();
        self.connections.remove(index)
    }

    fn forget_ended(&mut self, now: Duration) {
        for index in (0..self.connections.len()).rev() {
            if self.connections[index].is_over(now) {
                self.forget(index);
            }
        }
        if self.is_idle() {
            self.connections.shrink_to_fit();
            self.replies.shrink_to_fit();
        }
    }
}
