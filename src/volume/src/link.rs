//! A connection to a backup. It has no queue: when the backup is slow, whoever sends waits.

use std::fmt::{self, Display};
use std::io::{self, BufWriter, Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::time::{Duration, Instant};

use jumpjack_error::{Error, ErrorKind, Result};
use rustls::ClientConnection;
use serde::{Deserialize, Serialize};

use crate::ballots::Fenced;
use crate::format::{Ballot, PAGE, Page};
use crate::tls::{Stream, Tls};
use crate::wire::{self, Answer, MAX_PAGES, Request, Welcome};

const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// A backup that takes or gives no byte for so long counts as gone.
const PATIENCE: Duration = Duration::from_secs(10);
/// Small writes gather into full TLS records.
const BUFFER: usize = 64 << 10;

/// Where a backup listens: `HOST:PORT`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address(String);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let is_name = |host: &str| {
            (1..=253).contains(&host.len())
                && host
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it))
        };
        match (text.parse::<std::net::SocketAddr>(), text.rsplit_once(':')) {
            (Ok(address), _) if address.port() > 0 => Ok(Self(address.to_string())),
            (_, Some((host, port)))
                if is_name(host)
                    && let Ok(port @ 1..) = port.parse::<u16>() =>
            {
                Ok(Self(format!("{host}:{port}")))
            }
            _ => Err("write it as HOST:PORT, with an IPv6 address in brackets"),
        }
    }
}

impl Address {
    pub(crate) fn is_loopback(&self) -> bool {
        let host = self
            .0
            .rsplit_once(':')
            .unwrap_or_default()
            .0
            .trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
    }

    fn connect(&self) -> io::Result<TcpStream> {
        jumpjack_registry::set_up_clients(false).map_err(io::Error::other)?;
        let mut result = Err(io::ErrorKind::NotFound.into());
        for address in self.0.to_socket_addrs()? {
            result = result.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_PATIENCE));
        }
        result
    }
}

impl Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// After an error it is of no more use. One of the kind `Busy` says that the primary has been fenced.
pub struct Link {
    pub address: Address,
    /// As the backup was when it was greeted.
    pub welcome: Welcome,
    /// Whether it has been sent all that it lacked then.
    pub is_current: bool,
    channel: Channel,
}

struct Channel(BufWriter<Stream<ClientConnection>>);

impl Link {
    pub fn open(address: &Address, tls: &Tls, ballot: Option<Ballot>) -> Result<Self> {
        let connect = || {
            let stream = tls.connect(address.connect()?, Instant::now() + PATIENCE)?;
            stream.sock.tcp().set_read_timeout(Some(PATIENCE))?;
            stream.sock.tcp().set_write_timeout(Some(PATIENCE))?;
            Ok(Channel(BufWriter::with_capacity(BUFFER, stream)))
        };
        let mut channel = connect().map_err(gone)?;
        channel.ask(&Request::Hello(ballot))?;
        let Answer::Welcome(welcome) = channel.answer()? else {
            return Err(gone(wire::malformed()));
        };
        Ok(Self {
            address: address.clone(),
            welcome: *welcome,
            is_current: false,
            channel,
        })
    }

    /// It may stay in the buffer until the next request that has an answer.
    pub fn store(&mut self, first: u64, sealed: &[u8]) -> Result<()> {
        let stream = &mut self.channel.0;
        for (pages, slot) in sealed
            .chunks(MAX_PAGES * PAGE)
            .zip((first..).step_by(MAX_PAGES))
        {
            let count = (pages.len() / PAGE).try_into().expect("they are few");
            (wire::send(&mut *stream, &Request::Store { slot, count })
                .and_then(|()| stream.write_all(pages)))
            .map_err(gone)?;
        }
        Ok(())
    }

    /// Empties the buffer.
    pub fn push(&mut self) -> Result<()> {
        self.channel.0.flush().map_err(gone)
    }

    /// [`Link::await_done`] takes the answer, so that several backups can work at once.
    pub fn ask(&mut self, request: &Request) -> Result<()> {
        self.channel.ask(request)
    }

    pub fn await_done(&mut self) -> Result<()> {
        match self.channel.answer()? {
            Answer::Done => Ok(()),
            _ => Err(gone(wire::malformed())),
        }
    }

    /// Whatever is in their slots.
    pub fn fetch(&mut self, pages: &[Page]) -> Result<Vec<u8>> {
        let mut sealed = vec![0; pages.len() * PAGE];
        for (pages, sealed) in pages
            .chunks(MAX_PAGES)
            .zip(sealed.chunks_mut(MAX_PAGES * PAGE))
        {
            self.ask(&Request::Fetch(pages.into()))?;
            self.await_done()?;
            self.channel.0.get_mut().read_exact(sealed).map_err(gone)?;
        }
        Ok(sealed)
    }

    /// The places in `pages` of those that its copy lacks.
    pub fn check(&mut self, pages: &[Page]) -> Result<Vec<usize>> {
        self.ask(&Request::Check(pages.into()))?;
        match self.channel.answer()? {
            Answer::Damaged(places) if places.iter().all(|&it| usize::from(it) < pages.len()) => {
                Ok(places.into_iter().map(usize::from).collect())
            }
            _ => Err(gone(wire::malformed())),
        }
    }
}

impl Channel {
    fn ask(&mut self, request: &Request) -> Result<()> {
        (wire::send(&mut self.0, request).and_then(|()| self.0.flush())).map_err(gone)
    }

    fn answer(&mut self) -> Result<Answer> {
        match wire::receive(self.0.get_mut()).map_err(gone)? {
            Answer::Fenced => Err(Fenced.into()),
            Answer::Failed(error) => {
                Err(Error::new(&error).help(error.way_out().unwrap_or("see its log")))
            }
            answer => Ok(answer),
        }
    }
}

impl Drop for Channel {
    /// Else the buffer would wait to be sent.
    fn drop(&mut self) {
        let _ = self.0.get_ref().sock.tcp().shutdown(Shutdown::Both);
    }
}

fn gone(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe => {
            Error::new("it has hung up, or has stalled")
        }
        _ => Error::new(error),
    }
    .with_kind(ErrorKind::Unavailable)
    .help("start `jumpjack volume backup` there, or replace it with `jumpjack volume members`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_one_spelling() {
        for (text, address, is_loopback) in [
            (" Backup-1.example:07000\r", "backup-1.example:7000", false),
            ("[0::1]:1", "[::1]:1", true),
            ("127.0.0.2:9", "127.0.0.2:9", true),
        ] {
            let parsed: Address = text.parse().unwrap();
            assert_eq!((&*parsed.0, parsed.is_loopback()), (address, is_loopback));
        }
        for text in [
            "",
            "host",
            "host:0",
            "1.2.3.4:0",
            ":1",
            "::1:7",
            "a\"b:1",
            "tcp://a:1",
            "a:65536",
        ] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
