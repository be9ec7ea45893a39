//! What the benchmarks and their programs in the guest agree on.
//!
//! To measure throughput, the guest connects over TCP and vsock. On the vsock connection it takes an [`Order`], carries it
//! out, and answers with the count of bytes moved. Nobody looks at those bytes, since a checksum
//! would cost more than the devices do; the tests see to it that they arrive whole.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use clap::ValueEnum;

/// What a guest prints on its serial port to stop the clock.
pub const MARK: u8 = 1;
/// What it prints after its results.
pub const END_MARK: u8 = 4;
/// The host's port, for both TCP and vsock.
pub const PORT: u16 = 5000;
/// The size of each write to a stream.
const CHUNK: usize = 128 << 10;

/// A device and a direction, as the guest sees it.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
#[expect(missing_docs, reason = "they would be repeated in --help")]
pub enum Flow {
    BlockRead,
    BlockWrite,
    NetReceive,
    NetSend,
    VsockReceive,
    VsockSend,
}

/// Keep `flow` going for `duration`.
#[derive(Clone, Copy)]
pub struct Order {
    /// What to move.
    pub flow: Flow,
    /// For how long, by the clock of the side that sends.
    pub duration: Duration,
}

impl Order {
    /// Sends it.
    pub fn write(self, stream: impl Write) -> io::Result<()> {
        let micros = u64::try_from(self.duration.as_micros()).map_err(io::Error::other)?;
        write_number(stream, micros << 8 | self.flow as u64)
    }

    /// Waits for one.
    pub fn read(stream: impl Read) -> io::Result<Self> {
        let number = read_number(stream)?;
        let flow = (Flow::value_variants().iter()).find(|&&flow| flow as u64 == number & 0xff);
        Ok(Self {
            flow: *flow.ok_or(io::ErrorKind::InvalidData)?,
            duration: Duration::from_micros(number >> 8),
        })
    }
}

/// Sends a count.
pub fn write_number(mut stream: impl Write, number: u64) -> io::Result<()> {
    stream.write_all(&number.to_le_bytes())
}

/// Waits for a count.
pub fn read_number(mut stream: impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    stream.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

/// Either end of a stream. A chunk's first byte tells whether it is the last, so that a connection
/// can stay open, and warm, from one order to the next.
pub struct Pump(Vec<u8>);

impl Default for Pump {
    fn default() -> Self {
        Self(vec![1; CHUNK])
    }
}

impl Pump {
    /// Sends for `duration`, and returns the count of bytes.
    pub fn send(&mut self, mut stream: impl Write, duration: Duration) -> io::Result<u64> {
        let started = Instant::now();
        self.until_last(|chunk| {
            chunk[0] = (started.elapsed() >= duration).into();
            stream.write_all(chunk)
        })
    }

    /// Takes what one [`Pump::send`] sends, and returns the count of bytes.
    pub fn receive(&mut self, mut stream: impl Read) -> io::Result<u64> {
        self.until_last(|chunk| stream.read_exact(chunk))
    }

    fn until_last(&mut self, mut step: impl FnMut(&mut [u8]) -> io::Result<()>) -> io::Result<u64> {
        let mut count = 0;
        loop {
            step(&mut self.0)?;
            count += CHUNK as u64;
            if self.0[0] != 0 {
                return Ok(count);
            }
        }
    }
}
