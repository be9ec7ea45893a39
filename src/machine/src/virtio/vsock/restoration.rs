//! Telling a restored guest that its connections are gone.
//!
//! Linux takes that event and packets in separate workers, so a call that came too soon could be
//! accepted and then dropped with the old ones. Nothing is sent until the event's buffer is back.

use std::time::{Duration, Instant};

use super::connection::PATIENCE;
use crate::virtio::Violation;
use crate::virtio::ring::Ring;

const TRANSPORT_RESET: [u8; 4] = [0; 4];
/// How long a driver may keep the event. A guest whose pages come from a slow server needs many seconds.
const EVENT_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Restoration {
    /// Once the event is out: how many buffers the queue had left.
    buffers_left: Option<usize>,
    /// For a driver that has no buffer for events, or gives none back.
    give_up: Option<Instant>,
}

impl Restoration {
    /// Returns itself for as long as packets must wait.
    pub fn advance(mut self, events: &mut Ring) -> Result<Option<Self>, Violation> {
        if self.buffers_left.is_none()
            && let Some(mut request) = events.next()?
        {
            request
                .to_driver
                .copy_from(&TRANSPORT_RESET)
                .ok_or(Violation("an event's buffer is too small"))?;
            self.buffers_left = Some(count_buffers(events)?);
            events.answer(request.head, TRANSPORT_RESET.len())?;
            self.give_up = Some(Instant::now() + EVENT_PATIENCE);
        }
        let buffers = count_buffers(events)?;
        let is_back = self.buffers_left.is_some_and(|left| buffers > left);
        let is_late = *self
            .give_up
            .get_or_insert_with(|| Instant::now() + PATIENCE)
            <= Instant::now();
        Ok((!is_back && !is_late).then_some(self))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.give_up
    }
}

/// Going to the end of the queue also enables the notification for its next buffer.
fn count_buffers(ring: &mut Ring) -> Result<usize, Violation> {
    let mut count = 0;
    while ring.next()?.is_some() {
        count += 1;
    }
    (0..count).for_each(|_| ring.put_back());
    Ok(count)
}
