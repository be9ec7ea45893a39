//! What the core counts for every device. Each kind of device reports some of it, under its own names.

use jumpjack_telemetry::{Counter, Counts};

use crate::virtio::ring::Ring;

/// Counts that are kept for each queue are kept for the first two.
const QUEUES: usize = 2;

#[derive(Clone, Copy)]
pub(crate) enum CoreCount {
    /// The device was stopped because its driver broke a rule.
    Stops,
    /// Those of the stops that came while the driver was setting the device up.
    FailedActivations,
    /// Reads past the end of the configuration space, and writes that it does not take.
    BadConfigAccesses,
    /// Wake-ups that found nothing new in any queue.
    EmptyWakeups,
    /// Turns that found new requests in this queue. It stands for the queue's notifications, which
    /// cannot be told apart, since all queues share one eventfd.
    Batches(usize),
    /// For each request taken from this queue, how many were waiting behind it.
    Backlog(usize),
}

/// The counts that a kind of device reports, each at most once, and the name of each in its group.
pub(crate) type CoreNames = &'static [(CoreCount, &'static str)];

#[derive(Default)]
pub(crate) struct CoreCounters {
    stops: Counter,
    failed_activations: Counter,
    bad_config_accesses: Counter,
    empty_wakeups: Counter,
    batches: [Counter; QUEUES],
    backlog: [Counter; QUEUES],
}

impl CoreCounters {
    pub fn of(&self, count: CoreCount) -> &Counter {
        match count {
            CoreCount::Stops => &self.stops,
            CoreCount::FailedActivations => &self.failed_activations,
            CoreCount::BadConfigAccesses => &self.bad_config_accesses,
            CoreCount::EmptyWakeups => &self.empty_wakeups,
            CoreCount::Batches(queue) => &self.batches[queue],
            CoreCount::Backlog(queue) => &self.backlog[queue],
        }
    }

    /// Adds the counts that have `names` to a device's own.
    pub fn take(&self, names: CoreNames, mut counts: Counts) -> Counts {
        for &(count, name) in names {
            *counts.entry(name).or_default() += self.of(count).take();
        }
        counts
    }

    /// `offered` has each queue's available index as of the last turn, and is brought up to date.
    pub(super) fn count_turn(&self, rings: &[Ring], offered: &mut [u16], was_woken: bool) {
        let mut is_empty = !rings.is_empty();
        for (queue, (ring, offered)) in rings.iter().zip(offered).enumerate() {
            let is_new = std::mem::replace(offered, ring.offered()) != ring.offered();
            is_empty &= !is_new;
            if queue < QUEUES && is_new {
                self.batches[queue].bump();
            }
            if queue < QUEUES && ring.backlog() > 0 {
                self.backlog[queue].add(ring.backlog());
            }
        }
        if was_woken && is_empty {
            self.empty_wakeups.bump();
        }
    }
}
