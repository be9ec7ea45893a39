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
    /// Ends the turn of `rings`. Returns the queues to signal now. If they share an interrupt, one
    /// that is due takes the held ones along for nothing.
    pub fn end_turn(&mut self, rings: &[Ring], share_an_interrupt: bool) -> u32 {
        let (mut due, mut was_busy) = (0, false);
        for (ring, bit) in rings.iter().zip((0..).map(|number| 1 << number)) {
            self.queues |= if ring.end_turn() { bit } else { 0 };
            if self.queues & bit != 0 && ring.answers() > 0 {
                self.answers += if ring.can_wait { ring.answers() } else { 0 };
                match ring.can_wait && self.answers <= ring.size() / MOST_OF_A_QUEUE {
                    true => was_busy = true,
                    false => due |= bit,
                }
            }
        }
        if due == self.queues || due != 0 && share_an_interrupt {
            return std::mem::take(self).queues;
        }
        let now = Instant::now();
        if was_busy {
            self.until = Some(now + PATIENCE);
        }
        if self.until.is_none_or(|until| until <= now) {
            return std::mem::take(self).queues;
        }
        self.queues &= !due;
        due
    }

    /// For a snapshot, which does not say whether an interrupt was held.
    pub fn owe(&mut self, queues: u32) {
        self.queues |= queues;
    }
}
