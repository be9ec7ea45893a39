//! One connection to an NBD server. After the handshake, nothing here waits.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, ErrorKind, Result};
use jumpjack_nbd::{Command, Export, Lease, Reply, Request, Uri, handshake};
use rustix::event::PollFlags;
use zerocopy::IntoBytes;

use crate::virtio::buffers::Buffers;
use crate::{socket, wait};

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Connection {
    stream: UnixStream,
    output: Vec<u8>,
    /// How much of `output` has been sent.
    sent: usize,
    header: [u8; size_of::<Reply>()],
    /// How much of the present reply has come, counting its header and then its data.
    received: usize,
}

impl Connection {
    pub fn open(uri: &Uri) -> Result<(Self, Export, Option<Lease>)> {
        let stream = socket::connect(&uri.socket)
            .help("start the NBD server first, and check its socket's path")?;
        let deadline = Instant::now() + HANDSHAKE_PATIENCE;
        let opened = handshake::open_leased(WithDeadline(&stream, deadline), &uri.export);
        let (export, lease) = opened.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => error.help(
                "it may be serving another client; qemu-nbd takes only one unless it has --shared",
            ),
            _ => error,
        })?;
        Ok((Self::on(stream), export, lease))
    }

    /// `stream` does not block, and is past its handshake.
    pub fn on(stream: UnixStream) -> Self {
        Self {
            stream,
            output: Vec::new(),
            sent: 0,
            header: Default::default(),
            received: 0,
        }
    }

    pub fn events(&self) -> (BorrowedFd<'_>, PollFlags) {
        let mut events = PollFlags::IN;
        events.set(PollFlags::OUT, self.backlog() > 0);
        (self.stream.as_fd(), events)
    }

    /// The bytes that wait for room in the socket.
    pub fn backlog(&self) -> usize {
        self.output.len() - self.sent
    }

    pub fn queue(&mut self, request: Request, data: &[u8]) {
        self.output.drain(..std::mem::take(&mut self.sent));
        self.output.extend(request.as_bytes());
        self.output.extend(data);
    }

    /// Sends as much as the socket takes.
    pub fn send(&mut self) -> io::Result<()> {
        while self.backlog() > 0
            && let Some(length) = progress(self.stream.write(&self.output[self.sent..]))?
        {
            self.sent += length;
        }
        Ok(())
    }

    /// The header of the present reply, once all of it has come.
    pub fn receive_header(&mut self) -> io::Result<Option<Reply>> {
        while self.received < self.header.len() {
            let Some(length) = progress(self.stream.read(&mut self.header[self.received..]))?
            else {
                return Ok(None);
            };
            self.received += length;
        }
        Ok(Some(zerocopy::transmute!(self.header)))
    }

    /// Reads the present reply's data straight into `room`. Once that is full it returns true, and
    /// goes on to the next reply.
    pub fn receive_data(&mut self, mut room: Buffers) -> io::Result<bool> {
        room.skip(self.received - self.header.len());
        while !room.is_empty() {
            let Some(length) = progress(room.read_from(self.stream.as_fd(), None))? else {
                return Ok(false);
            };
            self.received += length;
        }
        self.received = 0;
        Ok(true)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // It is a courtesy, and the server also sees the socket close.
        if self.backlog() == 0 {
            let _ = self
                .stream
                .write(Request::new(Command::Disconnect, 0, 0, 0).as_bytes());
        }
    }
}

/// The bytes that a transfer has moved, or nothing if it has to wait.
fn progress(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Ok(0) => Err(io::Error::other("it has closed the connection")),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

/// A stream that blocks, but not past one deadline for all of its transfers.
struct WithDeadline<'a>(&'a UnixStream, Instant);

impl WithDeadline<'_> {
    fn when_ready(&self, events: PollFlags) -> io::Result<&UnixStream> {
        while let Some(left) = self.1.checked_duration_since(Instant::now()) {
            if wait([(self.0.as_fd(), events)], Some(left)).map_err(io::Error::other)? == [true] {
                return Ok(self.0);
            }
        }
        let cause = format!(
            "the server has not finished its handshake in {} s",
            HANDSHAKE_PATIENCE.as_secs()
        );
        Err(io::Error::new(io::ErrorKind::TimedOut, cause))
    }
}

impl Read for WithDeadline<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN)?.read(bytes)
    }
}

impl Write for WithDeadline<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
