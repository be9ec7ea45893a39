//! The output of a runtime and its extensions, which must reach the host before the answer that follows it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use rustix::event::{PollFd, PollFlags, poll};

use super::MAX_EXTENSIONS;
use super::telemetry::{Lines, Source, Telemetry};
use crate::lock;
use crate::protocol::Outgoing;

const PIPE_CAPACITY: usize = 64 * 1024;

struct Pipe {
    file: File,
    lines: Mutex<Lines>,
}

pub struct Output {
    /// Adding one takes no lock, since a slow host may hold up the thread that has it.
    pipes: [OnceLock<Pipe>; MAX_EXTENSIONS + 1],
    count: AtomicUsize,
    /// With a buffer. It is held from reading a pipe until the bytes are sent.
    stream: Mutex<(Outgoing, Vec<u8>)>,
    telemetry: Arc<Telemetry>,
}

impl Output {
    pub fn new(stream: Outgoing, telemetry: Arc<Telemetry>) -> Self {
        Self {
            pipes: Default::default(),
            count: AtomicUsize::new(0),
            stream: Mutex::new((stream, vec![0; PIPE_CAPACITY])),
            telemetry,
        }
    }

    /// Gives the pipe's index.
    pub fn add(&self, file: File, source: Source) -> io::Result<usize> {
        rustix::io::ioctl_fionbio(&file, true)?;
        let index = self.count.fetch_add(1, Ordering::Relaxed);
        let place = self.pipes.get(index).ok_or(io::ErrorKind::QuotaExceeded)?;
        let lines = Mutex::new(Lines::new(source));
        place.get_or_init(|| Pipe { file, lines });
        Ok(index)
    }

    /// Sends what is in the pipes now.
    pub fn flush(&self) {
        for pipe in self.pipes.iter().filter_map(OnceLock::get) {
            self.flush_one(pipe);
        }
    }

    /// Returns false once no more can be sent.
    fn flush_one(&self, pipe: &Pipe) -> bool {
        let (stream, buffer) = &mut *lock(&self.stream);
        match (&pipe.file).read(buffer) {
            Ok(length) => {
                lock(&pipe.lines).add(&buffer[..length], &self.telemetry);
                length > 0 && stream.write_all(&buffer[..length]).is_ok()
            }
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        }
    }

    pub fn relay(&self, index: usize) {
        let pipe = self.pipes[index].wait();
        while self.flush_one(pipe) {
            let _ = poll(&mut [PollFd::new(&pipe.file, PollFlags::IN)], None);
        }
    }

    /// Adds a line of init's own, if the host still reads.
    pub fn say(&self, line: &str) {
        let _ = lock(&self.stream).0.write_all(line.as_bytes());
    }
}
