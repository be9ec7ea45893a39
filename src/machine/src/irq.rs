//! Interrupt lines.

use std::convert::Infallible;
use std::sync::Arc;

use kvm_ioctls::VmFd;

/// A line to the guest's interrupt controller.
pub(crate) enum Line {
    /// Unlike an irqfd, this costs nothing to set up and leaves no interrupt in flight.
    Pin(Arc<VmFd>, u8),
    /// Counts its rising edges.
    #[cfg(any(test, feature = "fuzzing"))]
    Counted(Arc<std::sync::atomic::AtomicUsize>),
}

impl Line {
    /// For a level-triggered line.
    pub fn set(&self, level: bool) {
        match self {
            // KVM refuses only where there is no interrupt controller.
            Self::Pin(vm, pin) => _ = vm.set_irq_line((*pin).into(), level),
            #[cfg(any(test, feature = "fuzzing"))]
            Self::Counted(edges) => {
                edges.fetch_add(level.into(), std::sync::atomic::Ordering::SeqCst);
            }
        }
    }

    /// For an edge-triggered one.
    pub fn pulse(&self) {
        self.set(true);
        self.set(false);
    }
}

impl vm_superio::Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.pulse();
        Ok(())
    }
}
