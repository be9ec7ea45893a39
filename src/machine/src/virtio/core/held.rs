//! Holding back an interrupt that the guest is in no hurry for, so that a later one can stand for it.

use std::time::{Duration, Instant};

use crate::virtio::ring::Ring;

/// How long the queues may be quiet before the interrupt comes after all.
const PATIENCE: Duration = Duration::from_millis(20);
/// The answers must leave most of the queue free, though each may take several descriptors.
const MOST_OF_A_QUEUE: usize = 16;

#[derive(Default)]
pub(super) struct Held {
    /// A bit for each queue that is owed an interrupt.
    queues: u32,
    answers: usize,
    pub until: Option<Instant>,
}

impl Held {
    /// Ends the turn of `rings`. Returns the queues to signal now.
    pub fn end_turn(&mut self, rings: &[Ring]) -> u32 {
        let (mut is_due, mut was_busy) = (false, false);
        for (ring, bit) in rings.iter().zip((0..).map(|number| 1 << number)) {
            self.queues |= if ring.end_turn() { bit } else { 0 };
            if self.queues & bit != 0 && ring.answers() > 0 {
                self.answers += ring.answers();
                is_due |= !ring.can_wait || self.answers > ring.size() / MOST_OF_A_QUEUE;
                was_busy = true;
            }
        }
        if self.queues == 0 {
            return 0;
        }
        if was_busy && !is_due {
            self.until = Some(Instant::now() + PATIENCE);
        }
        if is_due || self.until.is_none_or(|until| until <= Instant::now()) {
            return std::mem::take(self).queues;
        }
        0
    }

    /// For a snapshot, which does not say whether an interrupt was held.
    pub fn owe(&mut self, queues: u32) {
        self.queues |= queues;
    }
}
