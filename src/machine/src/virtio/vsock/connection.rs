//! One stream between a guest's socket and a Unix socket of the host.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Counters;
use super::packet::*;
use crate::to_u32;
use crate::virtio::buffers::Buffers;

/// The most that is held for a host that does not read, and the most in one packet.
pub(super) const CAPACITY: u32 = 64 << 10;
/// How long the guest has to answer a request or a close, and the host to take the last bytes.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The host has called, and the guest is yet to be told.
    Calling,
    Ringing,
    /// The guest has called, and is yet to be answered.
    Answering,
    Open,
    /// The host has closed, and the guest's reset is awaited.
    Closing,
    /// The guest is owed a reset.
    Resetting,
    /// The guest is done with it. What it sent may still be on its way to the host.
    Ended,
}

pub(super) struct Connection {
    stream: UnixStream,
    pub ports: Ports,
    phase: Phase,
    deadline: Option<Instant>,
    counters: Arc<Counters>,

    /// From the guest, not yet taken by the host.
    backlog: VecDeque<u8>,
    /// Whether the socket's having room is an event. It would be one after each read by the host.
    watches_room: bool,
    forwarded: Wrapping<u32>,
    /// `forwarded`, as the guest last heard it.
    reported: Wrapping<u32>,
    report_is_due: bool,
    guest_shutdown: u32,
    /// Each shutdown of the host's socket causes an event, so there must be only one.
    has_passed_shutdown: bool,

    sent: Wrapping<u32>,
    guest_capacity: u32,
    guest_forwarded: Wrapping<u32>,
    /// Events are edges, so this holds until a read finds nothing.
    may_be_readable: bool,
    host_has_finished: bool,
    host_has_closed: bool,
    has_told_of_close: bool,
}

impl Connection {
    pub fn from_host(stream: UnixStream, ports: Ports, counters: Arc<Counters>) -> Self {
        Self {
            stream,
            ports,
            phase: Phase::Calling,
            deadline: Some(Instant::now() + PATIENCE),
            counters,
            backlog: VecDeque::new(),
            watches_room: false,
            forwarded: Wrapping(0),
            reported: Wrapping(0),
            report_is_due: false,
            guest_shutdown: 0,
            has_passed_shutdown: false,
            sent: Wrapping(0),
            guest_capacity: 0,
            guest_forwarded: Wrapping(0),
            may_be_readable: true,
            host_has_finished: false,
            host_has_closed: false,
            has_told_of_close: false,
        }
    }

