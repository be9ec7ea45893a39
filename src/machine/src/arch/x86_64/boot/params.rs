//! `boot_params`, the page that tells the kernel where everything is.

use jumpjack_base::{PhysAddr, PhysRange};
use jumpjack_error::Result;
use jumpjack_rando::Seed;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use vm_memory::ByteValued;
use zerocopy::IntoBytes;

use super::Loaded;
use crate::arch::memory_map::{
    ACPI_TABLES, BOOT_PARAMS, COMMAND_LINE, HIGH_MEMORY, MP_TABLE, RNG_SEED,
};
use crate::memory::FreshMemory;
use crate::{MemoryMap, to_u32};

/// A loader with no assigned number. With 0, the kernel would ignore the initrd.
const UNLISTED_LOADER: u8 = 0xff;
const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const SETUP_RNG_SEED: u32 = 9;

/// The regions of physical memory, and the type of each.
pub(super) fn e820(map: MemoryMap) -> impl Iterator<Item = (PhysRange, u32)> {
    let low = [
        (PhysAddr(0)..MP_TABLE, E820_RAM),
        (MP_TABLE..HIGH_MEMORY, E820_RESERVED),
    ];
    (low.into_iter()).chain(map.high_ram().map(|range| (range, E820_RAM)))
}

pub(super) fn write(loaded: &Loaded, map: MemoryMap, memory: &mut FreshMemory) -> Result<()> {
    let mut params = boot_params {
        hdr: loaded.header,
        acpi_rsdp_addr: ACPI_TABLES.0,
        ..Default::default()
    };
    params.hdr.type_of_loader = UNLISTED_LOADER;
    params.hdr.cmd_line_ptr = to_u32(COMMAND_LINE.0);
    params.hdr.setup_data = RNG_SEED.0;
    if let Some(initrd) = &loaded.initrd {
        params.hdr.ramdisk_image = to_u32(initrd.start.0);
        params.hdr.ramdisk_size = to_u32(initrd.end - initrd.start);
    }
    for (range, kind) in e820(map) {
        params.e820_table[usize::from(params.e820_entries)] = boot_e820_entry {
            addr: range.start.0,
            size: range.end - range.start,
            r#type: kind,
        };
        params.e820_entries += 1;
    }
    memory.write(BOOT_PARAMS, params.as_slice());

    // Always fresh: whoever knows a layout's seed must not know the guest's random numbers.
    let seed = Seed::from_os()?;
    let (no_next_node, length) = (0_u64, to_u32(seed.reveal().len() as u64));
    memory.write(
        RNG_SEED,
        &[
            no_next_node.as_bytes(),
            [SETUP_RNG_SEED, length].as_bytes(),
            seed.reveal(),
        ]
        .concat(),
    );
    Ok(())
}
