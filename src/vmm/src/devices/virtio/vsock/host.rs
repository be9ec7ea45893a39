//! The Unix sockets on the host's side, and the line that a caller opens with.

use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use jumpjack_error::{Context, Error, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

const MAX_PATH: usize = 107;
const MAX_GREETING: usize = 32;

/// The listening socket, whose file goes away with it.
pub(super) struct Endpoint {
    pub listener: UnixListener,
    path: PathBuf,
}

impl Endpoint {
    pub fn bind(path: PathBuf) -> Result<Self> {
        let bind = || {
            let length = path.as_os_str().len();
            if !(1..=MAX_PATH).contains(&length) {
                return Err(Error::new(format!(
                    "the path has {length} bytes, and a socket's has from 1 to {MAX_PATH}"
                ))
                .help("use a shorter or a relative path"));
            }
            let listener = UnixListener::bind(&path).or_else(|error| match error.kind() {
                io::ErrorKind::AddrInUse => Err(Error::new("the file exists")
                    .help("remove it if no monitor is using it, or use another path")),
                _ => Err(error).help("use a path in a folder that you can write to"),
            })?;
            listener.set_nonblocking(true)?;
            Ok(listener)
        };
        Ok(Self {
            listener: bind()
                .context(|| format!("cannot listen for vsock on \"{}\"", path.display()))?,
            path,
        })
    }

    pub fn accept(&self) -> io::Result<UnixStream> {
        let (stream, _) = self.listener.accept()?;
        stream.set_nonblocking(true)?;
        Ok(stream)
    }

    /// Connects to the service on a port. One whose backlog is full is not waited for.
    pub fn call(&self, port: u32) -> io::Result<UnixStream> {
        let mut path = self.path.clone().into_os_string();
        path.push(format!("_{port}"));
        let socket = socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
            None,
        )?;
        connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket.into())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// A caller on the host that has yet to finish its `CONNECT <port>` line.
pub(super) struct Caller {
    pub stream: UnixStream,
    line: Vec<u8>,
}

pub(super) enum Greeting {
    Unfinished,
    Port(u32),
    Bad,
}

impl Caller {
    pub fn new(stream: UnixStream) -> Self {
        Self {
            stream,
            line: Vec::new(),
        }
    }

    /// Reads a byte at a time, since whatever follows the line is for the guest.
    pub fn read_greeting(&mut self) -> Greeting {
        let mut byte = [0];
        while self.line.len() < MAX_GREETING {
            match self.stream.read(&mut byte) {
                Ok(1) if byte == *b"\n" => {
                    return parse(&self.line).map_or(Greeting::Bad, Greeting::Port);
                }
                Ok(1) => self.line.extend(byte),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Greeting::Unfinished;
                }
                _ => break,
            }
        }
        Greeting::Bad
    }
}

fn parse(line: &[u8]) -> Option<u32> {
    match str::from_utf8(line)
        .ok()?
        .split_whitespace()
        .collect::<Vec<_>>()[..]
    {
        [keyword, port] if keyword.eq_ignore_ascii_case("connect") => port.parse().ok(),
        _ => None,
    }
}
