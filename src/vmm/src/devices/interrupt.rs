//! Interrupt lines.

use std::convert::Infallible;
use std::sync::Arc;

use kvm_ioctls::VmFd;

pub(crate) const IO_APIC_PINS: u8 = 24;

/// An edge-triggered line to the guest.
pub(crate) struct Line(Box<dyn Fn() + Send + Sync>);

impl Line {
    /// Unlike an irqfd, this costs nothing to set up and leaves no interrupt in flight.
    pub fn to_pin(vm: &Arc<VmFd>, pin: u8) -> Self {
        let vm = vm.clone();
        Self::new(move || {
            for level in [true, false] {
                // KVM refuses only where there is no interrupt controller.
                let _ = vm.set_irq_line(pin.into(), level);
            }
        })
    }

    pub fn new(pulse: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Box::new(pulse))
    }

    pub fn pulse(&self) {
        (self.0)();
    }
}

impl vm_superio::Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.pulse();
        Ok(())
    }
}
