//! Everything that is said outside the streams.

use super::StreamId;

/// A message between the launcher and init.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    /// From init: the guest is set up.
    Ready,
    /// From init: it cannot go on, for this reason.
    Failed(String),
    /// From init: the command has ended, and what it wrote to files is flushed.
    Ended(Status),
    /// From init: the guest has run out of memory.
    OutOfMemory,
    /// From init: the answer to [`Message::Ping`].
    Pong,
    /// From the launcher: start the command.
    Start(Streams),
    /// From the launcher: send the command this signal.
    Signal(u8),
    /// From the launcher: the terminal's size has changed.
    Resize(WindowSize),
    /// From the launcher: join the streams of this name to a loopback TCP port.
    Connect(StreamId, u16),
    /// From the launcher: is the guest still alive?
    Ping,
}

/// How a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// With this exit code.
    Exited(u8),
    /// By this signal.
    Killed(u8),
    /// Before it began: `exec` failed with this error number.
    NotStarted(u8),
}

/// What the command's standard streams are to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Streams {
    /// Input and output are a terminal of this size, rather than pipes.
    pub terminal: Option<WindowSize>,
    /// Standard error goes where standard output does, which keeps the two in order.
    pub merge_stderr: bool,
}

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct WindowSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}
