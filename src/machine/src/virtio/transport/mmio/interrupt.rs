//! One interrupt line for all queues, and the interrupt status register that says why it was raised.

use std::sync::Mutex;

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};

use crate::irq::Line;
use crate::virtio::core::Interrupt;
use crate::{Wakeup, lock};

/// It has a lock of its own, so that the guest's interrupt handler never waits for the device.
pub(super) struct MmioInterrupt {
    line: Line,
    status: Mutex<u32>,
    /// KVM writes to this when the driver acknowledges a used buffer, which saves an exit to the
    /// monitor on every interrupt. It takes effect before the status is next used.
    pub acknowledged: Wakeup,
}

impl MmioInterrupt {
    pub fn new(line: Line, acknowledged: Wakeup) -> Self {
        Self {
            line,
            status: Mutex::default(),
            acknowledged,
        }
    }

    pub fn status(&self) -> u32 {
        self.update(|status| status)
    }

    /// Changes the status, and returns the new one.
    pub fn update(&self, change: impl FnOnce(u32) -> u32) -> u32 {
        let mut status = lock(&self.status);
        if self.acknowledged.event().read().is_ok() {
            *status &= !VIRTIO_MMIO_INT_VRING;
        }
        *status = change(*status);
        *status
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

    fn is_shared(&self) -> bool {
        true
    }

    fn signal_config(&self) {
        self.raise(VIRTIO_MMIO_INT_CONFIG);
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
        MmioInterrupt::new(Line::Counted(Default::default()), Wakeup::new().unwrap())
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
}
