//! The host's side of the connection to init, which is not trusted.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::{Arc, Condvar, Mutex};

use bytes::{Buf, Bytes, BytesMut};
use jumpjack_base::lock;
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_init::protocol::{
    Frame, Incoming, Launch, Link, MAX_DATA, Outgoing, Parsed, Process, ProcessId, Report, Request,
    StreamId, Transport, WINDOW,
};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Notify;

const READ_SIZE: usize = 8 << 10;
/// With more than this queued for the guest, nothing is read from it. So one that never reads cannot
/// have us queue answers without end. It is more than the longest request and the streams' share.
const MAX_QUEUED: usize = 20 << 20;

/// Requests never block: what the guest does not read at once is queued. Both directions, and so all
/// streams, move on only while [`Connection::next`] is being awaited.
pub struct Connection {
    reader: OwnedReadHalf,
    received: BytesMut,
    outbox: Arc<Outbox>,
    link: Link,
    last_process: ProcessId,
}

/// What has come from init.
pub enum Event {
    /// A report, and its payload.
    Report(Report, Bytes),
    /// A stream has bytes, which its [`Incoming`] end now holds.
    Readable(StreamId),
}

/// A process that init has been asked to start. Reading and writing its streams blocks, so use threads
/// of their own, or [`Incoming::take_buffered`] after [`Event::Readable`].
pub struct GuestProcess {
    /// Names it in requests and reports.
    pub id: ProcessId,
    /// Dropping it gives the process an end of file.
    pub stdin: Outgoing,
    /// Dropping it gives the process a closed pipe.
    pub stdout: Incoming,
    /// It ends at once if it is merged with `stdout`.
    pub stderr: Incoming,
}

impl Connection {
    pub(crate) fn new(socket: UnixStream) -> Self {
        let (reader, writer) = socket.into_split();
        let outbox = Arc::new(Outbox {
            writer,
            queue: Mutex::default(),
            queued: Notify::new(),
            drained: Condvar::new(),
        });
        Self {
            reader,
            received: BytesMut::new(),
            link: Link::new(outbox.clone()),
            outbox,
            last_process: 0,
        }
    }

    /// Sends a request. If the guest is gone, [`Connection::next`] says so.
    pub fn send(&self, request: Request) {
        self.send_with(request, Bytes::new());
    }

    /// Sends a request and its payload, which is not copied.
    pub fn send_with(&self, request: Request, payload: Bytes) {
        let frame = Frame::Message(request).encode(payload.len());
        let _ = self.outbox.push([frame.into(), payload]);
    }

    /// Asks init to start `process`. A [`Report::NotStarted`] or a [`Report::Ended`] follows.
    pub fn spawn(&mut self, process: Process) -> GuestProcess {
        self.start(|id| Request::Spawn(id, process))
    }

    /// Asks a pod's init to start a process in a container.
    pub fn launch(&mut self, launch: Launch) -> GuestProcess {
        self.start(|id| Request::Launch(id, launch))
    }

    fn start(&mut self, request: impl FnOnce(ProcessId) -> Request) -> GuestProcess {
        self.last_process += 1;
        let id = self.last_process;
        let handle = GuestProcess {
            id,
            stdin: self.link.outgoing(StreamId::Stdin(id)),
            stdout: self.link.incoming(StreamId::Stdout(id)),
            stderr: self.link.incoming(StreamId::Stderr(id)),
        };
        self.send(request(id));
        handle
    }

    /// Opens the stream of a function's response, before the [`Request::Invoke`] that names it.
    pub fn response(&self, number: u32) -> Incoming {
        self.link.incoming(StreamId::Response(number))
    }

    /// The bytes that are still queued here, because the guest has not read those before.
    pub fn backlog(&self) -> usize {
        lock(&self.outbox.queue).length
    }

    /// That of its streams.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// The next event. Nothing is lost if this is cancelled. An error aborts the streams; its kind is
    /// `Guest` if the guest broke the protocol, and `Unavailable` if the connection ended.
    pub async fn next(&mut self) -> Result<Event> {
        self.next_event().await.map_err(|error| {
            self.link.abort_streams();
            match error.kind() {
                io::ErrorKind::InvalidData => {
                    (Error::new(error).context("it broke the protocol")).with_kind(ErrorKind::Guest)
                }
                _ => Error::new("its connection ended").with_kind(ErrorKind::Unavailable),
            }
        })
    }

    async fn next_event(&mut self) -> io::Result<Event> {
        loop {
            // A flood of small frames would otherwise keep this task from its timers.
            tokio::task::consume_budget().await;
            let (frame, payload) = match Frame::parse(&self.received)? {
                Parsed::Frame(frame, payload) => (frame, payload),
                Parsed::Needs(length) => {
                    self.transfer(length).await?;
                    continue;
                }
            };
            let payload = self.received.split_to(payload.end).freeze().slice(payload);
            if payload.len() > MAX_DATA {
                // Else an idle connection would keep the memory of its largest payload.
                self.received = self.received[..].into();
            }
            let readable = match frame {
                Frame::Data(id) => Some(Event::Readable(id)),
                _ => None,
            };
            let report = self.link.dispatch(frame, &payload)?;
            if let Some(event) = readable.or(report.map(|it| Event::Report(it, payload))) {
                return Ok(event);
            }
        }
    }

