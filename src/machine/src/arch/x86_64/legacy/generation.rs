//! VMGenID, which tells a guest that it is a clone, and the ACPI event that announces it.
//!
//! A general-purpose event stays pending until the guest takes it, and its line works without an APIC.

use jumpjack_error::Result;

use crate::arch::memory_map::GENERATION_ID;
use crate::irq::Line;
use crate::memory::Memory;
use crate::random_bytes;
use crate::snapshot::schema::x86_64 as schema;

pub(crate) const STATUS_PORT: u16 = 0x608;
pub(crate) const ENABLE_PORT: u16 = 0x609;
/// ACPI's line. It takes that of the absent second serial port.
pub(crate) const IRQ: u8 = 3;
/// Event 0, which the DSDT handles in `_E00`, or under hardware-reduced ACPI in an event device.
const NEW_GENERATION: u8 = 1;

pub(crate) struct Generation {
    status: u8,
    enabled: u8,
    line: Line,
}

impl Generation {
    /// Gives the guest a new id. One that has `saved` state had another before, and is told.
    pub fn begin(line: Line, memory: &Memory, saved: Option<&schema::Generation>) -> Result<Self> {
        memory.write(GENERATION_ID, &random_bytes::<16>()?);
        let (status, enabled) = saved.map_or((0, 0), |it| (it.status | NEW_GENERATION, it.enabled));
        let generation = Self {
            status,
            enabled,
            line,
        };
        if saved.is_some() {
            generation.drive_line();
        }
        Ok(generation)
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
