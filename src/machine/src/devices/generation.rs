//! VMGenID, which tells a guest that it is a clone, and the ACPI event that announces it.
//!
//! A general-purpose event stays pending until the guest takes it, and its line works without an APIC.

use jumpjack_error::Result;
use serde::{Deserialize, Serialize};

use super::interrupt::Line;
use crate::memory::Memory;
use crate::memory_map::GENERATION_ID;
use crate::random_bytes;

pub(crate) const STATUS_PORT: u16 = 0x608;
pub(crate) const ENABLE_PORT: u16 = 0x609;
/// ACPI's line. It takes that of the absent second serial port.
pub(crate) const IRQ: u8 = 3;
/// Event 0, which the DSDT handles in `_E00`.
const NEW_GENERATION: u8 = 1;

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct State {
    status: u8,
    enabled: u8,
}

pub(crate) struct Generation {
    pub state: State,
    line: Line,
}

impl Generation {
    /// Gives the guest a new id. One that has `saved` state had another before, and is told.
    pub fn begin(line: Line, memory: &Memory, saved: Option<State>) -> Result<Self> {
        memory.write(GENERATION_ID, &random_bytes::<16>()?);
        let mut generation = Self {
            state: saved.unwrap_or_default(),
            line,
        };
        if saved.is_some() {
            generation.state.status |= NEW_GENERATION;
            generation.drive_line();
        }
        Ok(generation)
    }

    pub fn read(&self, port: u16) -> u8 {
        if port == STATUS_PORT {
            self.state.status
        } else {
            self.state.enabled
        }
    }

    pub fn write(&mut self, port: u16, value: u8) {
        if port == STATUS_PORT {
            self.state.status &= !value;
        } else {
            self.state.enabled = value;
        }
        self.drive_line();
    }

    fn drive_line(&self) {
        self.line.set(self.state.status & self.state.enabled != 0);
    }
}
