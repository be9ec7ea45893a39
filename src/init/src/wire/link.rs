//! One side of the connection.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

use super::frame::Frame;
use super::stream::{Allowance, Inbox, Incoming, Outgoing, Watched};
use super::{Message, StreamId, lock};

/// One side of the connection, shared by the threads that use it. One of them must keep calling
/// [`Link::receive`], which is also what feeds the streams.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    writer: Mutex<Box<dyn Write + Send>>,
    inboxes: Mutex<BTreeMap<StreamId, Arc<Watched<Inbox>>>>,
    allowances: Mutex<BTreeMap<StreamId, Arc<Watched<Allowance>>>>,
}

impl Link {
    /// A link that sends its frames to `writer`.
    pub fn new(writer: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Shared {
            writer: Mutex::new(Box::new(writer)),
            inboxes: Mutex::default(),
            allowances: Mutex::default(),
        }))
    }

    /// Sends a message. This blocks only while the other side does not read.
    pub fn send(&self, message: Message) -> io::Result<()> {
        self.send_frame(&Frame::Message(message))
    }

    /// Opens a stream for reading. Do so before the other side can know to write to it: frames for
    /// a stream that is not open are dropped.
    pub fn incoming(&self, id: StreamId) -> Incoming {
        let inbox = Arc::<Watched<Inbox>>::default();
        lock(&self.0.inboxes).insert(id, inbox.clone());
        Incoming::new(self.clone(), id, inbox)
    }

    /// Opens a stream for writing.
    pub fn outgoing(&self, id: StreamId) -> Outgoing {
        let allowance = Arc::<Watched<Allowance>>::default();
        lock(&self.0.allowances).insert(id, allowance.clone());
        Outgoing::new(self.clone(), id, allowance)
    }

    /// Reads up to the next message, handing the frames on the way to their streams. An error ends
    /// every stream too.
    pub fn receive(&self, reader: &mut impl Read) -> io::Result<Message> {
        self.next_message(reader)
            .inspect_err(|_| self.cut_streams())
    }

    fn next_message(&self, reader: &mut impl Read) -> io::Result<Message> {
        let mut buffer = Vec::new();
        loop {
            let (inboxes, allowances) = (&self.0.inboxes, &self.0.allowances);
            match Frame::read(reader, &mut buffer)? {
                Frame::Message(message) => return Ok(message),
                Frame::Data(id, bytes) => update(inboxes, id, |inbox| inbox.add(bytes)),
                Frame::End(id) => update(inboxes, id, Inbox::end),
                Frame::Credit(id, count) => update(allowances, id, |left| left.add(count)),
                Frame::Refuse(id) => update(allowances, id, |left| {
                    left.withdraw();
                    Ok(())
                }),
            }?;
        }
    }

    fn cut_streams(&self) {
        for inbox in lock(&self.0.inboxes).values() {
            inbox.update(Inbox::cut);
        }
        for allowance in lock(&self.0.allowances).values() {
            allowance.update(Allowance::withdraw);
        }
    }

    pub(super) fn send_frame(&self, frame: &Frame<'_>) -> io::Result<()> {
        let bytes = frame.encode();
        lock(&self.0.writer).write_all(&bytes)
    }

    pub(super) fn forget_incoming(&self, id: StreamId) {
        lock(&self.0.inboxes).remove(&id);
    }

    pub(super) fn forget_outgoing(&self, id: StreamId) {
        lock(&self.0.allowances).remove(&id);
    }
}

/// A frame for a closed stream is no fault: it may have been on its way when the stream closed.
fn update<T>(
    streams: &Mutex<BTreeMap<StreamId, Arc<Watched<T>>>>,
    id: StreamId,
    change: impl FnOnce(&mut T) -> io::Result<()>,
) -> io::Result<()> {
    lock(streams)
        .get(&id)
        .map_or(Ok(()), |stream| stream.update(change))
}
