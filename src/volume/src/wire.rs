//! What a primary asks of a backup, and the answers. A change here is a new protocol in `tls`.

use std::io::{self, Read, Write};

use jumpjack_error::Error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ballots::Witness;
use crate::format::{Ballot, Header, Page, Root};

/// The most pages that one message names or brings.
pub const MAX_PAGES: usize = 256;
const MAX_MESSAGE: u32 = 16 << 10;

/// A backup does them in order.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The first. Without a ballot, the caller only reads, and fences nobody.
    Hello(Option<Ballot>),
    /// The sealed pages follow. It has no answer, unless it fails.
    Store {
        slot: u64,
        count: u16,
    },
    /// The backup has been sent every page of this root's tree.
    Commit(Root),
    Ping,
    /// Puts the copy on its disk.
    Sync,
    /// What is in their slots follows the answer.
    Fetch(Vec<Page>),
    Check(Vec<Page>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Welcome(Box<Welcome>),
    /// The places in the list of those that failed the check.
    Damaged(Vec<u16>),
    /// This and the next end the connection.
    Fenced,
    Failed(Error),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub witness: Witness,
    /// Its copy's, the newest first.
    pub headers: Vec<Header>,
}

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    to.write_all(&[&length.to_be_bytes()[..], &body].concat())
}

pub fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = Some(u32::from_be_bytes(length)).filter(|&it| it <= MAX_MESSAGE);
    let mut body = vec![0; length.ok_or_else(malformed)? as usize];
    from.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(|_| malformed())
}

pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it broke the protocol")
}
