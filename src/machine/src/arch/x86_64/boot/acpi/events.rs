//! The devices that tell a guest that it is a clone, and the code that runs at each ACPI event.

use acpi_tables::aml::{
    And, Device, Field, FieldAccessType, FieldEntry, FieldLockRule, FieldUpdateRule, If, Interrupt,
    Local, Memory32Fixed, Method, Name, Notify, OpRegion, OpRegionSpace, Package, Path,
    ResourceTemplate, Store, ZERO,
};
use acpi_tables::{Aml, AmlSink};

use super::{Platform, encode, pci};
use crate::arch::legacy::events::{Event, IRQ, STATUS_PORT};
use crate::arch::memory_map::{GENERATION_ID, PAGE, VMCLOCK};
use crate::to_u32;

const GENERATION_COUNTER: &str = "\\_SB_.VGEN";
const CLOCK: &str = "\\_SB_.VCLK";
const CHANGED: u8 = 0x80;

/// Code that is encoded already.
pub(super) struct Code(pub Vec<u8>);

impl Aml for Code {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        sink.vec(&self.0);
    }
}

pub(super) fn describe(platform: &Platform) -> Vec<u8> {
    let notify = |path| encode(&Notify::new(&Path::new(path), &CHANGED));
    let (mut devices, mut on_clone) = (generation_counter(), notify(GENERATION_COUNTER));
    if !platform.traits.lacks_vmclock {
        devices.extend(clock());
        on_clone.extend(notify(CLOCK));
    }
    let mut handlers = vec![(Event::NewGeneration, Code(on_clone))];
    handlers.extend(
        platform
            .has_pci
            .then(|| (Event::PciSlots, Code(pci::on_event()))),
    );
    if platform.is_reduced() {
        return [devices, event_device(&handlers)].concat();
    }
    for (event, handler) in &handlers {
        let path = format!("\\_GPE._E0{}", *event as u8);
        devices.extend(encode(&Method::new(
            path.as_str().into(),
            0,
            false,
            vec![handler],
        )));
    }
    devices
}

/// Linux looks for the first id or the second, depending on its version.
fn generation_counter() -> Vec<u8> {
    let (low, high) = (to_u32(GENERATION_ID.0), 0_u32);
    encode(&Device::new(
        GENERATION_COUNTER.into(),
        vec![
            &Name::new("_HID".into(), &"VMGENCTR"),
            &Name::new("_CID".into(), &"VM_Gen_Counter"),
            &Name::new("ADDR".into(), &Package::new(vec![&low, &high])),
        ],
    ))
}

fn clock() -> Vec<u8> {
    let page = Memory32Fixed::new(false, to_u32(VMCLOCK.0), to_u32(PAGE));
    encode(&Device::new(
        CLOCK.into(),
        vec![
            &Name::new("_HID".into(), &"AMZNC10C"),
            &Name::new("_CID".into(), &"VMCLOCK"),
            &Name::new("_CRS".into(), &ResourceTemplate::new(vec![&page])),
        ],
    ))
}

/// Takes the general-purpose events through the same two registers, so a snapshot is the same either way.
fn event_device(handlers: &[(Event, Code)]) -> Vec<u8> {
    let (status, enable, pending) = (Path::new("STS_"), Path::new("EN__"), Local(0));
    let level = Interrupt::new(true, false, false, false, IRQ.into());
    let fields = [*b"STS_", *b"EN__"].map(|name| FieldEntry::Named(name, 8));
    let all = handlers.iter().fold(0, |all, (event, _)| all | event.bit());
    let dispatch = handlers.iter().flat_map(|(event, handler)| {
        encode(&If::new(
            &And::new(&ZERO, &pending, &event.bit()),
            vec![handler],
        ))
    });
    encode(&Device::new(
        "\\_SB_.GED0".into(),
        vec![
            &Name::new("_HID".into(), &"ACPI0013"),
            &Name::new("_CRS".into(), &ResourceTemplate::new(vec![&level])),
            &OpRegion::new("REGS".into(), OpRegionSpace::SystemIO, &STATUS_PORT, &2_u8),
            &Field::new(
                "REGS".into(),
                FieldAccessType::Byte,
                FieldLockRule::NoLock,
                FieldUpdateRule::WriteAsZeroes,
                fields.into(),
            ),
            &Method::new("_INI".into(), 0, false, vec![&Store::new(&enable, &all)]),
            &Method::new(
                "_EVT".into(),
                1,
                false,
                vec![
                    &Store::new(&pending, &status),
                    &Store::new(&status, &pending),
                    &Code(dispatch.collect()),
                ],
            ),
        ],
    ))
}
