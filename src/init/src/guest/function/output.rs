//! A runtime's output, which must reach the host before the answer that follows it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Mutex;

use jumpjack_init::lock;
use jumpjack_init::protocol::Outgoing;
use rustix::event::{PollFd, PollFlags, poll};

const PIPE_CAPACITY: usize = 64 * 1024;

pub struct Output {
    pipe: File,
    /// With a buffer. It is held from reading the pipe until the bytes are sent.
    stream: Mutex<(Outgoing, Vec<u8>)>,
}

impl Output {
    pub fn new(pipe: File, stream: Outgoing) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let stream = Mutex::new((stream, vec![0; PIPE_CAPACITY]));
        Ok(Self { pipe, stream })
    }

    /// Sends what is in the pipe now. Returns false once no more can be sent.
    pub fn flush(&self) -> bool {
        let (stream, buffer) = &mut *lock(&self.stream);
        match (&self.pipe).read(buffer) {
            Ok(length) => length > 0 && stream.write_all(&buffer[..length]).is_ok(),
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        }
    }

    pub fn relay(&self) {
        while self.flush() {
            let _ = poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], None);
        }
    }
}
