//! Messages and flow-controlled streams between the host and init, over one connection.
//!
//! 1. Init connects. The host sends [`Request::SetUp`], and init answers [`Report::Ready`].
//! 2. The host sends a [`Request::Spawn`] for each process. It need not wait for `Ready` first.
//! 3. Streams, signals and window sizes flow.
//! 4. Init reports how each process ended. Its output streams end once they have been read.
//!
//! A sender may be at most [`WINDOW`] bytes ahead of a stream's reader. So each side can always take
//! the next frame off the connection, and no message waits behind unread data. The guest is not
//! trusted: a frame that breaks a rule or a limit is an error before its content is buffered.

mod frame;
mod link;
mod message;
mod pod;
mod setup;
mod stream;
mod tcp;

pub use frame::{Frame, MAX_DATA, Message, Parsed, StreamId, Transport};
pub use link::Link;
pub use message::*;
pub use pod::*;
pub use setup::*;
pub use stream::{Incoming, Outgoing, WINDOW};
pub use tcp::relay_connection;

fn violation(what: &str) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, what)
}

#[cfg(test)]
mod tests;
