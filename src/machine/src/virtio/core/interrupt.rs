//! How a device interrupts its driver, on any transport.

pub(crate) trait Interrupt: Send + Sync {
    /// Sends a used buffer notification for each queue whose bit is set.
    fn signal_queues(&self, queues: u32);

    /// Whether all queues have the same interrupt.
    fn is_shared(&self) -> bool;

    /// Sends a configuration change notification.
    fn signal_config(&self);

    /// Forgets the notifications that the driver has not acknowledged.
    fn reset(&self);
}
