//! Interrupt lines.

use std::convert::Infallible;
use std::sync::Arc;

use kvm_ioctls::VmFd;

pub(crate) const IO_APIC_PINS: u8 = 24;

/// A line to the guest.
pub(crate) struct Line(Box<dyn Fn(bool) + Send + Sync>);

impl Line {
    /// Unlike an irqfd, this costs nothing to set up and leaves no interrupt in flight.
    pub fn to_pin(vm: &Arc<VmFd>, pin: u8) -> Self {
        let vm = vm.clone();
        Self::new(move |level| {
            // KVM refuses only where there is no interrupt controller.
            let _ = vm.set_irq_line(pin.into(), level);
        })
    }

    pub fn new(set: impl Fn(bool) + Send + Sync + 'static) -> Self {
        Self(Box::new(set))
    }

    /// For a level-triggered line.
    pub fn set(&self, level: bool) {
        (self.0)(level);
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
