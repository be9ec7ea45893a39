//! A device's view of one virtqueue: checked requests in, answers out.

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap};

use super::Violation;
use super::buffers::{Buffers, MAX_PIECES};

pub(super) const QUEUE_SIZE: u16 = 256;
const BAD_RING: Violation = Violation("a queue's rings are inconsistent");

/// A descriptor chain that is whole, in order and in RAM.
pub(crate) struct Request<'a> {
    pub head: u16,
    pub from_driver: Buffers<'a>,
    pub to_driver: Buffers<'a>,
}

/// A queue for one turn of a device's work.
pub(crate) struct Ring<'a> {
    queue: &'a mut Queue,
    memory: &'a GuestMemoryMmap,
    /// A turn ends after a queue's worth of requests, so that a busy guest cannot keep the lock.
    budget: u16,
    has_answers: bool,
}

impl<'a> Ring<'a> {
    pub fn new(queue: &'a mut Queue, memory: &'a GuestMemoryMmap) -> Self {
        Self {
            queue,
            memory,
            budget: QUEUE_SIZE,
            has_answers: false,
        }
    }

    /// The next request. After `None`, the device gets another turn when there is one.
    pub fn next(&mut self) -> Result<Option<Request<'a>>, Violation> {
        while self.budget > 0 {
            if let Some(chain) = self.queue.iter(self.memory).map_err(|_| BAD_RING)?.next() {
                self.budget -= 1;
                return self.check(chain).map(Some);
            }
            // A request that came just before the doorbell was asked for rang none.
            if !self
                .queue
                .enable_notification(self.memory)
                .map_err(|_| BAD_RING)?
            {
                break;
            }
            self.budget -= 1;
        }
        Ok(None)
    }

    /// Returns the last request to the queue, untouched.
    pub fn put_back(&mut self) {
        self.queue.go_to_previous_position();
    }

    pub fn answer(&mut self, head: u16, written: usize) -> Result<(), Violation> {
        self.has_answers = true;
        self.queue
            .add_used(
                self.memory,
                head,
                u32::try_from(written).unwrap_or(u32::MAX),
            )
            .map_err(|_| BAD_RING)
    }

    pub fn wants_another_turn(&self) -> bool {
        self.budget == 0
    }

    pub fn wants_interrupt(&mut self) -> bool {
        self.has_answers && self.queue.needs_notification(self.memory).unwrap_or(true)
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
                let piece = self
                    .memory
                    .get_slice(descriptor.addr(), descriptor.len() as usize);
                buffers.push(piece.map_err(|_| Violation("a buffer lies outside RAM"))?);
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
