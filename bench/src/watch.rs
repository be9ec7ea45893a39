//! Running a monitor until its guest prints a certain byte.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use jumpjack_tests::PATIENCE;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// A monitor whose guest has printed the byte. It runs on until this is dropped.
pub struct Watched {
    child: Child,
    /// From the start of the clock.
    pub took: Duration,
    /// Of all its threads.
    pub cpu_time: Duration,
    pub console: Vec<u8>,
}

/// Connects to `socket` as soon as `child` listens there, unless it ends first.
pub fn connect(socket: &Path, child: &mut Child) -> Option<UnixStream> {
    let started = Instant::now();
    while matches!(child.try_wait(), Ok(None)) && started.elapsed() < PATIENCE {
        if let Ok(connection) = UnixStream::connect(socket) {
            return Some(connection);
        }
        // Spinning would take a core from the monitor.
        std::thread::sleep(Duration::from_micros(20));
    }
    None
}

/// The error says what happened instead.
pub fn until(byte: u8, command: &mut Command, patience: Duration) -> Result<Watched, String> {
    after(byte, command, patience, |_| None)
}

/// As [`until`]. `drive` gets the new process first, and may give a later start for the clock.
pub fn after(
    byte: u8,
    command: &mut Command,
    patience: Duration,
    drive: impl FnOnce(&mut Child) -> Option<Instant>,
) -> Result<Watched, String> {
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
    let started = drive(&mut watched.child).unwrap_or(started);
    match watched.read_until(byte, started + patience) {
        Ok(()) => {
            watched.took = started.elapsed();
            // Now, since closing a VM costs more than starting one.
            watched.cpu_time = cpu_time(watched.child.id());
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

/// Of a whole process, its ended threads and its guest included. It must not have been reaped.
pub fn cpu_time(pid: u32) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec::default());
    // SAFETY: both pointers are to live values of the right type.
    let failed = unsafe {
        libc::clock_getcpuclockid(pid.cast_signed(), &raw mut clock) != 0
            || libc::clock_gettime(clock, &raw mut time) != 0
    };
    assert!(!failed, "the monitor is gone");
    Duration::from_nanos((time.tv_sec * 1_000_000_000 + time.tv_nsec).cast_unsigned())
}

/// Sleeps until it has ended, for a minute at most, and does not reap it.
pub fn await_exit(child: &Child) {
    let ended = pidfd_open(Pid::from_child(child), PidfdFlags::empty()).expect("it is our child");
    let patience = Duration::from_secs(60).try_into().ok();
    let _ = poll(&mut [PollFd::new(&ended, PollFlags::IN)], patience.as_ref());
}
