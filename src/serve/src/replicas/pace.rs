//! How long a call is held back, so that a replica can catch up.

use std::time::{Duration, Instant};

/// What a replica asks of the calls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Nothing,
    /// A wait after each, which makes no longer pause than a checkpoint does.
    Room,
    /// A wait after each as long as that one took. So one that stalls can halve their rate, and no more.
    Half,
}

pub struct Pace {
    /// When the last call was decided, and what it and the last checkpoint took.
    decided: Instant,
    call: Duration,
    checkpoint: Duration,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self {
            decided: now,
            call: Duration::ZERO,
            checkpoint: Duration::ZERO,
        }
    }

    pub fn note_call(&mut self, took: Duration, now: Instant) {
        (self.decided, self.call) = (now, took);
    }

    /// Its time counts towards the wait, so the two do not add up.
    pub fn note_checkpoint(&mut self, took: Duration) {
        self.checkpoint = took;
    }

    /// When the next call may begin.
    pub fn next_call(&self, need: Need) -> Instant {
        self.decided
            + match need {
                Need::Nothing => Duration::ZERO,
                Need::Room => self.call.min(self.checkpoint),
                Need::Half => self.call,
            }
    }
}
