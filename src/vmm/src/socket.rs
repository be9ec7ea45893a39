//! Listening on a Unix socket.

use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;

use jumpjack_error::{Context, Error, Result};

const MAX_PATH: usize = 107;

/// Listens on a new socket at `path`, without blocking. The error says what is wrong with the path.
pub fn listen(path: &Path) -> Result<UnixListener> {
    let length = path.as_os_str().len();
    if !(1..=MAX_PATH).contains(&length) {
        return Err(Error::new(format!(
            "the path has {length} bytes, and a socket's has from 1 to {MAX_PATH}"
        ))
        .help("use a shorter or a relative path"));
    }
    let listener = UnixListener::bind(path).or_else(|error| match error.kind() {
        io::ErrorKind::AddrInUse => Err(Error::new("the file exists")
            .help("remove it if no monitor is using it, or use another path")),
        _ => Err(error).help("use a path in a folder that you can write to"),
    })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
