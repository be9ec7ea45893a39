//! All of a device's connections: which packet is whose, and whose turn it is.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jumpjack_error::Result;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::{Resource, getrlimit};

use super::Counters;
use super::connection::Connection;
use super::host::{Caller, Endpoint, Greeting};
use super::packet::{HOST_CID, Header, Ports, REQUEST, RESET, STREAM};
use crate::virtio::buffers::Buffers;

const MAX_CONNECTIONS: u64 = 1023;
/// Left for the API's clients, the other devices and a snapshot's files, whatever the guest opens.
const SPARE_DESCRIPTORS: u64 = 192;
const ACCEPT_AGAIN: Duration = Duration::from_millis(100);
/// Resets for a guest that does not take them are dropped beyond this.
const MAX_REFUSALS: usize = 1024;
const FIRST_HOST_PORT: u32 = 1 << 30;

/// Names a socket for as long as the device lives, so that a late event finds nothing.
type Token = u64;
const LISTENER: Token = 0;
const INPUT: EventFlags = EventFlags::IN.union(EventFlags::ET);

pub(super) struct Switch {
    endpoint: Arc<Endpoint>,
    pub counters: Arc<Counters>,
    pub events: Arc<OwnedFd>,
    last_token: Token,
    pub last_host_port: u32,
    may_accept: bool,
    pub max_connections: u64,
    callers: HashMap<Token, Caller>,
    connections: BTreeMap<Token, Connection>,
    by_ports: HashMap<Ports, Token>,
    /// Connections that may have a packet for the guest. They take turns, from `last_served` on.
    with_packets: BTreeSet<Token>,
    last_served: Token,
    with_deadline: BTreeSet<Token>,
    refusals: VecDeque<Header>,
}

