//! Loopback TCP ports of the real host that lead to loopback ports of the guest.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::{Link, Request, StreamId, relay_connection};

/// Each costs two threads and a window on either side. More wait in the listener's backlog.
const MAX_CONNECTIONS: u32 = 256;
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
    /// The port.
    pub listener: TcpListener,
    /// Chooses the guest's port for a client.
    pub guest_port: Box<dyn Fn(&TcpStream) -> u16 + Send>,
    /// Connections also wait until this file exists. The command makes it once it listens.
    pub ready_file: Option<PathBuf>,
}

impl Forward {
    /// Takes the host's port, on the loopback.
    pub fn bind(ports: PortPair) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, ports.host))
            .context(|| format!("cannot listen on 127.0.0.1:{}", ports.host))
            .help("choose another port of this host with --forward HOST:GUEST")?;
        Ok(Self {
            listener,
            guest_port: Box::new(move |_| ports.guest),
            ready_file: None,
        })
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
        while forward.ready_file.as_ref().is_some_and(|it| !it.exists()) {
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
            let port = (forward.guest_port)(&socket);
            let (connections, link) = (self.clone(), link.clone());
            thread::spawn(move || {
                connections.relay(&link, &socket, port);
                connections.open.fetch_sub(1, Relaxed);
            });
        }
    }

    fn relay(&self, link: &Link, socket: &TcpStream, port: u16) {
        let number = self.accepted.fetch_add(1, Relaxed);
        let id = StreamId::Connection(number);
        let (incoming, outgoing) = (link.incoming(id), link.outgoing(id));
        if link.send(Request::Connect(number, port), &[]).is_ok() {
            self.undelivered.fetch_add(1, Relaxed);
            relay_connection(socket, incoming, outgoing, || {
                self.undelivered.fetch_sub(1, Relaxed);
            });
        }
    }

    /// Returns once all that the guest has sent has reached the clients.
    pub async fn delivered(&self) {
        while self.undelivered.load(Relaxed) > 0 {
            tokio::time::sleep(PAUSE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_port_stands_for_both_sides() {
        let ports = |text: &str| text.parse().map(|PortPair { host, guest }| (host, guest));
        assert_eq!(["80", "8080:80"].map(ports), [Ok((80, 80)), Ok((8080, 80))]);
    }

    #[test]
    fn addresses_and_impossible_ports_are_refused() {
        for text in ["", "0", "65536", "80:", "0.0.0.0:80", "1:2:3"] {
            assert!(text.parse::<PortPair>().is_err(), "{text}");
        }
    }
}
