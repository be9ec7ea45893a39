//! Running a monitor until its guest prints a certain byte.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

/// A monitor whose guest has printed the byte. It runs on until this is dropped.
pub struct Watched {
    child: Child,
    /// From the start of the process.
    pub took: Duration,
    /// Of all its threads.
    pub cpu_time: Duration,
    pub console: Vec<u8>,
}

/// The error says what happened instead.
pub fn until(byte: u8, command: &mut Command, patience: Duration) -> Result<Watched, String> {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let started = Instant::now();
    let child = command.spawn();
    let mut watched = Watched {
        child: child.map_err(|error| format!("cannot start {command:?}: {error}"))?,
        took: Duration::ZERO,
        cpu_time: Duration::ZERO,
        console: Vec::new(),
    };
    match watched.read_until(byte, started + patience) {
        Ok(()) => {
            watched.took = started.elapsed();
            watched.cpu_time = cpu_time(&watched.child);
            Ok(watched)
        }
        Err(what) => Err(format!("{what}: {}", watched.last_words())),
    }
}

impl Watched {
    fn read_until(&mut self, byte: u8, deadline: Instant) -> Result<(), &'static str> {
        let output = self.child.stdout.as_mut().expect("it is piped");
        let mut bytes = [0; 4096];
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let ready = &mut [PollFd::new(output, PollFlags::IN)];
            if left.is_zero() || poll(ready, left.try_into().ok().as_ref()) == Ok(0) {
                return Err("the guest did not report in time");
            }
            let length = output.read(&mut bytes).expect("a pipe reads");
            self.console.extend(&bytes[..length]);
            if bytes[..length].contains(&byte) {
                return Ok(());
            } else if length == 0 {
                return Err("the monitor ended before the guest reported");
            }
        }
    }

    fn last_words(&mut self) -> String {
        let _ = self.child.kill();
        let mut words = std::mem::take(&mut self.console);
        let log = self.child.stderr.as_mut().expect("it is piped");
        log.read_to_end(&mut words).expect("a pipe reads");
        let end = &words[words.len().saturating_sub(1000)..];
        String::from_utf8_lossy(end).trim().to_owned()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Read while the process lives, since closing a VM costs more than starting one.
fn cpu_time(child: &Child) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec::default());
    // SAFETY: both pointers are to live values of the right type.
    unsafe {
        libc::clock_getcpuclockid(child.id().cast_signed(), &raw mut clock);
        libc::clock_gettime(clock, &raw mut time);
    }
    Duration::from_nanos((time.tv_sec * 1_000_000_000 + time.tv_nsec).cast_unsigned())
}
