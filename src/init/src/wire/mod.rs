//! Messages and flow-controlled streams over one connection.
//!
//! 1. Init sets the guest up and says [`Message::Ready`], or [`Message::Failed`].
//! 2. The launcher answers [`Message::Start`], and init starts the command.
//! 3. Streams, signals and window sizes flow.
//! 4. Init says how the command ended. Its output streams end later, once they have been read.
//!
//! A sender may be [`WINDOW`] bytes ahead of a stream's reader, and no more. So each side can
//! always take the next frame off the connection, and no message waits behind unread data. The
//! guest is not trusted: whatever breaks these rules is an error, never an allocation.

mod frame;
mod link;
mod message;
mod stream;
mod tcp;

pub use link::Link;
pub use message::{Message, Status, Streams, WindowSize};
pub use stream::{Incoming, Outgoing};
pub use tcp::relay_connection;

/// The most that one frame carries.
pub const MAX_PAYLOAD: usize = 32 * 1024;
/// The most that is buffered for one stream.
pub const WINDOW: usize = 256 * 1024;

/// Names a stream. The two directions have separate sets of names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(pub u32);

impl StreamId {
    /// The command's standard input.
    pub const STDIN: Self = Self(0);
    /// The command's standard output.
    pub const STDOUT: Self = Self(1);
    /// The command's standard error.
    pub const STDERR: Self = Self(2);
    /// Forwarded connections count up from here, each with a stream in both directions.
    pub const FIRST_CONNECTION: Self = Self(3);
}

fn violation(what: &str) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, what)
}

/// Nothing here can be left half-changed by a panic, so poisoning carries no news.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poison| poison.into_inner())
}

#[cfg(test)]
mod tests;
