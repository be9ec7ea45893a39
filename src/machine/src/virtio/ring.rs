//! A device's view of one virtqueue: checked requests in, answers out.

use std::num::Wrapping;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::buffers::{Buffers, MAX_PIECES};
use crate::memory::Memory;

pub(super) const QUEUE_SIZE: u16 = 256;
const BAD_RING: Violation = Violation("a queue's rings are inconsistent");

/// How the driver broke the rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Violation(pub(super) &'static str);

/// A descriptor chain that is whole, in order and in RAM.
pub(crate) struct Request<'a> {
    pub head: u16,
    pub from_driver: Buffers<'a>,
    pub to_driver: Buffers<'a>,
}

/// A queue for one turn of a device's work.
pub(crate) struct Ring<'a> {
    queue: &'a mut Queue,
    memory: &'a Arc<Memory>,
    /// A turn ends after a queue's worth of requests, so that a busy guest cannot keep the lock.
    budget: u16,
    was_cut_short: bool,
    first_answer: u16,
    offered: u16,
    backlog: usize,
    /// Set by the device if the guest is in no hurry for any of this turn's answers.
    pub can_wait: bool,
}

impl<'a> Ring<'a> {
    pub fn new(queue: &'a mut Queue, memory: &'a Arc<Memory>) -> Self {
        let index = (queue.ready()).then(|| queue.avail_idx(memory.ram(), Ordering::Relaxed));
        Self {
            first_answer: queue.next_used(),
            offered: index.and_then(Result::ok).map_or(0, |index| index.0),
            backlog: 0,
            queue,
            memory,
            budget: QUEUE_SIZE,
            was_cut_short: false,
            can_wait: false,
        }
    }

