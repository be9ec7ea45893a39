//! Interrupt lines.

use std::convert::Infallible;
use std::sync::Arc;

use jumpjack_error::Result;
use kvm_ioctls::VmFd;

use crate::Wakeup;
use crate::kvm::failed;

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

    /// Has KVM pulse the line at each write to `eventfd`.
    pub fn add_irqfd(&self, eventfd: &Wakeup) -> Result<()> {
        match self {
            Self::Pin(vm, pin) => (vm.register_irqfd(eventfd.event(), (*pin).into()))
                .map_err(failed("connect an interrupt")),
            #[cfg(any(test, feature = "fuzzing"))]
            Self::Counted(_) => Ok(()),
        }
    }
}

impl vm_superio::Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.pulse();
        Ok(())
    }
}
