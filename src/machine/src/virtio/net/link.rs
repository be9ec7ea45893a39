//! The host's end of a network interface.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use jumpjack_error::Result;

use super::HEADER_SIZE;
use super::socket::FrameSocket;
use super::tap::Tap;
use crate::virtio::buffers::Buffers;

/// What carries an interface's frames on the host: a TAP, or a Unix socket.
#[derive(Debug)]
pub struct Link(pub(super) End);

#[derive(Debug)]
pub(super) enum End {
    Tap(Tap),
    Socket(FrameSocket),
}

/// The outcome of one read.
pub(super) enum Arrival {
    /// So many bytes, with the virtio header.
    Frame(usize),
    /// A message that is no frame, or too large for the guest. It is gone.
    Unfit,
    /// Nothing more will come.
    Closed,
}

impl Link {
    /// Attaches to the TAP `name`, or connects to the socket that `unix:PATH` names.
    pub fn open(name: &str) -> Result<Self> {
        Ok(Self(match name.strip_prefix("unix:") {
            Some(path) => End::Socket(FrameSocket::connect(Path::new(path))?),
            None => End::Tap(Tap::open(name)?),
        }))
    }

    /// Only a TAP has offloads.
    pub(super) fn tap(&self) -> Option<&Tap> {
        match &self.0 {
            End::Tap(tap) => Some(tap),
            End::Socket(_) => None,
        }
    }

    /// `frame` begins with its virtio header, which only a TAP takes.
    pub(super) fn send(&self, frame: &mut Buffers) -> io::Result<usize> {
        if self.tap().is_none() {
            frame.skip(HEADER_SIZE);
        }
        frame.write_to(self.as_fd(), None)
    }

    pub(super) fn receive(&self, room: &mut Buffers) -> io::Result<Arrival> {
        match &self.0 {
            End::Tap(tap) => room.read_from(tap.as_fd(), None).map(Arrival::Frame),
            End::Socket(socket) => socket.receive(room),
        }
    }

    /// A stand-in for a TAP, and its other end.
    #[cfg(any(test, feature = "fuzzing"))]
    pub(crate) fn pair() -> (Self, std::os::unix::net::UnixDatagram) {
        let (tap, wire) = Tap::pair();
        (Self(End::Tap(tap)), wire)
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            End::Tap(tap) => tap.as_fd(),
            End::Socket(socket) => socket.as_fd(),
        }
    }
}
