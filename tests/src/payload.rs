//! The 100 MiB that cross each device. Both ends make and check them cheaply enough for an emulated guest.
//!
//! On a stream the receiver first says how much it has, so a transfer can go on over a new connection.

use std::io::{self, Read, Write};

use xxhash_rust::xxh64::Xxh64;

/// The payload's length.
pub const LENGTH: usize = 100 << 20;
/// How much is read or written at once.
pub const CHUNK: usize = 256 << 10;
/// Where the guest listens, on TCP or vsock, to send it.
pub const SEND_PORT: u16 = 5001;
/// Where the guest listens to receive it.
pub const RECEIVE_PORT: u16 = 5002;

/// Aligned for direct I/O.
#[repr(align(4096))]
struct Chunk([u8; CHUNK]);

/// The end that makes the payload.
pub struct Sender {
    chunk: Box<Chunk>,
    position: usize,
}

/// The end that adds up what it gets.
pub struct Receiver {
    chunk: Box<Chunk>,
    position: usize,
    hash: Xxh64,
}

/// What [`Receiver::checksum`] gives for the first `length` bytes.
pub fn checksum(length: usize) -> String {
    let (mut sender, mut receiver) = (Sender::default(), Receiver::default());
    while sender.position < length {
        let bytes = sender.next(length);
        receiver.hash.update(bytes);
        sender.position += bytes.len();
    }
    receiver.position = length;
    receiver.checksum()
}

impl Default for Sender {
    fn default() -> Self {
        Self {
            chunk: Box::new(Chunk([0; CHUNK])),
            position: 0,
        }
    }
}

impl Sender {
    /// Goes on from where the receiver at the other end says that it is.
    pub fn greet(&mut self, mut stream: impl Read) -> io::Result<()> {
        let mut position = [0; 8];
        stream.read_exact(&mut position)?;
        self.position = usize::from_le_bytes(position);
        Ok(())
    }

    /// Writes the payload up to `end`.
    pub fn send(&mut self, mut to: impl Write, end: usize) -> io::Result<()> {
        while self.position < end {
            let bytes = self.next(end);
            to.write_all(bytes)?;
            self.position += bytes.len();
        }
        Ok(())
    }

    /// No two words of the payload are alike, so a misplaced buffer changes the checksum.
    fn next(&mut self, end: usize) -> &[u8] {
        const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
        let start = self.position - self.position % CHUNK;
        let mut word = (start as u64 / 8).wrapping_mul(STEP);
        for bytes in self.chunk.0.as_chunks_mut().0 {
            word = word.wrapping_add(STEP);
            *bytes = word.to_le_bytes();
        }
        &self.chunk.0[self.position - start..CHUNK.min(end - start)]
    }
}

impl Default for Receiver {
    fn default() -> Self {
        Self {
            chunk: Box::new(Chunk([0; CHUNK])),
            position: 0,
            hash: Xxh64::new(0),
        }
    }
}

impl Receiver {
    /// Tells the sender at the other end where to go on from.
    pub fn greet(&self, mut stream: impl Write) -> io::Result<()> {
        stream.write_all(&self.position.to_le_bytes())
    }

    /// Reads until it has `end` bytes in all, or there are no more.
    pub fn receive(&mut self, mut from: impl Read, end: usize) -> io::Result<()> {
        while self.position < end {
            let count = from.read(&mut self.chunk.0[..CHUNK.min(end - self.position)])?;
            if count == 0 {
                break;
            }
            self.hash.update(&self.chunk.0[..count]);
            self.position += count;
        }
        Ok(())
    }

    /// How much it has.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The length and hash of what it has.
    pub fn checksum(&self) -> String {
        format!("{} {:016x}", self.position, self.hash.digest())
    }
}
