//! Requests and replies, once the handshake is done.

use std::io;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A disk that a server offers, as it describes it in the handshake.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Export {
    size: U64,
    flags: U16,
}

impl Export {
    const HAS_FLAGS: u16 = 1;
    /// The transmission flag of an export that refuses writes.
    pub const READ_ONLY: u16 = 1 << 1;
    /// That of one whose writes are durable only after [`Command::Flush`].
    pub const SEND_FLUSH: u16 = 1 << 2;
    /// That of one that takes [`Command::Trim`].
    pub const SEND_TRIM: u16 = 1 << 5;
    /// That of one whose connections all see the same, so that a client may use several.
    pub const MULTI_CONNECTION: u16 = 1 << 8;

    /// One of `size` bytes, with these transmission flags.
    pub fn new(size: u64, flags: u16) -> Self {
        Self {
            size: size.into(),
            flags: (flags | Self::HAS_FLAGS).into(),
        }
    }

    /// In bytes.
    pub fn size(self) -> u64 {
        self.size.get()
    }

    /// Whether it has a transmission flag.
    pub fn has(self, flag: u16) -> bool {
        self.flags.get() & flag != 0
    }
}

/// What a request asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    /// The data follows a reply that has no error.
    Read = 0,
    /// The data follows the request.
    Write = 1,
    /// Ends the connection. It has no reply.
    Disconnect = 2,
    /// Makes every write durable that has had its reply.
    Flush = 3,
    /// Lets the server discard a range.
    Trim = 4,
}

/// The header of a request.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    magic: U32,
    flags: U16,
    command: U16,
    /// The client's name for it, which the reply repeats.
    pub cookie: U64,
    /// In bytes.
    pub offset: U64,
    /// In bytes.
    pub length: U32,
}

impl Request {
    const MAGIC: u32 = 0x2560_9513;

    /// One with no command flags.
    pub fn new(command: Command, cookie: u64, offset: u64, length: u32) -> Self {
        Self {
            magic: Self::MAGIC.into(),
            flags: 0.into(),
            command: (command as u16).into(),
            cookie: cookie.into(),
            offset: offset.into(),
            length: length.into(),
        }
    }

    /// Whether it begins as a request does. If not, the stream has lost its place.
    pub fn is_whole(&self) -> bool {
        self.magic == Self::MAGIC
    }

    /// Nothing, if this is no request or its command is unknown.
    pub fn command(&self) -> Option<Command> {
        use Command::{Disconnect, Flush, Read, Trim, Write};
        let mut known = [Read, Write, Disconnect, Flush, Trim].into_iter();
        known.find(|&command| self.is_whole() && self.command == command as u16)
    }
}

/// The header of a simple reply. Replies may come in any order.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    magic: U32,
    error: U32,
    /// That of its request.
    pub cookie: U64,
}

impl Reply {
    const MAGIC: u32 = 0x6744_6698;
    /// The error of a server that is going down, and has not done the request.
    pub const SHUTDOWN: u32 = 108;

    /// `error` is 0 for a success. The protocol's error numbers are Linux's.
    pub fn new(cookie: u64, error: u32) -> Self {
        Self {
            magic: Self::MAGIC.into(),
            error: error.into(),
            cookie: cookie.into(),
        }
    }

    /// The result of the request. The outer error means that the connection is of no more use.
    pub fn outcome(&self) -> io::Result<io::Result<()>> {
        match (self.magic.get(), self.error.get()) {
            (Self::MAGIC, 0) => Ok(Ok(())),
            (Self::MAGIC, Self::SHUTDOWN) => Err(io::Error::other("it is shutting down")),
            (Self::MAGIC, error) => Ok(Err(io::Error::from_raw_os_error(error.cast_signed()))),
            _ => Err(io::Error::other("it sent something that is not a reply")),
        }
    }
}
