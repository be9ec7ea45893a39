//! The guest's receive buffers, gathered so that a frame can be read straight into them.

use std::collections::VecDeque;

use super::{HEADER_SIZE, LARGEST_FRAME};
use crate::Buffers;
use crate::devices::virtio::Violation;
use crate::devices::virtio::ring::{Request, Ring};

/// Where the header says how many buffers its frame takes.
const BUFFER_COUNT: usize = 10;

/// Those that no frame has used go back to the queue when this is dropped.
pub(super) struct ReceiveBuffers<'r, 'a> {
    ring: &'r mut Ring<'a>,
    /// Whether a frame may go on in further buffers.
    can_merge: bool,
    held: VecDeque<Request<'a>>,
    capacity: usize,
}

impl<'r, 'a> ReceiveBuffers<'r, 'a> {
    pub fn new(ring: &'r mut Ring<'a>, can_merge: bool) -> Self {
        Self {
            ring,
            can_merge,
            held: VecDeque::new(),
            capacity: 0,
        }
    }

    /// Room for any frame that the guest can take, or nothing until it offers more.
    pub fn room(&mut self) -> Result<Option<Buffers<'a>>, Violation> {
        let most = if self.can_merge { self.ring.size() } else { 1 };
        while self.capacity < LARGEST_FRAME && self.held.len() < most {
            let Some(request) = self.ring.next()? else {
                return Ok(None);
            };
            let length = request.to_driver.len();
            self.capacity += length;
            self.held.push_back(request);
            if length < HEADER_SIZE {
                return Err(Violation("a receive buffer has no room for a header"));
            }
        }
        let mut room = Buffers::default();
        self.held
            .iter()
            .for_each(|request| room.extend(&request.to_driver));
        Ok(Some(room))
    }

    /// Hands over the frame of `length` bytes, header and all, that was put in the room.
    pub fn deliver(&mut self, mut length: usize) -> Result<(), Violation> {
        let (mut first, mut count) = (None, 0_u16);
        while length > 0
            && let Some(request) = self.held.pop_front()
        {
            let used = length.min(request.to_driver.len());
            self.ring.add_answer(request.head, used)?;
            self.capacity -= request.to_driver.len();
            (length, count) = (length - used, count + 1);
            first.get_or_insert(request.to_driver);
        }
        if let Some(mut header) = first {
            header.skip(BUFFER_COUNT);
            header.copy_from(&count.to_le_bytes());
        }
        // The driver takes it for an error if it sees only some of a frame's buffers.
        self.ring.publish()
    }
}

impl Drop for ReceiveBuffers<'_, '_> {
    fn drop(&mut self) {
        self.held.iter().for_each(|_| self.ring.put_back());
    }
}
