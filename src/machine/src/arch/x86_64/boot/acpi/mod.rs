//! The ACPI tables.
//!
//! They describe a hardware-reduced machine only to a kernel that is known to take one, which saves its
//! boot 400 exits. Linux sets up no ISA interrupts on such a machine, so a kernel with ACPI but without
//! PCI, whose interpreter never starts, would lose its console and the devices on its command line.

mod events;
mod pci;

use acpi_tables::Aml;
use acpi_tables::aml::{
    Device, EISAName, IO, Interrupt, Memory32Fixed, Name, Package, ResourceTemplate,
};
use acpi_tables::facs::FACS;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use super::Platform;
use crate::arch::legacy::{events as gpe, i8042, power, pvpanic, serial};
use crate::arch::memory_map::{ACPI_TABLES, IO_APIC, LOCAL_APIC, PAGE};
use crate::memory::FreshMemory;
use crate::{Topology, to_u32};

const OEM: [u8; 6] = *b"JMPJCK";
const OEM_TABLE: [u8; 8] = *b"JUMPJACK";
/// What the FACS needs; the other tables do not mind.
const ALIGNMENT: u64 = 64;

const HAS_8042: u16 = 1 << 1;
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

impl Platform {
    fn is_reduced(&self) -> bool {
        let traits = self.traits;
        traits.takes_reduced_acpi && traits.finds_devices_by_acpi && traits.can_do_without_pit
    }
}

pub(super) fn write(platform: &Platform, memory: &mut FreshMemory) {
    let mut next = ACPI_TABLES + ALIGNMENT;
    let mut place = |table: &dyn Aml| {
        let (at, bytes) = (next, encode(table));
        memory.write(at, &bytes);
        next = (at + bytes.len() as u64).align_up(ALIGNMENT);
        at.0
    };
    let (dsdt, facs) = (place(&dsdt(platform)), place(&FACS::new()));
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt, facs, platform.is_reduced())));
    xsdt.add_entry(place(&madt(platform.topology)));
    let rsdp = Rsdp::new(OEM, place(&xsdt));
    memory.write(ACPI_TABLES, &encode(&rsdp));
}

fn encode(item: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    item.to_aml_bytes(&mut bytes);
    bytes
}

fn fadt(dsdt: u64, facs: u64, is_reduced: bool) -> impl Aml {
    // The two button flags say that there are no fixed buttons.
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, 1)
        .dsdt_64(dsdt)
        .firmware_ctrl_64(facs)
        .flag(Flags::Wbinvd)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton)
        .flag(Flags::ResetRegSup);
    let byte_at = |port: u16| {
        GAS::new(
            AddressSpace::SystemIo,
            8,
            0,
            AccessSize::ByteAccess,
            port.into(),
        )
    };
    if is_reduced {
        fadt = fadt.flag(Flags::HwReducedAcpi);
        fadt.sleep_status_reg = byte_at(power::SLEEP_STATUS_PORT);
        fadt.sleep_control_reg = byte_at(power::SLEEP_CONTROL_PORT);
    } else {
        fadt.sci_int = u16::from(gpe::IRQ).into();
        (fadt.gpe0_blk, fadt.gpe0_blk_len) = (u32::from(gpe::STATUS_PORT).into(), 2);
        (fadt.pm1a_evt_blk, fadt.pm1_evt_len) = (u32::from(power::STATUS_PORT).into(), 4);
        (fadt.pm1a_cnt_blk, fadt.pm1_cnt_len) = (u32::from(power::CONTROL_PORT).into(), 2);
    }
    fadt.reset_reg = byte_at(i8042::COMMAND_PORT);
    fadt.reset_value = i8042::RESET;
    fadt.iapc_boot_arch = (HAS_8042 | NO_VGA | NO_CMOS_CLOCK).into();
    fadt.finalize()
}

fn madt(topology: Topology) -> impl Aml {
    let mut madt = MADT::new(
        OEM,
        OEM_TABLE,
        1,
        LocalInterruptController::Address(LOCAL_APIC),
    );
    for id in 0..topology.vcpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, IO_APIC, 0));
    madt
}

fn dsdt(platform: &Platform) -> impl Aml {
    let ports = |first: u16, count: u8| IO::new(first, first, 1, count);
    let edge = |irq: u8| Interrupt::new(true, true, false, false, irq.into());
    let mut code = [
        device(
            "COM1",
            &EISAName::new("PNP0501"),
            0,
            vec![&ports(serial::FIRST_PORT, 8), &edge(serial::IRQ)],
        ),
        device(
            "KBD0",
            &EISAName::new("PNP0303"),
            0,
            vec![
                &ports(i8042::DATA_PORT, 1),
                &ports(i8042::COMMAND_PORT, 1),
                &edge(i8042::IRQ),
            ],
        ),
        device("PANC", &"QEMU0001", 0, vec![&ports(pvpanic::PORT, 1)]),
        platform.has_pci.then(pci::root_bridge).unwrap_or_default(),
        events::describe(platform),
        encode(&Name::new(
            "_S5_".into(),
            &Package::new(vec![&power::SOFT_OFF, &power::SOFT_OFF]),
        )),
    ]
    .concat();
    for (slot, number) in platform.devices.iter().zip(0..) {
        let registers = Memory32Fixed::new(true, to_u32(slot.address().0), to_u32(PAGE));
        code.extend(device(
            &format!("VI{number:02}"),
            &"LNRO0005",
            number,
            vec![&registers, &edge(slot.irq())],
        ));
    }
    let mut dsdt = Sdt::new(*b"DSDT", 36, 2, OEM, OEM_TABLE, 1);
    dsdt.append_slice(&code);
    dsdt
}

fn device(name: &str, hardware_id: &dyn Aml, number: u8, resources: Vec<&dyn Aml>) -> Vec<u8> {
    encode(&Device::new(
        format!("\\_SB_.{name}").as_str().into(),
        vec![
            &Name::new("_HID".into(), hardware_id),
            &Name::new("_UID".into(), &number),
            &Name::new("_CRS".into(), &ResourceTemplate::new(resources)),
        ],
    ))
}
