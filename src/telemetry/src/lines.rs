//! Writing whole lines to a reader that may be slow or absent.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jumpjack_error::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Opens a file or a FIFO to add to, creating a file if there is none. Writes to it never wait.
pub fn open_for_output(path: &Path) -> Result<File> {
    // With a reader of our own, a FIFO opens at once and never breaks.
    File::options()
        .read(true)
        .append(true)
        .create(true)
        // A guest's console may show its kernel's layout.
        .mode(0o600)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .help("name a file in a folder that you can write to")
}

/// Drops the lines that there is no room for, and never runs two lines into each other.
#[derive(Debug)]
pub struct LineSink {
    file: File,
    may_block: bool,
    has_failed: Cell<bool>,
    /// The rest of a line that only partly fitted. It goes out before any other.
    unfinished: Vec<u8>,
}

impl LineSink {
    /// A file or a FIFO; see [`open_for_output`].
    pub fn open(path: &Path) -> Result<Self> {
        open_for_output(path).map(|file| Self::new(file, false))
    }

    /// This process's standard error.
    pub fn standard_error() -> Result<Self> {
        let stream = io::stderr().as_fd().try_clone_to_owned();
        let stream = stream.context(|| "cannot use standard error")?;
        Ok(Self::new(stream.into(), true))
    }

    fn new(file: File, may_block: bool) -> Self {
        Self {
            file,
            may_block,
            has_failed: Cell::new(false),
            unfinished: Vec::new(),
        }
    }

    /// Writes `line`, which has its line end. Returns false if it was dropped.
    pub fn write(&mut self, line: &[u8]) -> bool {
        self.has_failed.set(false);
        let finished = self.write_what_fits(&self.unfinished);
        self.unfinished.drain(..finished);
        if !self.unfinished.is_empty() {
            return false;
        }
        let written = self.write_what_fits(line);
        if written > 0 {
            self.unfinished = line[written..].to_vec();
        }
        written > 0
    }

    /// Whether the last write met an error, as on a full disk, and not just a slow reader.
    pub fn has_failed(&self) -> bool {
        self.has_failed.get()
    }

    fn write_what_fits(&self, bytes: &[u8]) -> usize {
        let mut written = 0;
        while written < bytes.len() {
            match self.write_some(&bytes[written..]) {
                Ok(length @ 1..) => written += length,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    self.has_failed.set(true);
                    break;
                }
                _ => break,
            }
        }
        written
    }

    fn write_some(&self, bytes: &[u8]) -> io::Result<usize> {
        // One write keeps a line whole in a file that several monitors add to.
        if !self.may_block {
            return (&self.file).write(bytes);
        }
        // Standard error is shared, so it cannot be made non-blocking. But a pipe that is ready takes
        // `PIPE_BUF` bytes without waiting.
        let mut ready = [PollFd::new(&self.file, PollFlags::OUT)];
        match rustix::io::retry_on_intr(|| poll(&mut ready, Some(&Timespec::default())))? {
            0 => Ok(0),
            _ => (&self.file).write(&bytes[..bytes.len().min(libc::PIPE_BUF)]),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_full_pipe_drops_whole_lines_and_holds_nothing_up() {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut sink = LineSink::new(std::os::fd::OwnedFd::from(writer).into(), true);
        let line = format!("{}\n", "x".repeat(9999));
        let taken = (0..100).filter(|_| sink.write(line.as_bytes())).count();
        assert!((1..100).contains(&taken) && !sink.has_failed());

        let mut text = vec![0; 1 << 20];
        let length = reader.read(&mut text).unwrap();
        text.truncate(length);
        assert!(sink.write(b"last\n"));
        drop(sink);
        reader.read_to_end(&mut text).unwrap();
        assert!(text == (line.repeat(taken) + "last\n").as_bytes());
    }

    #[test]
    fn a_file_is_added_to() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "old\n").unwrap();
        assert!(LineSink::open(file.path()).unwrap().write(b"new\n"));
        assert_eq!(std::fs::read(&file).unwrap(), b"old\nnew\n");
    }
}
