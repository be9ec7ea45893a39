//! A guarded volume on an NBD socket.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use jumpjack_base::output::PRIVATE;
use jumpjack_error::{Result, printable};
use jumpjack_volume::{Event, Primary, Volume};

use crate::server_socket::ServerSocket;
use crate::terminal::{say, warn};

/// Threads of this process are its primary, until this is dropped.
pub struct Attached {
    primary: Arc<Primary>,
    socket: ServerSocket,
    listener: UnixListener,
}

impl Attached {
    /// Only this user may use the `socket`. If that cannot be had, no other primary is fenced.
    pub fn start(volume: &Volume, socket: &Path) -> Result<Self> {
        let (socket, listener) = ServerSocket::listen(socket, PRIVATE)?;
        let (clients, primary) = (
            listener.try_clone()?,
            Arc::new(Primary::start(volume, log)?),
        );
        let attached = Self {
            primary: primary.clone(),
            socket,
            listener,
        };
        thread::Builder::new().spawn(move || jumpjack_nbd::server::serve(&clients, &*primary))?;
        Ok(attached)
    }

    /// Where it listens.
    pub fn socket(&self) -> &Path {
        &self.socket.path
    }

    /// What serves it.
    pub fn primary(&self) -> &Primary {
        &self.primary
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.primary.stop().err().iter().for_each(warn);
    }
}

/// Prints a member's event on standard error.
pub fn log(event: Event) {
    match event {
        Event::Warning(error) => warn(&error),
        Event::Notice(text) => say(format_args!("jumpjack: {}", printable(&text))),
    }
}
