//! The devices, and the bus that leads a vCPU to them.
//!
//! Each keeps what the guest can see in a plain `State`, apart from its files and threads. Those are
//! part of the snapshot format.

mod boot_timer;
mod bus;
pub(crate) mod console;
pub(crate) mod generation;
pub(crate) mod i8042;
pub(crate) mod interrupt;
pub(crate) mod power;
pub(crate) mod pvpanic;
pub(crate) mod serial;
mod slots;
pub(crate) mod virtio;
pub(crate) mod wakeup;

pub(crate) use boot_timer::BootTimer;
pub(crate) use bus::{Bus, BusState};
pub(crate) use interrupt::IO_APIC_PINS;
pub(crate) use slots::{Doorbell, VirtioDevices, VirtioSlot};

/// Lets a kind of message that the guest can cause into the log only a few times.
#[derive(Debug, Default)]
pub(crate) struct LogBudget(u8);

impl LogBudget {
    const MESSAGES: u8 = 10;

    pub fn allows(&mut self) -> bool {
        self.0 = self.0.saturating_add(1);
        self.0 <= Self::MESSAGES
    }
}
