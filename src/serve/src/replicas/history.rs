//! The decided operations: the log of calls since the checkpoint, and older ones for replicas that are behind.

use std::collections::VecDeque;

use super::vote::{Digest, Operation};

/// A comparison comes before the next call once the log has so many calls or bytes.
const MAX_LOG: (usize, usize) = (1024, 16 << 20);
/// Operations from before the checkpoint are kept up to so many bytes.
const MAX_OLDER: usize = 128 << 20;
const OVERHEAD: usize = 256;

type Decided = (Operation, Digest);

#[derive(Default)]
pub struct History {
    /// The last has the number `head - 1`.
    decided: VecDeque<Decided>,
    bytes: usize,
    head: u64,
    /// The calls since the checkpoint, and their bytes.
    log: (usize, usize),
    /// The end of the log, which follows the next checkpoint.
    set_aside: VecDeque<Decided>,
}

fn weight((operation, _): &Decided) -> usize {
    match operation {
        Operation::Call(input) => input.size() + OVERHEAD,
        Operation::Compare => OVERHEAD,
    }
}

impl History {
    /// The number of the next operation.
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The number of the first operation after the checkpoint.
    pub fn checkpoint(&self) -> u64 {
        self.head - self.log.0 as u64
    }

    /// The calls that the next checkpoint will cover.
    pub fn logged(&self) -> usize {
        self.log.0
    }

    pub fn set_aside(&self) -> usize {
        self.set_aside.len()
    }

    pub fn is_closed_to_calls(&self) -> bool {
        self.log.0 >= MAX_LOG.0 || self.log.1 >= MAX_LOG.1 || !self.set_aside.is_empty()
    }

    /// Whether it keeps too much for replicas that are behind the checkpoint.
    pub fn is_overgrown(&self) -> bool {
        self.bytes - self.log.1 > MAX_OLDER
    }

    pub fn get(&self, number: u64) -> Option<&Decided> {
        let from_the_end = (self.head - number).try_into().ok()?;
        self.decided
            .get(self.decided.len().checked_sub(from_the_end)?)
    }

    pub fn record(&mut self, decided: Decided) {
        let (bytes, is_checkpoint) = (weight(&decided), matches!(decided.0, Operation::Compare));
        (self.head, self.bytes) = (self.head + 1, self.bytes + bytes);
        self.log = (self.log.0 + 1, self.log.1 + bytes);
        self.decided.push_back(decided);
        if is_checkpoint {
            self.log = (0, 0);
            std::mem::take(&mut self.set_aside)
                .into_iter()
                .for_each(|it| self.record(it));
        }
    }

    /// Has the next checkpoint come before the logged call `number`.
    pub fn set_aside_from(&mut self, number: u64) {
        assert!(number >= self.checkpoint());
        while self.head > number {
            let last = self.decided.pop_back().expect("the log is kept");
            let bytes = weight(&last);
            (self.head, self.bytes) = (self.head - 1, self.bytes - bytes);
            self.log = (self.log.0 - 1, self.log.1 - bytes);
            self.set_aside.push_front(last);
        }
    }

    /// Keeps the log in any case.
    pub fn forget_before(&mut self, number: u64) {
        while self.decided.len() as u64 > self.head - number.min(self.checkpoint()) {
            self.bytes -= self.decided.pop_front().as_ref().map_or(0, weight);
        }
    }
}
