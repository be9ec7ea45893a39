//! The Network Block Device (NBD) protocol: the fixed newstyle handshake, and simple replies.
//!
//! The messages are plain structures in the wire's byte order, which a client and a server share.
//! Nothing here opens a socket: a [`server`] is given one that listens.
#![forbid(unsafe_code)]

pub mod handshake;
mod lease;
pub mod server;
mod transmission;
mod uri;

pub use lease::{Lease, Token};
pub use transmission::{Command, Export, Reply, Request};
pub use uri::Uri;
