//! The host's ends of the serial port.

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Result};
use rustix::event::PollFlags;
use rustix::fs::makedev;

use crate::limiter::Limiter;
use crate::log_budget::LogBudget;
use crate::wakeup::wait;
use crate::{RateLimit, TokenBucket};

/// Long enough for a slow reader to lose nothing. One that is slower is taken to be absent.
const PATIENCE: Duration = Duration::from_secs(1);

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        read_count, write_count, missed_write_count, error_count, rate_limiter_dropped_bytes,
    }
    zeros { flush_count, missed_read_count }
}

/// The host's ends of the serial port.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Console {
    /// What the guest reads, if anything.
    pub input: Option<Arc<File>>,
    /// Where the guest writes.
    pub output: Arc<File>,
    /// Whether the guest waits a second for room in the output, before it is dropped.
    pub waits_for_reader: bool,
    /// Output beyond this many bytes is dropped.
    pub limit: Option<TokenBucket>,
}

impl Console {
    /// This process's standard input and output.
    pub fn standard_streams() -> Result<Self> {
        let duplicate = |stream: &dyn AsFd| {
            let stream = stream.as_fd().try_clone_to_owned();
            stream
                .map(|stream| Arc::new(stream.into()))
                .context(|| "cannot use the standard streams")
        };
        // Platforms mostly give /dev/null, which is not worth a thread.
        let is_null = |file: &Arc<File>| {
            let is_it =
                |it: Metadata| it.file_type().is_char_device() && it.rdev() == makedev(1, 3);
            file.metadata().is_ok_and(is_it)
        };
        Ok(Self {
            input: Some(duplicate(&io::stdin())?).filter(|file| !is_null(file)),
            output: duplicate(&io::stdout())?,
            waits_for_reader: true,
            limit: None,
        })
    }
}

/// Takes the guest's bytes, and never fails.
pub(crate) struct Output {
    file: Arc<File>,
    patience: Duration,
    /// Set while the reader has stopped reading, so that the guest waits only once.
    is_dropping: bool,
    limiter: Limiter,
    counters: Arc<Counters>,
    log: LogBudget,
}

impl Output {
    pub fn new(console: &Console, counters: Arc<Counters>) -> Self {
        Self {
            file: console.output.clone(),
            patience: if console.waits_for_reader {
                PATIENCE
            } else {
                Duration::ZERO
            },
            is_dropping: false,
            limiter: Limiter::new(RateLimit {
                bandwidth: console.limit,
                ops: None,
            }),
            counters,
            log: LogBudget::default(),
        }
    }

    /// Standard output is shared and so stays blocking, which is why this asks before it writes.
    fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let patience = if self.is_dropping {
            Duration::ZERO
        } else {
            self.patience
        };
        let give_up = Instant::now() + patience;
        loop {
            let left = give_up.saturating_duration_since(Instant::now());
            if wait([(self.file.as_fd(), PollFlags::OUT)], Some(left)) == Ok([true]) {
                match (&*self.file).write(bytes) {
                    Err(error) if is_transient(&error) => {}
                    result => return result,
                }
            }
            if left.is_zero() {
                return Err(io::Error::new(
                    io::ErrorKind::TimedOut,
                    "nothing is reading it",
                ));
            }
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.limiter.admit(bytes.len()) {
            self.counters.rate_limiter_dropped_bytes.add(bytes.len());
            return Ok(bytes.len());
        }
        let result = self.send(bytes);
        let was_dropping = std::mem::replace(&mut self.is_dropping, result.is_err());
        match result {
            Ok(length) => {
                self.counters.write_count.add(length);
                Ok(length)
            }
            Err(error) => {
                if !was_dropping && self.log.allows() {
                    log::warn!("the guest's console output is being dropped: {error}");
                }
                self.counters
                    .error_count
                    .add((error.kind() != io::ErrorKind::TimedOut).into());
                self.counters.missed_write_count.add(bytes.len());
                Ok(bytes.len())
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
    )
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn output_that_nobody_reads_is_dropped_and_counted_until_there_is_room() {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut console = Console::standard_streams().unwrap();
        console.output = Arc::new(OwnedFd::from(writer).into());
        let counters = Arc::<Counters>::default();
        let mut output = Output::new(&console, counters.clone());
        (0..100_000).for_each(|_| output.write_all(b"x").unwrap());
        let (written, missed) = (
            counters.write_count.take(),
            counters.missed_write_count.take(),
        );
        assert!(missed > 0 && written + missed == 100_000);

        reader
            .read_exact(&mut vec![0; written.try_into().unwrap()])
            .unwrap();
        output.write_all(b"y").unwrap();
        let mut byte = [0];
        reader.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"y");
    }
}
