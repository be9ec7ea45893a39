//! One TCP connection, and the requests on it.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::time::Duration;

use smoltcp::socket::tcp::State;
use smoltcp::wire::TcpSeqNumber;

use crate::Service;
use crate::ethernet::WayBack;
use crate::http::{self, MAX_REQUEST_BYTES};
use crate::tcp::Endpoint;

/// A connection on which the guest sends nothing for this long is reset.
pub const IDLE_LIMIT: Duration = Duration::from_secs(120);

pub struct Connection {
    pub client: SocketAddrV4,
    /// Tells a repeated SYN from a new connection on the same port.
    pub first_sequence: TcpSeqNumber,
    endpoint: Endpoint,
    way_back: WayBack,
    last_heard: Duration,
    /// The start of requests that have no response yet.
    unanswered: Vec<u8>,
    /// What the socket has had no room for, of one response.
    unsent: VecDeque<u8>,
    closing: bool,
}

impl Connection {
    /// A connection that waits for the client's SYN on `endpoint`.
    pub fn new(
        client: SocketAddrV4,
        first_sequence: TcpSeqNumber,
        endpoint: Endpoint,
        way_back: WayBack,
    ) -> Self {
        Self {
            client,
            first_sequence,
            endpoint,
            way_back,
            last_heard: Duration::ZERO,
            unanswered: Vec::new(),
            unsent: VecDeque::new(),
            closing: false,
        }
    }

    /// Whether a segment is within the first GiB of the connection, which is all that is served.
    /// smoltcp can panic on a sequence number that is 2 GiB from the one that it expects.
    pub fn spans(&self, sequence: TcpSeqNumber) -> bool {
        (0..1 << 30).contains(&sequence.0.wrapping_sub(self.first_sequence.0))
    }

    /// Takes an IP packet, and returns the frame that answers it at once.
    pub fn receive(&mut self, packet: &[u8], service: &Service, now: Duration) -> Option<Vec<u8>> {
        self.last_heard = now;
        let reply = self.endpoint.receive(packet, now);
        self.serve(service, now);
        reply.map(|packet| self.way_back.frame(packet))
    }

    pub fn next_frame(&mut self, now: Duration) -> Option<Vec<u8>> {
        if now >= self.last_heard + IDLE_LIMIT {
            return self.reset(now);
        }
        let packet = self.endpoint.next_packet(now)?;
        Some(self.way_back.frame(packet))
    }

    /// Ends the connection, and returns the frame that tells the guest.
    pub fn reset(&mut self, now: Duration) -> Option<Vec<u8>> {
        self.endpoint.socket().abort();
        let packet = self.endpoint.next_packet(now)?;
        Some(self.way_back.frame(packet))
    }

    /// How long [`next_frame`](Self::next_frame) can wait.
    pub fn delay(&mut self, now: Duration) -> Duration {
        let until_idle = (self.last_heard + IDLE_LIMIT).saturating_sub(now);
        self.endpoint
            .delay(now)
            .map_or(until_idle, |delay| delay.min(until_idle))
    }

    /// Whether nothing is left to say. TIME-WAIT is cut short: this link has no late packets.
    pub fn is_over(&mut self, now: Duration) -> bool {
        !self.endpoint.socket().is_active() && self.endpoint.delay(now) != Some(Duration::ZERO)
    }

    /// Orders connections by how much the guest would miss them.
    pub fn worth(&mut self) -> impl Ord + use<> {
        let half_open = self.endpoint.socket().state() == State::SynReceived;
        (!half_open, self.last_heard)
    }

    /// Answers requests until the input ends or the socket is full. A guest that does not read
    /// its responses thus stops being read itself.
    fn serve(&mut self, service: &Service, now: Duration) {
        let socket = self.endpoint.socket();
        while socket.may_send() {
            let sent = socket
                .send_slice(self.unsent.make_contiguous())
                .unwrap_or(0);
            self.unsent.drain(..sent);
            if !self.unsent.is_empty() {
                return;
            }
            self.unsent.shrink_to_fit();
            if self.closing {
                // Once both sides have closed, smoltcp ignores a window that opens again.
                if socket.send_queue() == 0 {
                    socket.close();
                }
                break;
            }

            let mut input = [0; MAX_REQUEST_BYTES];
            let room = &mut input[self.unanswered.len()..];
            let received = socket.recv_slice(room).unwrap_or(0);
            self.unanswered.extend_from_slice(&room[..received]);
            match http::exchange(&self.unanswered, |request| service.answer(request, now)) {
                Some(exchange) => {
                    self.unanswered.drain(..exchange.request_bytes);
                    self.unsent = exchange.response.into();
                    self.closing = exchange.closes;
                }
                None if socket.may_recv() => return,
                None => self.closing = true,
            }
        }
        // A client that is still sending must get to its end, to read the last response.
        while socket.recv(|unwanted| (unwanted.len(), !unwanted.is_empty())) == Ok(true) {}
    }
}
