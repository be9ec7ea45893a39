//! The Unix sockets on the host's side, and the line that a caller opens with.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Result};

use crate::socket::{MAX_PATH, connect, listen};

const MAX_GREETING: usize = 32;

/// The listening socket, whose file goes away with it.
pub(crate) struct Endpoint {
    pub(super) listener: UnixListener,
    path: PathBuf,
    /// Tells our file from one that a clone has since put in its place.
    inode: Option<u64>,
}

fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.ino())
}

impl Endpoint {
    pub fn bind(path: PathBuf) -> Result<Self> {
        let listener = listen(&path)
            .context(|| format!("cannot listen for vsock on \"{}\"", path.display()))?;
        let length = path.as_os_str().len();
        if length + "_4294967295".len() > MAX_PATH {
            log::warn!(
                "the guest cannot call every port: \"{}\" has {length} bytes, and with _PORT a socket's path may have {MAX_PATH} bytes",
                path.display()
            );
        }
        Ok(Self {
            listener,
            inode: inode(&path),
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
        connect(path.as_ref())
    }

    pub fn unlink(&self) {
        if inode(&self.path) == self.inode {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.unlink();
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
