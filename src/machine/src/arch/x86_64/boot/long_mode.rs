//! The descriptor table and page tables that the kernel is entered with.

use jumpjack_base::{GIB, PhysAddr, PhysRange};
use jumpjack_rando::SLOT_SIZE;
use kvm_bindings::kvm_segment;
use zerocopy::IntoBytes;

use crate::arch::memory_map::{GDT, PAGE, PAGE_TABLES};
use crate::memory::FreshMemory;

const FLAT: kvm_segment = kvm_segment {
    base: 0,
    limit: u32::MAX,
    selector: 0,
    type_: 0,
    present: 1,
    dpl: 0,
    db: 0,
    s: 1,
    l: 0,
    g: 1,
    avl: 0,
    unusable: 0,
    padding: 0,
};
// The boot protocol fixes the first two selectors.
pub(crate) const CODE_SEGMENT: kvm_segment = kvm_segment {
    selector: 0x10,
    type_: 0xb,
    l: 1,
    ..FLAT
};
pub(crate) const DATA_SEGMENT: kvm_segment = kvm_segment {
    selector: 0x18,
    type_: 0x3,
    db: 1,
    ..FLAT
};
/// The kernel loads its own before using one, but hardware will not enter a guest without it.
pub(crate) const TASK_SEGMENT: kvm_segment = kvm_segment {
    selector: 0x20,
    type_: 0xb,
    s: 0,
    g: 0,
    limit: 0x67,
    ..FLAT
};
/// Six entries: the task segment's takes two.
pub(crate) const GDT_LIMIT: u16 = 6 * 8 - 1;

const PRESENT_WRITABLE: u64 = 0b11;
const LARGE_PAGE: u64 = 1 << 7;
const ENTRIES: u64 = 512;

pub(super) fn write_tables(kernel: &PhysRange, memory: &mut FreshMemory) {
    for segment in [CODE_SEGMENT, DATA_SEGMENT, TASK_SEGMENT] {
        memory.write(
            GDT + segment.selector.into(),
            descriptor(&segment).as_bytes(),
        );
    }
    map_one_to_one(kernel, memory);
}

fn descriptor(segment: &kvm_segment) -> u64 {
    let limit = u64::from(segment.limit >> (12 * segment.g));
    let access = u64::from(segment.type_ | segment.s << 4 | segment.present << 7);
    let flags = u64::from(segment.l << 1 | segment.db << 2 | segment.g << 3);
    limit & 0xffff | access << 40 | (limit >> 16) << 48 | flags << 52
}

/// Maps the first gigabyte, for the boot structures, and those that the kernel lies in.
fn map_one_to_one(kernel: &PhysRange, memory: &mut FreshMemory) {
    let mut last_table = PAGE_TABLES;
    let mut add_table = |parent: PhysAddr, index: u64, memory: &mut FreshMemory| {
        last_table = last_table + PAGE;
        memory.write(
            parent + index * 8,
            (last_table.0 | PRESENT_WRITABLE).as_bytes(),
        );
        last_table
    };
    let mut upper = (0, add_table(PAGE_TABLES, 0, memory));
    for gigabyte in [0]
        .into_iter()
        .chain((kernel.start.0 / GIB).max(1)..kernel.end.0.div_ceil(GIB))
    {
        if gigabyte / ENTRIES != upper.0 {
            upper = (
                gigabyte / ENTRIES,
                add_table(PAGE_TABLES, gigabyte / ENTRIES, memory),
            );
        }
        let directory = add_table(upper.1, gigabyte % ENTRIES, memory);
        let pages: Vec<u64> = (0..ENTRIES)
            .map(|page| (gigabyte * GIB + page * SLOT_SIZE) | LARGE_PAGE | PRESENT_WRITABLE)
            .collect();
        memory.write(directory, pages.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use jumpjack_base::MIB;
    use jumpjack_rando::GuestRam;

    use super::*;
    use crate::MachineConfig;

    fn translate(memory: &mut FreshMemory, address: u64) -> Option<u64> {
        let mut next = PAGE_TABLES.0;
        for shift in [39, 30, 21] {
            let at = PhysAddr(next + (address >> shift) % ENTRIES * 8);
            let entry = u64::from_le_bytes(memory.bytes_mut(at..at + 8)?.try_into().unwrap());
            next = (entry & 1 == 1).then_some(entry & !0xfff)?;
        }
        Some(next + address % SLOT_SIZE)
    }

    #[test]
    fn a_kernel_anywhere_in_ram_is_mapped_to_itself() {
        for start in [
            16 * MIB,
            GIB - 2 * MIB,
            5 * GIB,
            512 * GIB - 2 * MIB,
            4000 * GIB,
        ] {
            let mut memory = FreshMemory::new(&MachineConfig::default()).unwrap();
            write_tables(&(PhysAddr(start)..PhysAddr(start + 50 * MIB)), &mut memory);
            for address in [0x7000, start, start + 50 * MIB - 1] {
                assert_eq!(translate(&mut memory, address), Some(address));
            }
        }
    }

    #[test]
    fn descriptors_have_the_architectural_encoding() {
        assert_eq!(descriptor(&CODE_SEGMENT), 0x00af_9b00_0000_ffff);
        assert_eq!(descriptor(&DATA_SEGMENT), 0x00cf_9300_0000_ffff);
    }
}