    pub fn memory(&self) -> &'a Arc<Memory> {
        self.memory
    }

    /// How many requests it can hold.
    pub fn size(&self) -> usize {
        self.queue.size().into()
    }

    /// The next request. After `None`, the device gets another turn when there is one.
    pub fn next(&mut self) -> Result<Option<Request<'a>>, Violation> {
        let ram = self.memory.ram();
        // A driver need not set up a queue that it has no use for.
        while self.budget > 0 && self.queue.ready() {
            if let Some(chain) = self.queue.iter(ram).map_err(|_| BAD_RING)?.next() {
                self.budget -= 1;
                self.backlog += self.waiting();
                return self.check(chain).map(Some);
            }
            // Check the queue again after enabling notifications: a request added just before raised none.
            if !self.queue.enable_notification(ram).map_err(|_| BAD_RING)? {
                break;
            }
            self.budget -= 1;
        }
        self.was_cut_short = self.budget == 0;
        Ok(None)
    }

    /// Returns the last request to the queue, untouched.
    pub fn put_back(&mut self) {
        self.queue.go_to_previous_position();
    }

    /// Passes over `count` requests that were put back in the last turn, if the queue is still there.
    pub fn take_again(&mut self, count: usize) -> bool {
        let count = u16::try_from(count).ok().filter(|_| self.queue.ready());
        let next = self.queue.next_avail().wrapping_add(count.unwrap_or(0));
        self.queue.set_next_avail(next);
        count.is_some()
    }

    /// Puts a request in the used ring.
    pub fn answer(&mut self, head: u16, written: usize) -> Result<(), Violation> {
        self.add_answer(head, written)?;
        self.publish()
    }

    /// An answer that the driver does not see until [`Ring::publish`].
    pub fn add_answer(&mut self, head: u16, written: usize) -> Result<(), Violation> {
        let index = self.queue.next_used();
        let at = self.queue.used_ring() + 4 + 8 * u64::from(index % self.queue.size());
        let entry = [head.into(), u32::try_from(written).unwrap_or(u32::MAX)];
        self.queue.set_next_used(index.wrapping_add(1));
        self.memory
            .ram()
            .write_obj(entry, GuestAddress(at))
            .map_err(|_| BAD_RING)
    }

    pub fn publish(&mut self) -> Result<(), Violation> {
        let at = GuestAddress(self.queue.used_ring() + 2);
        let stored = self
            .memory
            .ram()
            .store(self.queue.next_used(), at, Ordering::Release);
        stored.map_err(|_| BAD_RING)
    }

    /// For a queue that another process is to serve.
    pub fn state(&self) -> QueueState {
        self.queue.state()
    }

    /// That process has answered every request before `index`.
    pub fn skip_to(&mut self, index: u16) {
        self.queue.set_next_avail(index);
        self.queue.set_next_used(index);
        self.first_answer = index;
    }

    pub fn wants_another_turn(&self) -> bool {
        self.was_cut_short
    }

    /// The available index when the turn began. It serves only the metrics.
    pub fn offered(&self) -> u16 {
        self.offered
    }

    /// How many of the requests that were there when the turn began have not been taken.
    pub fn waiting(&self) -> usize {
        let waiting = usize::from(self.offered.wrapping_sub(self.queue.next_avail()));
        // The difference wraps once a request that came during the turn has been taken.
        if waiting <= self.size() { waiting } else { 0 }
    }

    /// The sum, over the requests that this turn has taken, of those that were waiting behind each.
    pub fn backlog(&self) -> usize {
        self.backlog
    }

    /// How many this turn has given.
    pub fn answers(&self) -> usize {
        self.queue
            .next_used()
            .wrapping_sub(self.first_answer)
            .into()
    }

    /// Ends the turn. Says whether the driver has asked to be interrupted for one of its answers.
    pub fn end_turn(&self) -> bool {
        let (queue, size) = (&self.queue, u64::from(self.queue.size()));
        if queue.ready() {
            self.memory
                .note_write(queue.used_ring(), 6 + 8 * self.size());
        }
        let answers = Wrapping(queue.next_used()) - Wrapping(self.first_answer);
        if answers.0 == 0 {
            return false;
        }
        // The driver enables interrupts and then reads the used ring, so the device does the reverse.
        fence(Ordering::SeqCst);
        let offset = if queue.event_idx_enabled() {
            4 + 2 * size
        } else {
            0
        };
        match self
            .memory
            .ram()
            .load(GuestAddress(queue.avail_ring() + offset), Ordering::Relaxed)
        {
            Ok(wanted) if queue.event_idx_enabled() => {
                Wrapping(wanted) - Wrapping(self.first_answer) < answers
            }
            Ok(flags) => u32::from(flags) & VRING_AVAIL_F_NO_INTERRUPT == 0,
            Err(_) => true,
        }
    }

    fn check(&self, chain: DescriptorChain<&'a GuestMemoryMmap>) -> Result<Request<'a>, Violation> {
        let mut request = Request {
            head: chain.head_index(),
            from_driver: Buffers::default(),
            to_driver: Buffers::default(),
        };
        // The iterator just stops at a loop or a bad index, so the last link must say it is last.
        let mut is_whole = false;
        for descriptor in chain.take(MAX_PIECES) {
            is_whole = !descriptor.has_next();
            let buffers = match descriptor.is_write_only() {
                true => &mut request.to_driver,
                false if request.to_driver.is_empty() => &mut request.from_driver,
                false => return Err(Violation("a readable buffer follows a writable one")),
            };
            if descriptor.len() > 0 {
                let (start, length) = (descriptor.addr(), descriptor.len() as usize);
                let piece = self.memory.slice(start.0, length);
                buffers.push(piece.ok_or(Violation("a buffer lies outside RAM"))?);
                if descriptor.is_write_only() {
                    self.memory.note_write(start.0, length);
                }
            }
        }
        if is_whole {
            Ok(request)
        } else {
            Err(Violation(
                "a descriptor chain loops, is too long or leaves its table",
            ))
        }
    }
}
