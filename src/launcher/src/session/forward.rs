//! Loopback TCP ports of the real host that lead to loopback ports of the guest.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Result};
use jumpjack_init::wire::{Link, Message, StreamId, relay_connection};
use jumpjack_serve::Peer;

/// Each costs two threads and a window on either side. More wait in the listener's backlog.
const MAX_CONNECTIONS: u32 = 256;
/// How long a server's last words wait for their client, once the command has ended.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(10);

/// `PORT`, or `HOST:GUEST`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PortPair {
    host: u16,
    guest: u16,
}

impl FromStr for PortPair {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, guest) = text.split_once(':').unwrap_or((text, text));
        let port = |text: &str| match text.parse::<NonZeroU16>() {
            Ok(port) => Ok(port.get()),
            Err(_) => Err("write PORT or HOST:GUEST, with ports from 1 to 65535"),
        };
        Ok(Self {
            host: port(host)?,
            guest: port(guest)?,
        })
    }
}

/// A port that is ours already. Connections wait in its backlog until the guest is up.
pub struct Forward {
    listener: TcpListener,
    guest_port: u16,
    /// Takes its place for the clients of other users.
    strangers_port: Option<u16>,
    /// They also wait until this file exists.
    sign: Option<PathBuf>,
}

impl Forward {
    pub fn bind(ports: PortPair) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, ports.host))
            .context(|| format!("cannot listen on 127.0.0.1:{}", ports.host))
            .help("choose another port of this host with --forward HOST:GUEST")?;
        Ok(Self {
            listener,
            guest_port: ports.guest,
            strangers_port: None,
            sign: None,
        })
    }

    /// For a command that makes the file `sign` once it listens, on one port for our own user and one for others.
    pub fn awaiting(
        sign: PathBuf,
        listener: TcpListener,
        [guest_port, for_strangers]: [u16; 2],
    ) -> Self {
        Self {
            listener,
            guest_port,
            strangers_port: Some(for_strangers),
            sign: Some(sign),
        }
    }
}

/// Counts of the connections through all ports.
#[derive(Default)]
pub struct Connections {
    accepted: AtomicU32,
    open: AtomicU32,
    /// Those on which the guest may still have something to say.
    undelivered: AtomicU32,
}

pub fn start(link: &Link, forwards: Vec<Forward>) -> Arc<Connections> {
    let connections = Arc::<Connections>::default();
    for forward in forwards {
        let (link, connections) = (link.clone(), connections.clone());
        thread::spawn(move || connections.accept_all(&link, &forward));
    }
    connections
}

impl Connections {
    fn accept_all(self: Arc<Self>, link: &Link, forward: &Forward) {
        while forward.sign.as_ref().is_some_and(|sign| !sign.exists()) {
            thread::sleep(PAUSE);
        }
        loop {
            let has_room = self.open.load(Relaxed) < MAX_CONNECTIONS;
            // A failure, such as a lack of descriptors, passes when other connections close.
            let Some(Ok((socket, _))) = has_room.then(|| forward.listener.accept()) else {
                thread::sleep(PAUSE);
                continue;
            };
            self.open.fetch_add(1, Relaxed);
            let peer = Peer::of(socket.peer_addr(), socket.local_addr());
            let port = (forward.strangers_port).filter(|_| !peer.is_some_and(Peer::is_owner));
            let port = port.unwrap_or(forward.guest_port);
            let (connections, link) = (self.clone(), link.clone());
            thread::spawn(move || {
                connections.relay(&link, &socket, port);
                connections.open.fetch_sub(1, Relaxed);
            });
        }
    }

    fn relay(&self, link: &Link, socket: &TcpStream, port: u16) {
        let first = StreamId::FIRST_CONNECTION.0;
        let id = StreamId(first + self.accepted.fetch_add(1, Relaxed) % (u32::MAX - first));
        let (incoming, outgoing) = (link.incoming(id), link.outgoing(id));
        if link.send(Message::Connect(id, port)).is_ok() {
            self.undelivered.fetch_add(1, Relaxed);
            relay_connection(socket, incoming, outgoing, || {
                self.undelivered.fetch_sub(1, Relaxed);
            });
        }
    }

    /// Lets what the command sent just before its end reach the clients.
    pub fn await_delivery(&self) {
        let start = Instant::now();
        while self.undelivered.load(Relaxed) > 0 && start.elapsed() < DELIVERY_PATIENCE {
            thread::sleep(PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_port_stands_for_both_sides() {
        assert_eq!(
            "80".parse(),
            Ok(PortPair {
                host: 80,
                guest: 80
            })
        );
        assert_eq!(
            "8080:80".parse(),
            Ok(PortPair {
                host: 8080,
                guest: 80
            })
        );
    }

    #[test]
    fn addresses_and_impossible_ports_are_refused() {
        for text in ["", "0", "65536", "80:", "0.0.0.0:80", "1:2:3"] {
            assert!(text.parse::<PortPair>().is_err(), "{text}");
        }
    }
}
