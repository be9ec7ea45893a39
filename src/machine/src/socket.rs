//! Listening on a Unix socket, and connecting to one.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::Path;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};

pub(crate) const MAX_PATH: usize = 107;

/// Listens on a new socket at `path`, without blocking. The error says what is wrong with the path.
pub fn listen(path: &Path) -> Result<UnixListener> {
    let length = path.as_os_str().len();
    if !(1..=MAX_PATH).contains(&length) {
        return Err(Error::new(format!(
            "the path has {length} bytes, and a socket's has from 1 to {MAX_PATH} bytes"
        ))
        .help("use a shorter or a relative path"));
    }
    let listener = UnixListener::bind(path).or_else(|error| match error.kind() {
        io::ErrorKind::AddrInUse => Err(already_there(path).with_kind(ErrorKind::Busy)),
        _ => Err(error).help("use a path in a folder that you can write to"),
    })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Connects without blocking, now or later. A listener whose backlog is full is not waited for.
pub(crate) fn connect(path: &Path) -> io::Result<UnixStream> {
    connect_as(SocketType::STREAM, path).map(Into::into)
}

/// As [`connect`], for any type of socket.
pub(crate) fn connect_as(kind: SocketType, path: &Path) -> io::Result<OwnedFd> {
    let socket = socket_with(
        AddressFamily::UNIX,
        kind,
        SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        None,
    )?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

fn already_there(path: &Path) -> Error {
    if !path.metadata().is_ok_and(|it| it.file_type().is_socket()) {
        return Error::new("the file exists, and is not a socket").help("use another path");
    }
    // A listener refuses a datagram socket for its type, and so never learns of this question.
    let answer = UnixDatagram::unbound().and_then(|socket| socket.connect(path));
    match answer.map_err(|error| error.kind()) {
        Err(io::ErrorKind::ConnectionRefused) => {
            Error::new("the file exists, and is a stale socket on which nothing listens")
                .help("remove it; the monitor that made it has ended")
        }
        _ => Error::new("the file exists, and is a socket that may be in use")
            .help("stop the monitor that listens on it, or use another path"),
    }
}
