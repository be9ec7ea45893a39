//! The slots of the bus, and the registers through which the guest's ACPI code follows their changes.

use crate::snapshot::schema::pci as schema;

/// Three dwords with a bit for each slot: insertions and eject requests, which a read clears, and ejections.
pub(crate) const HOT_PLUG_PORT: u16 = 0x610;
pub(crate) const HOT_PLUG_PORTS: u8 = 12;
const INSERTED: u64 = 0;
const TO_EJECT: u64 = 4;
const EJECT: u64 = 8;

/// A device number on the bus. The host bridge has 0.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct PciSlot(u8);

impl PciSlot {
    pub const COUNT: u8 = 31;

    pub fn new(number: u8) -> Option<Self> {
        (1..=Self::COUNT).contains(&number).then_some(Self(number))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (1..=Self::COUNT).map(Self)
    }

    pub fn number(self) -> u8 {
        self.0
    }

    pub fn bit(self) -> u32 {
        1 << self.0
    }
}

/// Each field has a bit for each slot.
#[derive(Default)]
pub(crate) struct HotPlug {
    inserted: u32,
    to_eject: u32,
    /// The host wants these back.
    wanted: u32,
    /// Those of them that the guest has ejected. It cannot find them again.
    ejected: u32,
}

impl HotPlug {
    pub fn announce(&mut self, slot: PciSlot) {
        self.inserted |= slot.bit();
    }

    pub fn ask_back(&mut self, slot: PciSlot) {
        self.inserted &= !slot.bit();
        self.to_eject |= slot.bit();
        self.wanted |= slot.bit();
    }

    pub fn is_ejected(&self, slot: PciSlot) -> bool {
        self.hides(slot.0)
    }

    pub(super) fn hides(&self, slot: u8) -> bool {
        self.ejected >> slot & 1 != 0
    }

    /// A guest that has not ejected the device is still to forget it.
    pub(super) fn note_removal(&mut self, slot: PciSlot) {
        if !self.is_ejected(slot) {
            self.ask_back(slot);
        }
        self.wanted &= !slot.bit();
        self.ejected &= !slot.bit();
    }

    pub(super) fn read(&mut self, offset: u64) -> u32 {
        match offset {
            INSERTED => std::mem::take(&mut self.inserted),
            TO_EJECT => std::mem::take(&mut self.to_eject),
            _ => 0,
        }
    }

    pub(super) fn write(&mut self, offset: u64, slots: u32) {
        if offset == EJECT {
            self.ejected |= slots & self.wanted;
        }
    }

    pub(super) fn save(&self, config_address: u32) -> schema::Bus {
        schema::Bus {
            config_address,
            inserted: self.inserted,
            to_eject: self.to_eject,
            wanted: self.wanted,
            ejected: self.ejected,
        }
    }

    pub(super) fn restore(saved: &schema::Bus) -> Self {
        Self {
            inserted: saved.inserted,
            to_eject: saved.to_eject,
            wanted: saved.wanted,
            ejected: saved.ejected,
        }
    }
}
