//! Notices a frozen emulated host. No timer inside it can, since those freeze too.

use std::env;
use std::time::Duration;

use jumpjack_error::{Error, ErrorKind, Result};
use tokio::time::Instant;

const VARIABLE: &str = "JUMPJACK_EMULATED_HOST_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// Pings are counted in place of time, so that a process which was stopped, or a real host which
/// slept, does not blame the emulated one.
const PINGS: u32 = 6;

pub struct Heartbeat {
    timeout: Duration,
    /// When the next ping is.
    pub due: Instant,
    unanswered: u32,
}

impl Heartbeat {
    pub fn new() -> Result<Self> {
        let timeout = match env::var_os(VARIABLE).filter(|it| !it.is_empty()) {
            None => DEFAULT_TIMEOUT,
            Some(text) => (text.to_str().and_then(|it| it.trim().parse().ok()))
                .filter(|seconds: &u32| *seconds > 0)
                .map(|seconds| Duration::from_secs(seconds.into()))
                .ok_or_else(|| {
                    Error::new(format!("{VARIABLE} is {text:?}"))
                        .help("set it to a whole number of seconds above 0, or unset it")
                })?,
        };
        Ok(Self {
            timeout,
            due: Instant::now() + timeout / PINGS,
            unanswered: 0,
        })
    }

    /// Counts a ping that is about to be sent. Fails if too many have had no answer.
    pub fn ping(&mut self) -> Result<()> {
        if self.unanswered == PINGS {
            let seconds = self.timeout.as_secs();
            return Err(
                frozen(&format!("it has not answered for {seconds} s")).help(format!(
                    "run the command again; on a very busy host, raise {VARIABLE}"
                )),
            );
        }
        self.unanswered += 1;
        self.due = Instant::now() + self.timeout / PINGS;
        Ok(())
    }

    pub fn pong(&mut self) {
        self.unanswered = 0;
    }
}

/// The docs give these words, and the test runner looks for them in the output of a failed test.
pub fn frozen(symptom: &str) -> Error {
    Error::new(symptom)
        .context("QEMU froze")
        .with_kind(ErrorKind::TimedOut)
}
