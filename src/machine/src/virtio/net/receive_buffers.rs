//! The guest's receive buffers, gathered so that a frame can be read straight into them.

use std::collections::VecDeque;

use super::{HEADER_SIZE, LARGEST_FRAME};
use crate::virtio::Violation;
use crate::virtio::buffers::Buffers;
use crate::virtio::ring::Ring;

/// Where the header says how many buffers its frame takes.
const BUFFER_COUNT: usize = 10;

/// The buffers at the front of the queue, as they were checked. Room for one frame can take dozens,
/// which would be dear to check again in every turn. A snapshot needs none of this.
#[derive(Default)]
pub(super) struct Checked {
    buffers: VecDeque<Buffer>,
    /// The address and length of each piece of those.
    pieces: VecDeque<(u64, usize)>,
    capacity: usize,
}

struct Buffer {
    head: u16,
    length: usize,
    pieces: usize,
}

/// Those that no frame has used go back to the queue when this is dropped.
pub(super) struct ReceiveBuffers<'r, 'a> {
    ring: &'r mut Ring<'a>,
    /// Whether a frame may go on in further buffers.
    can_merge: bool,
    held: &'r mut Checked,
}

impl<'r, 'a> ReceiveBuffers<'r, 'a> {
    pub fn new(ring: &'r mut Ring<'a>, held: &'r mut Checked, can_merge: bool) -> Self {
        if !ring.take_again(held.buffers.len()) {
            *held = Checked::default();
        }
        Self {
            ring,
            can_merge,
            held,
        }
    }

    /// Room for any frame that the guest can take, or nothing until it offers more.
    pub fn room(&mut self) -> Result<Option<Buffers<'a>>, Violation> {
        let most = if self.can_merge { self.ring.size() } else { 1 };
        while self.held.capacity < LARGEST_FRAME && self.held.buffers.len() < most {
            let Some(request) = self.ring.next()? else {
                return Ok(None);
            };
            let (length, held) = (request.to_driver.len(), &mut *self.held);
            let before = held.pieces.len();
            held.pieces
                .extend(request.to_driver.guest_ranges(self.ring.memory()));
            held.capacity += length;
            held.buffers.push_back(Buffer {
                head: request.head,
                length,
                pieces: held.pieces.len() - before,
            });
            if length < HEADER_SIZE {
                return Err(Violation("a receive buffer has no room for a header"));
            }
        }
        Ok(Some(self.front(self.held.pieces.len())))
    }

    fn front(&self, pieces: usize) -> Buffers<'a> {
        Buffers::at(self.ring.memory(), self.held.pieces.range(..pieces))
    }

    /// Hands over the frame of `length` bytes, header and all, that was put in the room.
    pub fn deliver(&mut self, mut length: usize) -> Result<(), Violation> {
        let mut header = self.front(self.held.buffers.front().map_or(0, |it| it.pieces));
        let mut count = 0_u16;
        while length > 0
            && let Some(buffer) = self.held.buffers.pop_front()
        {
            // A snapshot may have come since the check noted this.
            for (start, length) in self.held.pieces.drain(..buffer.pieces) {
                self.ring.memory().note_write(start, length);
            }
            let used = length.min(buffer.length);
            self.held.capacity -= buffer.length;
            self.ring.add_answer(buffer.head, used)?;
            (length, count) = (length - used, count + 1);
        }
        header.skip(BUFFER_COUNT);
        header.copy_from(&count.to_le_bytes());
        // The driver takes it for an error if it sees only some of a frame's buffers.
        self.ring.publish()
    }
}

impl Drop for ReceiveBuffers<'_, '_> {
    fn drop(&mut self) {
        self.held.buffers.iter().for_each(|_| self.ring.put_back());
    }
}
