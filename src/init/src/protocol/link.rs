//! One side of the connection.

use std::io::{self, Read};
use std::sync::Arc;

use super::stream::{Incoming, Outgoing, StreamTable};
use super::{Frame, Message, Parsed, StreamId, Transport};

/// One side of the connection, shared by the threads that use it. One of them must keep receiving,
/// which is also what feeds the streams.
#[derive(Clone)]
pub struct Link(Arc<StreamTable>);

impl Link {
    /// A link that sends its frames through `transport`.
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        Self(Arc::new(StreamTable::new(transport)))
    }

    /// Sends a message and its payload.
    pub fn send(&self, message: impl Message, payload: &[u8]) -> io::Result<()> {
        let frame = Frame::Message(message).encode(payload.len());
        self.0.transport.send(frame, payload)
    }

    /// Opens a stream for reading. Do so before the other side can know to write to it: frames for
    /// a stream that is not open are dropped.
    pub fn incoming(&self, id: StreamId) -> Incoming {
        Incoming::open(self.0.clone(), id)
    }

    /// Opens a stream for writing.
    pub fn outgoing(&self, id: StreamId) -> Outgoing {
        Outgoing::open(self.0.clone(), id)
    }

    /// Hands a frame to its stream, or returns its message. It never blocks.
    pub fn dispatch<M>(&self, frame: Frame<M>, payload: &[u8]) -> io::Result<Option<M>> {
        match frame {
            Frame::Message(message) => return Ok(Some(message)),
            Frame::Data(id) => self.0.on_data(id, payload),
            Frame::End(id) => self.0.on_end(id),
            Frame::Credit(id, count) => self.0.on_credit(id, count),
            Frame::Reset(id) => self.0.on_reset(id),
        }
        .map(|()| None)
    }

    /// Makes every stream fail, once what it has received is read.
    pub fn abort_streams(&self) {
        self.0.abort();
    }

    /// The same for one stream, of which no more is received.
    pub fn abort_stream(&self, id: StreamId) {
        self.0.abort_one(id);
    }

    /// Reads and dispatches frames up to the next message, and returns that with its payload. An
    /// error aborts the streams.
    pub fn receive<M: Message>(&self, reader: &mut impl Read) -> io::Result<(M, Vec<u8>)> {
        (self.next_message(reader)).inspect_err(|_| self.abort_streams())
    }

    fn next_message<M: Message>(&self, reader: &mut impl Read) -> io::Result<(M, Vec<u8>)> {
        let mut bytes = Vec::new();
        loop {
            match Frame::parse(&bytes)? {
                Parsed::Needs(length) => {
                    let start = bytes.len();
                    bytes.resize(length, 0);
                    reader.read_exact(&mut bytes[start..])?;
                }
                Parsed::Frame(frame, payload) => {
                    if let Some(message) = self.dispatch(frame, &bytes[payload.clone()])? {
                        bytes.drain(..payload.start);
                        return Ok((message, bytes));
                    }
                    bytes.clear();
                }
            }
        }
    }
}
