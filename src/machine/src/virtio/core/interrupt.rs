//! How a device interrupts its driver, on any transport.

use std::sync::Arc;

use jumpjack_error::Result;

use crate::Wakeup;

pub(crate) trait Interrupt: Send + Sync {
    /// Sends a used buffer notification for each queue whose bit is set.
    fn signal_queues(&self, queues: u32);

    /// Sends a configuration change notification.
    fn signal_config(&self);

    /// The eventfd of a queue. Each write to it sends a used buffer notification, without the monitor.
    /// It is made at the first call, so devices that the monitor serves itself pay nothing for it.
    #[cfg_attr(
        not(test),
        expect(dead_code, reason = "no other process serves a queue")
    )]
    fn queue_eventfd(&self, queue: usize) -> Result<Arc<Wakeup>>;

    /// Forgets the notifications that the driver has not acknowledged.
    fn reset(&self);
}
