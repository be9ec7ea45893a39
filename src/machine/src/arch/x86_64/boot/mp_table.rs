//! The table of the MultiProcessor Specification 1.4, for kernels without ACPI.

use zerocopy::IntoBytes;

use crate::arch::memory_map::IO_APIC_PINS;
use crate::arch::memory_map::{IO_APIC, LOCAL_APIC, MP_TABLE};
use crate::memory::FreshMemory;
use crate::{Topology, to_u32};

const REVISION: u8 = 4;
const POINTER_SIZE: u64 = 16;
const HEADER_SIZE: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const ENABLED: u8 = 1;
const BOOTS: u8 = 2;
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const FROM_THE_PIC: u8 = 3;
const EVERY_CPU: u8 = 0xff;
// The versions that KVM's controllers report.
const LOCAL_APIC_VERSION: u8 = 0x14;
const IO_APIC_VERSION: u8 = 0x11;
const FAMILY_6: u32 = 0x600;
const HAS_FPU_AND_APIC: u32 = 1 | 1 << 9;

pub(super) fn write(topology: Topology, memory: &mut FreshMemory) {
    let entries = entries(topology);
    let count = u16::try_from(entries.len()).expect("under a hundred entries");
    let entries = entries.concat();
    let length = u16::try_from(HEADER_SIZE + entries.len()).expect("under 1 KiB");
    let table = [
        b"PCMP",
        length.as_bytes(),
        &[REVISION, 0],
        b"JUMPJACK",
        b"MICROVM     ",
        &[0; 6],
        count.as_bytes(),
        LOCAL_APIC.as_bytes(),
        &[0; 4],
        &entries,
    ];
    let table_address = MP_TABLE + POINTER_SIZE;
    memory.write(table_address, &with_checksum(table.concat(), 7));

    let address = to_u32(table_address.0);
    let pointer = [b"_MP_", address.as_bytes(), &[1, REVISION], &[0; 6]];
    memory.write(MP_TABLE, &with_checksum(pointer.concat(), 10));
}

fn entries(topology: Topology) -> Vec<Vec<u8>> {
    let processor = |id: u8| {
        let flags = ENABLED | if id == 0 { BOOTS } else { 0 };
        [
            &[PROCESSOR, id, LOCAL_APIC_VERSION, flags],
            [FAMILY_6, HAS_FPU_AND_APIC, 0, 0].as_bytes(),
        ]
        .concat()
    };
    let mut entries: Vec<_> = (0..topology.vcpus).map(processor).collect();
    entries.push([&[BUS, 0], &b"ISA   "[..]].concat());
    entries.push(
        [
            &[IO_APIC_ENTRY, 0, IO_APIC_VERSION, ENABLED],
            IO_APIC.as_bytes(),
        ]
        .concat(),
    );
    // KVM wires each line to the pin of the same number.
    entries
        .extend((0..IO_APIC_PINS).map(|line| vec![IO_INTERRUPT, VECTORED, 0, 0, 0, line, 0, line]));
    entries.push(vec![LOCAL_INTERRUPT, FROM_THE_PIC, 0, 0, 0, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, 0, 0, EVERY_CPU, 1]);
    entries
}

fn with_checksum(mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    bytes[at] = bytes
        .iter()
        .fold(0, |sum: u8, &byte| sum.wrapping_sub(byte));
    bytes
}
