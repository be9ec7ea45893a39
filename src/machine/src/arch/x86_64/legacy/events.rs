//! ACPI's general-purpose events. One stays pending until the guest takes it, and their line works
//! without an APIC.

use crate::irq::Line;
use crate::snapshot::schema::x86_64 as schema;

pub(crate) const STATUS_PORT: u16 = 0x608;
pub(crate) const ENABLE_PORT: u16 = 0x609;
/// ACPI's line. It takes that of the absent second serial port.
pub(crate) const IRQ: u8 = 3;

/// The DSDT handles event N in `_E0N`, or under hardware-reduced ACPI in an event device.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    NewGeneration = 0,
    PciSlots = 1,
}

impl Event {
    pub fn bit(self) -> u8 {
        1 << self as u8
    }
}

pub(crate) struct Events {
    status: u8,
    enabled: u8,
    line: Line,
}

impl Events {
    pub fn new(line: Line, saved: Option<&schema::Generation>) -> Self {
        let (status, enabled) = saved.map_or((0, 0), |it| (it.status, it.enabled));
        Self {
            status,
            enabled,
            line,
        }
    }

    pub fn raise(&mut self, event: Event) {
        self.status |= event.bit();
        self.drive_line();
    }

    pub fn save(&self) -> schema::Generation {
        schema::Generation {
            status: self.status,
            enabled: self.enabled,
        }
    }

    pub fn read(&self, port: u16) -> u8 {
        if port == STATUS_PORT {
            self.status
        } else {
            self.enabled
        }
    }

    pub fn write(&mut self, port: u16, value: u8) {
        if port == STATUS_PORT {
            self.status &= !value;
        } else {
            self.enabled = value;
        }
        self.drive_line();
    }

    fn drive_line(&self) {
        self.line.set(self.status & self.enabled != 0);
    }
}
