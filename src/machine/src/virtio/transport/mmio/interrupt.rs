//! One interrupt line for all queues, and the interrupt status register that says why it was raised.

use std::sync::{Arc, Mutex};

use jumpjack_error::Result;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};

use crate::irq::Line;
use crate::virtio::core::Interrupt;
use crate::{Wakeup, lock};

/// It has a lock of its own, so that the guest's interrupt handler never waits for the device.
pub(super) struct MmioInterrupt {
    line: Line,
    state: Mutex<State>,
    /// KVM writes to this when the driver acknowledges a used buffer, which saves an exit to the
    /// monitor on every interrupt. It takes effect before the status is next used.
    acknowledged: Arc<Wakeup>,
}

#[derive(Default)]
struct State {
    status: u32,
    /// Each with the number of its queue.
    irqfds: Vec<(usize, Arc<Wakeup>)>,
}

impl MmioInterrupt {
    pub fn new(line: Line, acknowledged: Arc<Wakeup>) -> Self {
        Self {
            line,
            state: Mutex::default(),
            acknowledged,
        }
    }

    pub fn status(&self) -> u32 {
        self.update(|status| status)
    }

    /// Changes the status, and returns it as the driver would read it.
    pub fn update(&self, change: impl FnOnce(u32) -> u32) -> u32 {
        let mut state = lock(&self.state);
        if self.acknowledged.event().read().is_ok() {
            state.status &= !VIRTIO_MMIO_INT_VRING;
        }
        state.status = change(state.status);
        // The monitor does not see an irqfd fire, so any interrupt may be for a used buffer.
        match state.irqfds.is_empty() {
            true => state.status,
            false => state.status | VIRTIO_MMIO_INT_VRING,
        }
    }

    fn raise(&self, bit: u32) {
        self.update(|status| status | bit);
        self.line.pulse();
    }
}

impl Interrupt for MmioInterrupt {
    fn signal_queues(&self, _queues: u32) {
        self.raise(VIRTIO_MMIO_INT_VRING);
    }

    fn signal_config(&self) {
        self.raise(VIRTIO_MMIO_INT_CONFIG);
    }

    fn queue_eventfd(&self, queue: usize) -> Result<Arc<Wakeup>> {
        let irqfds = &mut lock(&self.state).irqfds;
        if let Some((_, eventfd)) = irqfds.iter().find(|(number, _)| *number == queue) {
            return Ok(eventfd.clone());
        }
        let eventfd = Arc::new(Wakeup::new()?);
        self.line.add_irqfd(&eventfd)?;
        irqfds.push((queue, eventfd.clone()));
        Ok(eventfd)
    }

    fn reset(&self) {
        self.update(|_| 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOTH: u32 = VIRTIO_MMIO_INT_VRING | VIRTIO_MMIO_INT_CONFIG;

    fn unconnected() -> MmioInterrupt {
        MmioInterrupt::new(
            Line::Counted(Arc::default()),
            Arc::new(Wakeup::new().unwrap()),
        )
    }

    #[test]
    fn an_acknowledgement_through_kvm_clears_only_what_came_before_it() {
        let interrupt = unconnected();
        interrupt.update(|_| BOTH);
        interrupt.acknowledged.wake();
        assert_eq!(interrupt.status(), VIRTIO_MMIO_INT_CONFIG);
        interrupt.acknowledged.wake();
        interrupt.signal_queues(1);
        assert_eq!(interrupt.status(), BOTH);
    }

    #[test]
    fn each_queue_has_one_eventfd_and_the_driver_then_always_looks_for_used_buffers() {
        let interrupt = unconnected();
        assert_eq!(interrupt.status(), 0);
        let [first, second, again] = [0, 1, 0].map(|queue| interrupt.queue_eventfd(queue).unwrap());
        assert!(Arc::ptr_eq(&first, &again) && !Arc::ptr_eq(&first, &second));
        interrupt.acknowledged.wake();
        assert_eq!(interrupt.status(), VIRTIO_MMIO_INT_VRING);
    }
}