    /// Waits until it can read or write, and does so. The frame being received has `length` bytes.
    async fn transfer(&mut self, length: usize) -> io::Result<()> {
        (self.received).reserve(length - self.received.len() + READ_SIZE);
        let queued = self.backlog();
        tokio::select! {
            count = self.reader.read_buf(&mut self.received), if queued <= MAX_QUEUED => {
                if count? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            _ = self.outbox.writer.writable(), if queued > 0 => {
                self.outbox.flush(&mut lock(&self.outbox.queue));
            }
            () = self.outbox.queued.notified() => {}
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.link.abort_streams();
        self.outbox.close(&mut lock(&self.outbox.queue));
    }
}

/// The frames on their way to the guest, from any thread.
struct Outbox {
    writer: OwnedWriteHalf,
    queue: Mutex<Queue>,
    /// Wakes the connection's task, to wait until the socket takes more.
    queued: Notify,
    /// Wakes the streams that wait for room.
    drained: Condvar,
}

#[derive(Default)]
struct Queue {
    chunks: VecDeque<Bytes>,
    length: usize,
    is_closed: bool,
}

impl Outbox {
    fn push(&self, parts: [Bytes; 2]) -> io::Result<()> {
        let mut queue = lock(&self.queue);
        if queue.is_closed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            queue.length += part.len();
            queue.chunks.push_back(part);
        }
        self.flush(&mut queue);
        if queue.length > 0 {
            self.queued.notify_one();
        }
        Ok(())
    }

    /// Writes as much as the socket takes without blocking.
    fn flush(&self, queue: &mut Queue) {
        let was_full = queue.length > WINDOW;
        while queue.length > 0 {
            let slices: Vec<_> = queue
                .chunks
                .iter()
                .take(16)
                .map(|it| IoSlice::new(it))
                .collect();
            let mut written = match self.writer.try_write_vectored(&slices) {
                Ok(count) => count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => return self.close(queue),
            };
            queue.length -= written;
            while let Some(chunk) = queue.chunks.pop_front_if(|it| it.len() <= written) {
                written -= chunk.len();
            }
            queue
                .chunks
                .iter_mut()
                .take(1)
                .for_each(|it| it.advance(written));
        }
        if was_full && queue.length <= WINDOW {
            self.drained.notify_all();
        }
    }

    fn close(&self, queue: &mut Queue) {
        (queue.chunks, queue.length, queue.is_closed) = (VecDeque::new(), 0, true);
        self.drained.notify_all();
    }
}

impl Transport for Outbox {
    fn send(&self, frame: Vec<u8>, payload: &[u8]) -> io::Result<()> {
        self.push([frame.into(), Bytes::copy_from_slice(payload)])
    }

    fn wait_for_room(&self) {
        drop((self.drained).wait_while(lock(&self.queue), |queue| queue.length > WINDOW));
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::Duration;

    use jumpjack_init::function::MAX_RESPONSE;
    use jumpjack_init::protocol::Invocation;

    use super::*;

    fn pair() -> (Connection, std::os::unix::net::UnixStream) {
        let (host, guest) = std::os::unix::net::UnixStream::pair().unwrap();
        host.set_nonblocking(true).unwrap();
        (Connection::new(UnixStream::from_std(host).unwrap()), guest)
    }

    fn invoke(connection: &Connection, event: Bytes) {
        let invocation = Invocation {
            id: "id".into(),
            headers: String::new(),
            timeout: Duration::ZERO,
            stream: None,
            time: None,
        };
        connection.send_with(Request::Invoke(invocation), event);
    }

    #[tokio::test]
    async fn large_payloads_cross_each_way_however_often_the_wait_is_cancelled() {
        let (mut connection, mut guest) = pair();
        let event: Bytes = (0..=250).cycle().take(MAX_RESPONSE).collect();
        invoke(&connection, event.clone());
        std::thread::spawn(move || {
            let link = Link::new(Arc::new(Mutex::new(guest.try_clone().unwrap())));
            let (_, event) = link.receive::<Request>(&mut guest).unwrap();
            let (is_error, microseconds) = (false, 0);
            link.send(
                Report::Answered {
                    is_error,
                    microseconds,
                },
                &event,
            )
        });
        let answer = loop {
            tokio::select! {
                answer = connection.next() => break answer,
                () = tokio::task::yield_now() => {}
            }
        };
        assert!(matches!(answer, Ok(Event::Report(_, payload)) if payload == event));
    }

    #[tokio::test]
    async fn a_guest_that_never_reads_is_not_read_from_either() {
        let (mut connection, mut guest) = pair();
        (0..4).for_each(|_| invoke(&connection, vec![0; MAX_RESPONSE].into()));
        guest
            .write_all(&Frame::Message(Report::Waiting).encode(0))
            .unwrap();
        let next = tokio::time::timeout(Duration::from_millis(50), connection.next());
        assert!(next.await.is_err());
    }

    #[tokio::test]
    async fn a_broken_rule_and_a_lost_guest_have_kinds_of_their_own() {
        for (bytes, kind) in [
            (&[0xff; 8][..], ErrorKind::Guest),
            (&[1], ErrorKind::Unavailable),
        ] {
            let (mut connection, mut guest) = pair();
            guest.write_all(bytes).unwrap();
            drop(guest);
            assert_eq!(connection.next().await.err().unwrap().kind(), kind);
        }
    }
}
