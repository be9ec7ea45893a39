//! The PCI root bridge, with a device for each slot, through which Linux's acpiphp adds and ejects.

use acpi_tables::aml::{
    AddressSpace, AddressSpaceCacheable, And, Device, EISAName, Field, FieldAccessType, FieldEntry,
    FieldLockRule, FieldUpdateRule, IO, If, Local, Method, MethodCall, Name, Notify, OpRegion,
    OpRegionSpace, Path, ResourceTemplate, Store, ZERO,
};

use super::encode;
use super::events::Code;
use crate::arch::memory_map::PCI_WINDOW;
use crate::pci::{CONFIG_PORT, HOT_PLUG_PORT, HOT_PLUG_PORTS, PciSlot};
use crate::to_u32;

const DEVICE_CHECK: u8 = 1;
const EJECT_REQUEST: u8 = 3;

pub(super) fn on_event() -> Vec<u8> {
    encode(&MethodCall::new("\\_SB_.PCI0.SCAN".into(), Vec::new()))
}

pub(super) fn root_bridge() -> Vec<u8> {
    let [first, last] = [PCI_WINDOW.start.0, PCI_WINDOW.end.0 - 1].map(to_u32);
    let window =
        AddressSpace::new_memory(AddressSpaceCacheable::NotCacheable, true, first, last, None);
    let (buses, ports) = (
        AddressSpace::new_bus_number(0_u16, 0),
        IO::new(CONFIG_PORT, CONFIG_PORT, 1, 8),
    );
    let registers = [*b"INSD", *b"TOEJ", *b"EJCT"].map(|name| FieldEntry::Named(name, 32));
    encode(&Device::new(
        "\\_SB_.PCI0".into(),
        vec![
            &Name::new("_HID".into(), &EISAName::new("PNP0A03")),
            &Name::new("_UID".into(), &ZERO),
            &Name::new(
                "_CRS".into(),
                &ResourceTemplate::new(vec![&buses, &ports, &window]),
            ),
            &OpRegion::new(
                "PLUG".into(),
                OpRegionSpace::SystemIO,
                &HOT_PLUG_PORT,
                &HOT_PLUG_PORTS,
            ),
            &Field::new(
                "PLUG".into(),
                FieldAccessType::DWord,
                FieldLockRule::NoLock,
                FieldUpdateRule::WriteAsZeroes,
                registers.into(),
            ),
            &Code(PciSlot::all().flat_map(slot_device).collect()),
            &Code(scan()),
        ],
    ))
}

fn name_of(slot: PciSlot) -> Path {
    Path::new(&format!("SL{:02}", slot.number()))
}

fn slot_device(slot: PciSlot) -> Vec<u8> {
    encode(&Device::new(
        name_of(slot),
        vec![
            &Name::new("_ADR".into(), &(u32::from(slot.number()) << 16)),
            &Name::new("_SUN".into(), &slot.number()),
            &Method::new(
                "_EJ0".into(),
                1,
                false,
                vec![&Store::new(&Path::new("EJCT"), &slot.bit())],
            ),
        ],
    ))
}

/// A slot may have been emptied and filled again. So insertions are read first and announced last,
/// and no eject request can reach the device that came after it.
fn scan() -> Vec<u8> {
    let (inserted, to_eject) = (Local(0), Local(1));
    let notices = PciSlot::all().flat_map(|slot| {
        [(&to_eject, EJECT_REQUEST), (&inserted, DEVICE_CHECK)].map(|(slots, value)| {
            encode(&If::new(
                &And::new(&ZERO, slots, &slot.bit()),
                vec![&Notify::new(&name_of(slot), &value)],
            ))
        })
    });
    encode(&Method::new(
        "SCAN".into(),
        0,
        true,
        vec![
            &Store::new(&inserted, &Path::new("INSD")),
            &Store::new(&to_eject, &Path::new("TOEJ")),
            &Code(notices.flatten().collect()),
        ],
    ))
}