impl Switch {
    pub fn new(endpoint: Arc<Endpoint>) -> Result<Self> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?;
        watch(&events, &endpoint.listener, LISTENER)?;
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Ok(Self {
            endpoint,
            counters: Arc::default(),
            events: Arc::new(events),
            last_token: LISTENER,
            last_host_port: u32::MAX,
            may_accept: false,
            max_connections: descriptors
                .saturating_sub(SPARE_DESCRIPTORS)
                .clamp(descriptors.min(MAX_CONNECTIONS) / 4, MAX_CONNECTIONS),
            callers: HashMap::new(),
            connections: BTreeMap::new(),
            by_ports: HashMap::new(),
            with_packets: BTreeSet::new(),
            last_served: LISTENER,
            with_deadline: BTreeSet::new(),
            refusals: VecDeque::new(),
        })
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.with_deadline
            .iter()
            .filter_map(|token| self.connections.get(token)?.deadline())
            .chain(self.may_accept.then(|| Instant::now() + ACCEPT_AGAIN))
            .min()
    }

    /// Takes in what has happened on the host.
    pub fn poll_host(&mut self) {
        let mut events = Vec::with_capacity(64);
        // After a signal the events are still there, and bring another turn.
        let _ = epoll::wait(
            &self.events,
            spare_capacity(&mut events),
            Some(&Timespec::default()),
        );
        for epoll::Event { flags, data, .. } in events {
            let has_closed = flags.intersects(EventFlags::HUP | EventFlags::ERR);
            if flags.contains(EventFlags::ERR) {
                self.counters.conn_event_fails.bump();
            }
            self.may_accept |= data.u64() == LISTENER;
            self.hear_caller(data.u64());
            self.update(data.u64(), |connection| {
                connection.on_host_event(has_closed)
            });
        }
    }

    /// Ends what has waited too long, and takes new callers.
    pub fn catch_up(&mut self) {
        let now = Instant::now();
        for token in self.with_deadline.clone() {
            self.update(token, |connection| {
                if connection
                    .deadline()
                    .is_some_and(|deadline| deadline <= now)
                {
                    connection.time_out();
                }
            });
        }
        self.accept();
    }

    fn accept(&mut self) {
        while self.may_accept {
            match self.endpoint.accept() {
                Ok(stream) => {
                    if let Some(token) = self.admit(&stream) {
                        self.callers.insert(token, Caller::new(stream));
                    }
                }
                Err(error) => {
                    // Out of descriptors, say: the caller is tried again in the next turn.
                    self.may_accept = error.kind() != io::ErrorKind::WouldBlock;
                    self.counters.muxer_event_fails.add(self.may_accept.into());
                    break;
                }
            }
        }
    }

    fn is_full(&self) -> bool {
        (self.callers.len() + self.connections.len()) as u64 >= self.max_connections
    }

    fn admit(&mut self, socket: &impl AsFd) -> Option<Token> {
        self.last_token += 1;
        if self.is_full() || watch(&self.events, socket, self.last_token).is_err() {
            self.counters.muxer_event_fails.bump();
            return None;
        }
        Some(self.last_token)
    }

    fn hear_caller(&mut self, token: Token) {
        let Some(mut caller) = self.callers.remove(&token) else {
            return;
        };
        match caller.read_greeting() {
            Greeting::Unfinished => drop(self.callers.insert(token, caller)),
            Greeting::Bad => {}
            Greeting::Port(guest) => {
                let ports = self.free_ports(guest);
                self.add(
                    token,
                    Connection::from_host(caller.stream, ports, self.counters.clone()),
                );
            }
        }
    }

    fn free_ports(&mut self, guest: u32) -> Ports {
        loop {
            self.last_host_port =
                FIRST_HOST_PORT | (self.last_host_port.wrapping_add(1) % FIRST_HOST_PORT);
            let ports = Ports {
                host: self.last_host_port,
                guest,
            };
            if !self.by_ports.contains_key(&ports) {
                return ports;
            }
        }
    }

    fn add(&mut self, token: Token, connection: Connection) {
        self.by_ports.insert(connection.ports, token);
        self.connections.insert(token, connection);
        self.counters.conns_added.bump();
        self.update(token, |_| {});
    }

    /// Changes a connection, and files it under what it has become.
    fn update<T>(&mut self, token: Token, change: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        let connection = self.connections.get_mut(&token)?;
        let result = change(connection);
        if let Some((socket, for_room)) = connection.rewatch() {
            let room = if for_room {
                EventFlags::OUT
            } else {
                EventFlags::empty()
            };
            // Changing a watch takes no memory, and so cannot fail.
            let _ = epoll::modify(
                &self.events,
                socket,
                EventData::new_u64(token),
                INPUT | room,
            );
        }
        for (set, belongs) in [
            (&mut self.with_packets, connection.has_packets()),
            (&mut self.with_deadline, connection.deadline().is_some()),
        ] {
            if belongs {
                set.insert(token)
            } else {
                set.remove(&token)
            };
        }
        if connection.has_ended() && self.by_ports.get(&connection.ports) == Some(&token) {
            self.by_ports.remove(&connection.ports);
        }
        if connection.is_finished() {
            self.connections.remove(&token);
            self.counters.conns_removed.bump();
        }
        Some(result)
    }

    pub fn on_guest_packet(&mut self, header: &Header, payload: &mut Buffers) {
        let is_ours = header.destination_cid == HOST_CID && header.kind == STREAM;
        match self.by_ports.get(&header.ports()) {
            Some(&token) if is_ours => drop(self.update(token, |connection| {
                connection.on_guest_packet(header, payload)
            })),
            None if is_ours && header.operation == REQUEST && !self.is_full() => {
                let stream = self.endpoint.call(header.destination_port).ok();
                match stream.and_then(|stream| Some((self.admit(&stream)?, stream))) {
                    Some((token, stream)) => self.add(
                        token,
                        Connection::from_guest(stream, header, self.counters.clone()),
                    ),
                    None => self.refuse(header),
                }
            }
            _ => self.refuse(header),
        }
    }

    fn refuse(&mut self, packet: &Header) {
        if packet.operation != RESET && self.refusals.len() < MAX_REFUSALS {
            self.refusals.push_back(Header {
                source_cid: packet.destination_cid,
                kind: packet.kind,
                ..Header::to_guest(packet.ports(), RESET)
            });
        }
    }

    pub fn backlog(&self) -> usize {
        self.connections.values().map(Connection::backlog).sum()
    }

    pub fn has_packets(&self) -> bool {
        !self.refusals.is_empty() || !self.with_packets.is_empty()
    }

    /// The next packet for the guest, with its payload put in `room`. After `None`, ask `has_packets`.
    pub fn next_packet(&mut self, room: &mut Buffers) -> Option<Header> {
        self.refusals.pop_front().or_else(|| {
            self.last_served = *self
                .with_packets
                .range(self.last_served + 1..)
                .next()
                .or(self.with_packets.first())?;
            self.update(self.last_served, |connection| connection.next_packet(room))?
        })
    }

    /// The guest's driver is gone, and with it the guest's end of every connection.
    pub fn reset(&mut self) {
        self.refusals.clear();
        for token in self.connections.keys().copied().collect::<Vec<_>>() {
            self.update(token, Connection::abandon);
        }
    }
}

fn watch(events: &OwnedFd, socket: &impl AsFd, token: Token) -> io::Result<()> {
    Ok(epoll::add(
        events,
        socket,
        EventData::new_u64(token),
        INPUT,
    )?)
}
