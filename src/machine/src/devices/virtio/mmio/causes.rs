//! The register that tells the driver why it was interrupted.

use std::sync::{Arc, Mutex};

use jumpjack_error::Result;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_INT_VRING;

use crate::{Wakeup, lock};

/// It has a lock of its own, so that the guest's interrupt handler never waits for the host's I/O.
pub(crate) struct Causes {
    bits: Mutex<u32>,
    /// KVM wakes this when the driver acknowledges [`Causes::USUAL`], which saves an exit to the
    /// monitor on every interrupt. It takes effect before the bits are next used.
    pub usual_is_acknowledged: Arc<Wakeup>,
}

impl Causes {
    pub const USUAL: u32 = VIRTIO_MMIO_INT_VRING;

    pub fn new() -> Result<Self> {
        Ok(Self {
            bits: Mutex::new(0),
            usual_is_acknowledged: Arc::new(Wakeup::new()?),
        })
    }

    pub(super) fn get(&self) -> u32 {
        self.change(|bits| bits)
    }

    /// Returns the new bits.
    pub(super) fn change(&self, change: impl FnOnce(u32) -> u32) -> u32 {
        let mut bits = lock(&self.bits);
        if self.usual_is_acknowledged.event().read().is_ok() {
            *bits &= !Self::USUAL;
        }
        *bits = change(*bits);
        *bits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_acknowledgement_through_kvm_clears_only_what_came_before_it() {
        let causes = Causes::new().unwrap();
        causes.change(|_| Causes::USUAL | 2);
        causes.usual_is_acknowledged.wake();
        assert_eq!(causes.get(), 2);
        causes.usual_is_acknowledged.wake();
        causes.change(|bits| bits | Causes::USUAL);
        assert_eq!(causes.get(), Causes::USUAL | 2);
    }
}
