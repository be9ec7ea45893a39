//! The bytes on the connection: a kind (1 byte), a stream (4), a length (2) and the payload.
//! Numbers are little-endian.

use std::io::{self, Read};

use super::{MAX_PAYLOAD, Message, Status, StreamId, Streams, WindowSize, violation};

const HEADER: usize = 7;

mod kind {
    pub const DATA: u8 = 1;
    pub const END: u8 = 2;
    pub const CREDIT: u8 = 3;
    pub const REFUSE: u8 = 4;
    pub const READY: u8 = 5;
    pub const FAILED: u8 = 6;
    pub const EXITED: u8 = 7;
    pub const KILLED: u8 = 8;
    pub const NOT_STARTED: u8 = 9;
    pub const PONG: u8 = 10;
    pub const START: u8 = 11;
    pub const SIGNAL: u8 = 12;
    pub const RESIZE: u8 = 13;
    pub const CONNECT: u8 = 14;
    pub const PING: u8 = 15;
    pub const OUT_OF_MEMORY: u8 = 16;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Data(StreamId, &'a [u8]),
    /// The sender has no more.
    End(StreamId),
    /// The reader has taken this many bytes, so as many more may be sent.
    Credit(StreamId, u32),
    /// The reader is gone.
    Refuse(StreamId),
    Message(Message),
}

impl<'a> Frame<'a> {
    pub(super) fn encode(&self) -> Vec<u8> {
        match self {
            Self::Data(stream, bytes) => assemble(kind::DATA, *stream, bytes),
            Self::End(stream) => assemble(kind::END, *stream, &[]),
            Self::Credit(stream, count) => assemble(kind::CREDIT, *stream, &count.to_le_bytes()),
            Self::Refuse(stream) => assemble(kind::REFUSE, *stream, &[]),
            Self::Message(message) => encode_message(message),
        }
    }

    /// Reads one frame, whose data stays in `buffer`.
    pub(super) fn read(reader: &mut impl Read, buffer: &'a mut Vec<u8>) -> io::Result<Self> {
        let mut header = [0; HEADER];
        reader.read_exact(&mut header)?;
        let [kind, stream @ .., low, high] = header;
        let length = usize::from(u16::from_le_bytes([low, high]));
        if length > MAX_PAYLOAD {
            return Err(violation("a frame is too long"));
        }
        buffer.resize(length, 0);
        reader.read_exact(buffer)?;
        let stream = StreamId(u32::from_le_bytes(stream));
        Ok(match (kind, &buffer[..]) {
            (kind::DATA, bytes) => Self::Data(stream, bytes),
            (kind::END, []) => Self::End(stream),
            (kind::CREDIT, &[a, b, c, d]) => Self::Credit(stream, u32::from_le_bytes([a, b, c, d])),
            (kind::REFUSE, []) => Self::Refuse(stream),
            (kind, payload) => Self::Message(decode_message(kind, stream, payload)?),
        })
    }
}

fn assemble(kind: u8, stream: StreamId, payload: &[u8]) -> Vec<u8> {
    let length = u16::try_from(payload.len()).expect("payloads are cut to MAX_PAYLOAD");
    [
        &[kind][..],
        &stream.0.to_le_bytes(),
        &length.to_le_bytes(),
        payload,
    ]
    .concat()
}

fn encode_message(message: &Message) -> Vec<u8> {
    let plain = |kind, payload: &[u8]| assemble(kind, StreamId(0), payload);
    match message {
        Message::Ready => plain(kind::READY, &[]),
        Message::Failed(text) => plain(
            kind::FAILED,
            &text.as_bytes()[..text.len().min(MAX_PAYLOAD)],
        ),
        Message::Ended(Status::Exited(code)) => plain(kind::EXITED, &[*code]),
        Message::Ended(Status::Killed(signal)) => plain(kind::KILLED, &[*signal]),
        Message::Ended(Status::NotStarted(errno)) => plain(kind::NOT_STARTED, &[*errno]),
        Message::OutOfMemory => plain(kind::OUT_OF_MEMORY, &[]),
        Message::Pong => plain(kind::PONG, &[]),
        Message::Start(streams) => {
            let mut payload = vec![u8::from(streams.merge_stderr)];
            payload.extend(streams.terminal.into_iter().flat_map(encode_size));
            plain(kind::START, &payload)
        }
        Message::Signal(signal) => plain(kind::SIGNAL, &[*signal]),
        Message::Resize(size) => plain(kind::RESIZE, &encode_size(*size)),
        Message::Connect(stream, port) => assemble(kind::CONNECT, *stream, &port.to_le_bytes()),
        Message::Ping => plain(kind::PING, &[]),
    }
}

fn decode_message(kind: u8, stream: StreamId, payload: &[u8]) -> io::Result<Message> {
    Ok(match (kind, payload) {
        (kind::READY, []) => Message::Ready,
        (kind::FAILED, text) => Message::Failed(String::from_utf8_lossy(text).into_owned()),
        (kind::EXITED, &[code]) => Message::Ended(Status::Exited(code)),
        (kind::KILLED, &[signal @ 1..=127]) => Message::Ended(Status::Killed(signal)),
        (kind::NOT_STARTED, &[errno]) => Message::Ended(Status::NotStarted(errno)),
        (kind::OUT_OF_MEMORY, []) => Message::OutOfMemory,
        (kind::PONG, []) => Message::Pong,
        (kind::START, [merge @ (0 | 1), size @ ..]) => Message::Start(Streams {
            terminal: (!size.is_empty()).then(|| decode_size(size)).transpose()?,
            merge_stderr: *merge == 1,
        }),
        (kind::SIGNAL, &[signal]) => Message::Signal(signal),
        (kind::RESIZE, size) => Message::Resize(decode_size(size)?),
        (kind::CONNECT, &[low, high]) => Message::Connect(stream, u16::from_le_bytes([low, high])),
        (kind::PING, []) => Message::Ping,
        _ => return Err(violation("a frame is malformed")),
    })
}

fn encode_size(size: WindowSize) -> Vec<u8> {
    [size.rows.to_le_bytes(), size.columns.to_le_bytes()].concat()
}

fn decode_size(bytes: &[u8]) -> io::Result<WindowSize> {
    let &[a, b, c, d] = bytes else {
        return Err(violation("a window size is malformed"));
    };
    Ok(WindowSize {
        rows: u16::from_le_bytes([a, b]),
        columns: u16::from_le_bytes([c, d]),
    })
}
