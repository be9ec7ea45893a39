//! Joins our standard streams to the command's.

use std::io::{self, BufReader, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use jumpjack_init::protocol::{Incoming, MAX_DATA, Outgoing, Streams};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use tokio::sync::mpsc::UnboundedSender;

use crate::terminal;

const CTRL_C: u8 = 3;

/// What the threads of this module tell the session.
pub enum Notice {
    /// Ctrl-C was typed on the raw terminal, and is on its way to the guest.
    InterruptKey,
    /// An output is written to its end or to where the connection ended, or cannot be written.
    OutputDone(io::Result<()>),
}

type Sender = UnboundedSender<Notice>;

/// How the outputs are getting on.
#[derive(Default)]
pub struct Progress {
    /// Bytes, since it was last set to zero.
    pub written: AtomicUsize,
    /// How many are waiting for their readers.
    pub writing: AtomicU32,
}

/// The streams that mirror ours.
pub fn describe() -> Streams {
    let terminal = terminal::is_interactive().then(terminal::size);
    let merge_stderr = (terminal.is_some() && io::stderr().is_terminal())
        || identity(io::stdout()) == identity(io::stderr());
    Streams {
        terminal,
        has_stdin: true,
        merge_stderr,
    }
}

fn identity(file: impl AsFd) -> Option<(u64, u64)> {
    rustix::fs::fstat(file)
        .ok()
        .map(|status| (status.st_dev, status.st_ino))
}

pub fn relay_output(
    stream: Incoming,
    file: impl AsFd + Send + 'static,
    notices: Sender,
    progress: Arc<Progress>,
) {
    thread::spawn(move || {
        let copied = io::copy(
            &mut BufReader::with_capacity(MAX_DATA, stream),
            &mut Output(file, progress),
        );
        let _ = match copied.as_ref().map_err(io::Error::kind) {
            // The stream is dropped by now, so the command meets a closed pipe of its own.
            Ok(_) | Err(ErrorKind::BrokenPipe | ErrorKind::ConnectionAborted) => {
                notices.send(Notice::OutputDone(Ok(())))
            }
            Err(_) => notices.send(Notice::OutputDone(copied.map(drop))),
        };
    });
}

/// An input that cannot be read ends there, and a command need not read all of its input.
pub fn relay_input(stream: Outgoing, notices: Sender, is_raw: bool) {
    let keys = is_raw.then_some(notices);
    thread::spawn(move || stream.send_all(Input { keys }));
}

/// Standard input, unbuffered.
struct Input {
    /// Where to report Ctrl-C, when the terminal no longer turns it into a signal.
    keys: Option<Sender>,
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = blocking(io::stdin(), PollFlags::IN, || {
            while terminal::is_in_background() {
                thread::sleep(Duration::from_millis(200));
            }
            rustix::io::read(io::stdin(), &mut *buffer)
        })?;
        if let Some(notices) = &self.keys
            && buffer[..count].contains(&CTRL_C)
        {
            let _ = notices.send(Notice::InterruptKey);
        }
        Ok(count)
    }
}

/// Standard output or error, unbuffered.
struct Output<F>(F, Arc<Progress>);

impl<F: AsFd> Write for Output<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.writing.fetch_add(1, Relaxed);
        let written = blocking(&self.0, PollFlags::OUT, || {
            rustix::io::write(&self.0, bytes)
        });
        self.1.writing.fetch_sub(1, Relaxed);
        self.1
            .written
            .fetch_add(*written.as_ref().unwrap_or(&0), Relaxed);
        match written {
            // A server outlives its terminal, and a log that is full.
            Err(_) if terminal::is_server() => Ok(bytes.len()),
            written => written,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits until `transfer` can go on: whoever shares the stream may have made it non-blocking.
fn blocking(
    file: impl AsFd,
    wanted: PollFlags,
    mut transfer: impl FnMut() -> Result<usize, Errno>,
) -> io::Result<usize> {
    loop {
        match retry_on_intr(&mut transfer) {
            Err(Errno::AGAIN) => retry_on_intr(|| poll(&mut [PollFd::new(&file, wanted)], None))?,
            result => return Ok(result?),
        };
    }
}
