//! What the function server and a sandbox's init say to each other.
//!
//! 1. Init connects, and gets [`Kind::Start`]. It starts the runtime, or says [`Kind::Failed`].
//! 2. It says [`Kind::Waiting`] when the runtime asks for an event, and gets one [`Kind::Event`].
//! 3. It says [`Kind::Taken`], then [`Kind::Response`] or [`Kind::Error`], and goes back to 2.
//!
//! A frame is its kind's byte, a length of 4 bytes, and that many bytes. Numbers are little-endian.

/// If the initramfs has a file of this name, init serves a function.
pub const MARK_FILE: &str = "function";
/// Where the runtime finds Lambda's Runtime API.
pub const RUNTIME_API: &str = "127.0.0.1:9001";
/// The user and the group of a function, as on Lambda.
pub const USER: (u32, u32) = (993, 990);
/// Lambda's limit on a response.
pub const MAX_RESPONSE: usize = 6 * 1024 * 1024 + 100;
/// The most output in one frame: what a pipe holds.
pub const MAX_OUTPUT: usize = 64 * 1024;
/// The bytes before a frame's content.
pub const HEAD: usize = 5;

/// What a frame is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// To init: a [`Job`](crate::job::Job). Without a folder or a command, init looks for Lambda's.
    Start,
    /// To init: the time limit in ms in 4 bytes, the request's id, a line feed, headers that each end in CRLF, a NUL, and the event.
    Event,
    /// Why the runtime could not be started, and on a second line any way out.
    Failed,
    /// What the runtime has printed.
    Output,
    /// The runtime asks for an event.
    Waiting,
    /// The runtime is about to get the event.
    Taken,
    /// The runtime's time in µs in 4 bytes, and its response.
    Response,
    /// Likewise, with its error. Before the first event, it is why the runtime cannot start.
    Error,
    /// The runtime's status as `wait` gives it in 4 bytes, and a 1 if memory ran out or else a 0.
    Ended,
}

impl Kind {
    /// The head of a frame with `length` bytes.
    pub fn head(self, length: usize) -> [u8; HEAD] {
        let [a, b, c, d, ..] = length.to_le_bytes();
        [self as u8, a, b, c, d]
    }

    /// The kind and the length, if the kind is known and can be that long.
    pub fn parse([byte, length @ ..]: [u8; HEAD]) -> Option<(Self, usize)> {
        let limits = [
            (Self::Start, 0..=MAX_RESPONSE),
            (Self::Event, 4..=MAX_RESPONSE + MAX_OUTPUT),
            (Self::Failed, 0..=MAX_OUTPUT),
            (Self::Output, 0..=MAX_OUTPUT),
            (Self::Waiting, 0..=0),
            (Self::Taken, 0..=0),
            (Self::Response, 4..=4 + MAX_RESPONSE),
            (Self::Error, 4..=4 + MAX_RESPONSE),
            (Self::Ended, 5..=5),
        ];
        let length = u32::from_le_bytes(length) as usize;
        let known = limits
            .into_iter()
            .find(|(kind, lengths)| *kind as u8 == byte && lengths.contains(&length));
        known.map(|(kind, _)| (kind, length))
    }
}
