//! A Unix socket in the place of a TAP. Each message is one Ethernet frame, without a virtio header.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use jumpjack_error::{Context, Result};
use rustix::event::PollFlags;
use rustix::net::{SocketType, sockopt};

use super::link::Arrival;
use super::{FRAME_SIZES, HEADER_SIZE};
use crate::virtio::buffers::Buffers;
use crate::{socket, wait};

/// Linux lowers this to `net.core.wmem_max`, and then doubles it.
const SEND_BUFFER: usize = 4 << 20;

/// It does not block.
#[derive(Debug)]
pub(super) struct FrameSocket(OwnedFd);

impl FrameSocket {
    pub fn connect(path: &Path) -> Result<Self> {
        let connect = || {
            let socket = socket::connect_as(SocketType::SEQPACKET, path)?;
            sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER)?;
            io::Result::Ok(Self(socket))
        };
        connect()
            .context(|| format!("cannot connect to \"{}\"", path.display()))
            .help("have a program listen there on a SOCK_SEQPACKET socket first")
    }

    /// `room` has at least that for a header.
    pub fn receive(&self, room: &mut Buffers) -> io::Result<Arrival> {
        room.copy_from(&[0; HEADER_SIZE]);
        Ok(match room.read_message(self.as_fd())? {
            Some(length) if FRAME_SIZES.contains(&(HEADER_SIZE + length)) => {
                Arrival::Frame(HEADER_SIZE + length)
            }
            // An empty message reads just as the end does.
            Some(0) if self.is_closed() => Arrival::Closed,
            _ => Arrival::Unfit,
        })
    }

    fn is_closed(&self) -> bool {
        wait([(self.as_fd(), PollFlags::RDHUP)], Some(Duration::ZERO)) == Ok([true])
    }
}

impl AsFd for FrameSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
