//! ACPI's PM1 and sleep registers: just enough to turn the power off.

use crate::Exit;

pub(crate) const STATUS_PORT: u16 = 0x600;
const ENABLE_PORT: u16 = 0x602;
pub(crate) const CONTROL_PORT: u16 = 0x604;
/// The sleep registers of hardware-reduced ACPI have the bits of the upper bytes of those.
pub(crate) const SLEEP_STATUS_PORT: u16 = STATUS_PORT + 1;
pub(crate) const SLEEP_CONTROL_PORT: u16 = CONTROL_PORT + 1;
/// The sleep type of S5.
pub(crate) const SOFT_OFF: u8 = 5;

const IN_ACPI_MODE: u16 = 1;
const SLEEP_TYPE_SHIFT: u16 = 10;
const SLEEP: u16 = 1 << 13;

#[derive(Default)]
pub(crate) struct PowerControl {
    pub enabled_events: u16,
}

impl PowerControl {
    pub fn read(&self, port: u16) -> u16 {
        match port {
            ENABLE_PORT => self.enabled_events,
            CONTROL_PORT => IN_ACPI_MODE,
            _ => 0,
        }
    }

    pub fn write(&mut self, port: u16, value: u16) -> Option<Exit> {
        if port == ENABLE_PORT {
            self.enabled_events = value;
        }
        (port == CONTROL_PORT
            && value & SLEEP != 0
            && (value >> SLEEP_TYPE_SHIFT) & 7 == u16::from(SOFT_OFF))
        .then_some(Exit::PowerOff)
    }
}