    pub fn from_guest(stream: UnixStream, request: &Header, counters: Arc<Counters>) -> Self {
        Self {
            phase: Phase::Answering,
            deadline: None,
            guest_capacity: request.capacity,
            ..Self::from_host(stream, request.ports(), counters)
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether its ports are free again.
    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    /// Bytes from the guest that the host has yet to take.
    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    pub fn is_finished(&self) -> bool {
        self.has_ended() && self.backlog.is_empty()
    }

    pub fn time_out(&mut self) {
        self.kill(if self.phase == Phase::Calling {
            Phase::Ended
        } else {
            Phase::Resetting
        });
    }

    /// Ends it, though neither side has asked for that.
    fn kill(&mut self, phase: Phase) {
        self.counters.conns_killed.bump();
        self.enter(phase);
    }

    /// The guest's driver is gone.
    pub fn abandon(&mut self) {
        // A call that the guest has not heard of can wait for the next driver.
        if self.phase != Phase::Calling {
            self.enter(Phase::Ended);
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.deadline = (phase == Phase::Closing).then(|| Instant::now() + PATIENCE);
        // The host must not wait for a guest that never takes its reset.
        if phase == Phase::Resetting && self.backlog.is_empty() {
            let _ = self.stream.shutdown(Shutdown::Both);
        }
    }

    /// Gives the socket, and whether its room is to be watched, if that has changed.
    pub fn rewatch(&mut self) -> Option<(&UnixStream, bool)> {
        let is_needed = !self.backlog.is_empty();
        (std::mem::replace(&mut self.watches_room, is_needed) != is_needed)
            .then_some((&self.stream, is_needed))
    }

    pub fn on_host_event(&mut self, has_closed: bool) {
        self.may_be_readable = true;
        self.host_has_closed |= has_closed;
        self.pass_backlog();
    }

    pub fn on_guest_packet(&mut self, header: &Header, payload: &mut Buffers) {
        (self.guest_capacity, self.guest_forwarded) = (header.capacity, Wrapping(header.forwarded));
        match (self.phase, header.operation) {
            (_, RESET) => self.enter(Phase::Ended),
            (Phase::Ringing, RESPONSE) => {
                // A new socket has room for one line.
                let greeted = self
                    .stream
                    .write_all(format!("OK {}\n", self.ports.host).as_bytes());
                self.host_has_closed |= greeted.is_err();
                self.enter(Phase::Open);
            }
            (Phase::Open, DATA) if self.guest_shutdown & NO_MORE_SENDING == 0 => {
                self.forward(payload)
            }
            (Phase::Open, SHUTDOWN) => {
                let added = header.flags & CLOSED & !self.guest_shutdown;
                self.guest_shutdown |= added;
                // The host's writes must fail, and not fill a socket that nothing reads.
                if added & NO_MORE_RECEIVING != 0 {
                    let _ = self.stream.shutdown(Shutdown::Read);
                }
                self.pass_backlog();
            }
            (Phase::Open, CREDIT_REQUEST) => self.report_is_due = true,
            (Phase::Open, CREDIT_UPDATE) | (Phase::Closing | Phase::Resetting, _) => {}
            _ => self.kill(Phase::Resetting),
        }
    }

    fn forward(&mut self, payload: &mut Buffers) {
        if self.backlog.len() + payload.len() > CAPACITY as usize {
            return self.kill(Phase::Resetting);
        }
        // Straight from the guest's memory where possible. After an error, `pass_backlog` meets it again.
        if self.backlog.is_empty() && !payload.is_empty() {
            self.forwarded +=
                to_u32(payload.write_to(self.stream.as_fd(), None).unwrap_or(0) as u64);
        }
        let mut rest = vec![0; payload.len()];
        payload.copy_to(&mut rest);
        self.backlog.extend(rest);
        self.pass_backlog();
    }

    fn pass_backlog(&mut self) {
        while !self.backlog.is_empty() {
            let length = match self.stream.write(self.backlog.as_slices().0) {
                Ok(length) => length,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // The host reads no more. What it wrote before closing still goes to the guest.
                Err(_) => {
                    // Room is watched for only once bytes have had to wait.
                    match self.watches_room {
                        true => self.counters.tx_flush_fails.bump(),
                        false => self.counters.tx_write_fails.bump(),
                    }
                    self.host_has_closed = true;
                    let _ = self.stream.shutdown(Shutdown::Both);
                    self.backlog.len()
                }
            };
            self.backlog.drain(..length);
            self.forwarded += to_u32(length as u64);
        }
        if self.phase == Phase::Open && self.guest_shutdown == CLOSED {
            self.enter(Phase::Resetting);
        } else if self.guest_shutdown & NO_MORE_SENDING != 0 && !self.has_passed_shutdown {
            self.has_passed_shutdown = true;
            // It fails only where the host has closed already.
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    fn credit(&self) -> u32 {
        self.guest_capacity
            .saturating_sub((self.sent - self.guest_forwarded).0)
    }

    fn host_is_drained(&self) -> bool {
        self.host_has_finished || self.guest_shutdown & NO_MORE_RECEIVING != 0
    }

    fn should_read(&self) -> bool {
        self.may_be_readable && !self.host_is_drained() && self.credit() > 0
    }

    fn should_report(&self) -> bool {
        // Linux sends no more than its own buffer holds, and never asks for credit.
        let threshold = (CAPACITY.min(self.guest_capacity) / 4).max(1);
        self.report_is_due || (self.forwarded - self.reported).0 >= threshold
    }

    fn should_close(&self) -> bool {
        self.host_has_closed && (self.host_is_drained() || !self.has_told_of_close)
    }

    /// Whether `next_packet` may give one.
    pub fn has_packets(&self) -> bool {
        match self.phase {
            Phase::Calling | Phase::Answering | Phase::Resetting => true,
            Phase::Open => self.should_read() || self.should_report() || self.should_close(),
            Phase::Ringing | Phase::Closing | Phase::Ended => false,
        }
    }

    /// The next packet for the guest, with its payload put in `room`, which is not empty.
    pub fn next_packet(&mut self, room: &mut Buffers) -> Option<Header> {
        let mut header = match self.phase {
            Phase::Calling => {
                self.phase = Phase::Ringing;
                self.packet(REQUEST)
            }
            Phase::Answering => self.announce(Phase::Open, RESPONSE),
            Phase::Resetting => self.announce(Phase::Ended, RESET),
            Phase::Open => self.next_while_open(room)?,
            Phase::Ringing | Phase::Closing | Phase::Ended => return None,
        };
        (header.capacity, header.forwarded) = (CAPACITY, self.forwarded.0);
        (self.reported, self.report_is_due) = (self.forwarded, false);
        Some(header)
    }

    fn next_while_open(&mut self, room: &mut Buffers) -> Option<Header> {
        if self.should_read() {
            let mut allowed = room.take(room.len().min(self.credit().min(CAPACITY) as usize))?;
            match allowed.read_from(self.stream.as_fd(), None) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.may_be_readable = false
                }
                end @ (Ok(0) | Err(_)) => {
                    self.counters.rx_read_fails.add(end.is_err().into());
                    self.host_has_finished = true;
                    if !self.host_has_closed {
                        return Some(Header {
                            flags: NO_MORE_SENDING,
                            ..self.packet(SHUTDOWN)
                        });
                    }
                }
                Ok(length) => {
                    let length = to_u32(length as u64);
                    self.sent += length;
                    return Some(Header {
                        length,
                        ..self.packet(DATA)
                    });
                }
            }
        }
        if self.should_close() && !self.host_is_drained() {
            // The guest's writes must fail from now on, though it has more to read.
            self.has_told_of_close = true;
            return Some(Header {
                flags: NO_MORE_RECEIVING,
                ..self.packet(SHUTDOWN)
            });
        }
        if self.should_close() {
            return Some(Header {
                flags: CLOSED,
                ..self.announce(Phase::Closing, SHUTDOWN)
            });
        }
        self.should_report().then(|| self.packet(CREDIT_UPDATE))
    }

    fn announce(&mut self, phase: Phase, operation: u16) -> Header {
        self.enter(phase);
        self.packet(operation)
    }

    fn packet(&self, operation: u16) -> Header {
        Header::to_guest(self.ports, operation)
    }
}
