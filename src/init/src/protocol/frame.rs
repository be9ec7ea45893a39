//! The bytes on the connection: the lengths of a head and of a payload in 4 little-endian bytes
//! each, then the head, which is a [`Frame`] in postcard's encoding, and then the payload.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Mutex;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::violation;
use crate::lock;

const HEADER: usize = 8;
/// The most bytes of a stream in one frame.
pub const MAX_DATA: usize = 32 * 1024;

/// Names a stream. The host chooses the numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StreamId {
    /// The standard input of the process with this id.
    Stdin(u32),
    /// Its standard output.
    Stdout(u32),
    /// Its standard error.
    Stderr(u32),
    /// A forwarded TCP connection, which has a stream in each direction.
    Connection(u32),
    /// A function's response.
    Response(u32),
}

/// The messages of one direction.
pub trait Message: Serialize + DeserializeOwned {
    /// The longest head.
    const MAX_HEAD: usize;
    /// The longest payload that may follow this message.
    fn max_payload(&self) -> usize;
}

/// The head of a frame.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame<M> {
    /// The payload is the stream's next bytes.
    Data(StreamId),
    /// The sender has no more bytes.
    End(StreamId),
    /// The reader has taken this many bytes, so as many more may be sent.
    Credit(StreamId, u32),
    /// The reader has closed its end.
    Reset(StreamId),
    /// A request or a report.
    Message(M),
}

/// What the bytes received so far begin with.
pub enum Parsed<M> {
    /// A frame, and the place of its payload, with which it ends.
    Frame(Frame<M>, Range<usize>),
    /// A part of a frame. Parse again when there are this many bytes in all.
    Needs(usize),
}

impl<M: Serialize> Frame<M> {
    /// All of the frame but its payload.
    pub fn encode(&self, payload_length: usize) -> Vec<u8> {
        let mut bytes = postcard::to_extend(self, vec![0; HEADER]).expect("it is in memory");
        // The receiver refuses a length that does not fit.
        let lengths = [bytes.len() - HEADER, payload_length]
            .map(|length| u32::try_from(length).unwrap_or(u32::MAX).to_le_bytes());
        bytes[..HEADER].copy_from_slice(lengths.as_flattened());
        bytes
    }
}

impl<M: Message> Frame<M> {
    /// Never asks for more bytes than the limits allow.
    pub fn parse(bytes: &[u8]) -> io::Result<Parsed<M>> {
        let ([head_length, payload_length, ..], _) = bytes.as_chunks() else {
            return Ok(Parsed::Needs(HEADER));
        };
        let [head_length, payload_length] =
            [head_length, payload_length].map(|it| u32::from_le_bytes(*it) as usize);
        if head_length > M::MAX_HEAD {
            return Err(violation("a frame's head is too long"));
        }
        let payload = HEADER + head_length..HEADER + head_length + payload_length;
        let Some(head) = bytes.get(HEADER..payload.start) else {
            return Ok(Parsed::Needs(payload.start));
        };
        let Ok((frame, [])) = postcard::take_from_bytes::<Self>(head) else {
            return Err(violation("a frame is malformed"));
        };
        let max_payload = match &frame {
            Self::Data(_) => MAX_DATA,
            Self::Message(message) => message.max_payload(),
            _ => 0,
        };
        if payload_length > max_payload {
            return Err(violation("a frame's payload is too long"));
        }
        Ok(match bytes.len() < payload.end {
            true => Parsed::Needs(payload.end),
            false => Parsed::Frame(frame, payload),
        })
    }
}

/// Takes the frames of several threads to the other side, each whole and in order.
pub trait Transport: Send + Sync {
    /// Sends an [encoded frame](Frame::encode) and its payload.
    fn send(&self, frame: Vec<u8>, payload: &[u8]) -> io::Result<()>;
    /// A stream calls this before it sends data. A transport that queues blocks here while it is full.
    fn wait_for_room(&self) {}
}

impl<W: Write + Send> Transport for Mutex<W> {
    fn send(&self, mut frame: Vec<u8>, payload: &[u8]) -> io::Result<()> {
        // Each write is a packet, so a short payload joins its head.
        let (start, rest) = payload.split_at(payload.len().min(MAX_DATA));
        frame.extend(start);
        let mut writer = lock(self);
        writer.write_all(&frame)?;
        writer.write_all(rest)
    }
}
