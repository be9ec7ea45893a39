//! Where everything is in the guest's physical memory. docs/machine.md has the table.

use jumpjack_base::{GIB, MIB, PhysAddr, PhysRange};
use jumpjack_error::{Error, Result};
use jumpjack_rando::FreeRam;

pub(crate) const GDT: PhysAddr = PhysAddr(0x500);
pub(crate) const RNG_SEED: PhysAddr = PhysAddr(0x6000);
pub(crate) const BOOT_PARAMS: PhysAddr = PhysAddr(0x7000);
pub(crate) const BOOT_STACK: PhysAddr = PhysAddr(0x8ff0);
pub(crate) const PAGE_TABLES: PhysAddr = PhysAddr(0x9000);
pub(crate) const COMMAND_LINE: PhysAddr = PhysAddr(0x2_0000);
/// The last KiB of base memory, where Linux looks early for an MP table.
pub(crate) const MP_TABLE: PhysAddr = PhysAddr(0x9_fc00);
// A page each, and off the places where Linux looks for the signatures of option ROMs.
pub(crate) const SNAPSHOT_LABEL: PhysAddr = PhysAddr(0xd_d010);
pub(crate) const SNAPSHOT_ORIGIN: PhysAddr = PhysAddr(0xd_e010);
pub(crate) const SNAPSHOT_OWNER: PhysAddr = PhysAddr(0xf_f010);
/// Pages that diffs sign.
pub(crate) const DIFF_TRAIL: PhysRange = PhysAddr(0xc_0010)..SNAPSHOT_LABEL;
pub(crate) const GENERATION_ID: PhysAddr = PhysAddr(0xd_f010);
/// The start of the BIOS area, where a kernel that ignores `boot_params` looks for the RSDP.
pub(crate) const ACPI_TABLES: PhysAddr = PhysAddr(0xe_0000);
/// A whole page, which the guest's programs can map.
pub(crate) const VMCLOCK: PhysAddr = PhysAddr(0xe_f000);
/// Every boot structure lies below this, and the kernel and initrd above.
pub(crate) const HIGH_MEMORY: PhysAddr = PhysAddr(MIB);

pub(crate) const DEVICE_HOLE: PhysRange = PhysAddr(3 * GIB)..PhysAddr(4 * GIB);
pub(crate) const BOOT_TIMER: PhysAddr = DEVICE_HOLE.start;
const VIRTIO_DEVICES: PhysAddr = PhysAddr(0xc000_1000);
/// Where the BARs of PCI devices are, unless the guest moves them.
pub(crate) const PCI_WINDOW: PhysRange = PhysAddr(0xc010_0000)..PhysAddr(0xc020_0000);
pub(crate) const IO_APIC: u32 = 0xfec0_0000;
pub(crate) const IO_APIC_PINS: u8 = 24;
pub(crate) const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel hosts.
pub(crate) const KVM_TSS: usize = 0xfffb_d000;

pub(crate) const PAGE: u64 = 4096;
/// The most that one KVM memory slot holds.
const MAX_MEMORY_MIB: u64 = 8 * 1024 * 1024 - 1;

/// Fails unless this host's processors, and so the guest's, can address everything below `end`.
pub(crate) fn check_addressable(end: PhysAddr) -> Result<()> {
    const ADDRESS_SIZES: u32 = 0x8000_0008;
    let bits = std::arch::x86_64::__cpuid(ADDRESS_SIZES).eax & 0xff;
    if end.0 > 1 << bits {
        let (needs, has) = (end.0.div_ceil(GIB), (1_u64 << bits) / GIB);
        return Err(Error::new(format!(
            "the guest needs {needs} GiB of addresses, and this host's processor has {has} GiB"
        ))
        .help("give it less RAM, hot-pluggable memory or pmem"));
    }
    Ok(())
}

/// The page of registers and the interrupt line of a virtio MMIO device.
#[derive(Debug, Clone, Copy)]
pub(crate) struct VirtioSlot(u8);

impl VirtioSlot {
    /// As in Firecracker, which leaves the last two lines to ACPI devices.
    pub const COUNT: u8 = 17;
    const FIRST_IRQ: u8 = 5;

    pub fn new(number: u8) -> Option<Self> {
        (number < Self::COUNT).then_some(Self(number))
    }

    pub fn number(self) -> u8 {
        self.0
    }

    pub fn address(self) -> PhysAddr {
        VIRTIO_DEVICES + u64::from(self.0) * PAGE
    }

    pub fn irq(self) -> u8 {
        Self::FIRST_IRQ + self.0
    }
}

/// The RAM of a guest of some size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryMap {
    size: u64,
}

impl MemoryMap {
    /// The map for `mib` mebibytes of RAM.
    pub fn new(mib: u64) -> Result<Self> {
        if !(1..=MAX_MEMORY_MIB).contains(&mib) {
            return Err(
                Error::new(format!("a guest cannot have {mib} MiB of memory")).help(format!(
                    "give it from 1 to {MAX_MEMORY_MIB} MiB; Linux needs about 64"
                )),
            );
        }
        Ok(Self { size: mib * MIB })
    }

    /// The size of RAM in mebibytes.
    pub fn mib(&self) -> u64 {
        self.size / MIB
    }

    /// RAM from address 0 up to the device hole, and whatever is left above that.
    pub(crate) fn regions(&self) -> Vec<PhysRange> {
        let low = self.size.min(DEVICE_HOLE.start.0);
        let regions = [
            PhysAddr(0)..PhysAddr(low),
            DEVICE_HOLE.end..DEVICE_HOLE.end + (self.size - low),
        ];
        regions
            .into_iter()
            .filter(|region| !region.is_empty())
            .collect()
    }

    /// Where hot-pluggable memory may begin. Linux adds memory in aligned blocks of up to 2 GiB.
    pub(crate) fn after_ram(&self) -> PhysAddr {
        (DEVICE_HOLE.end + self.size.saturating_sub(DEVICE_HOLE.start.0)).align_up(2 * GIB)
    }

    /// The RAM above the boot structures.
    pub(crate) fn high_ram(&self) -> impl Iterator<Item = PhysRange> + use<> {
        self.regions()
            .into_iter()
            .map(|region| region.start.max(HIGH_MEMORY)..region.end)
            .filter(|range| !range.is_empty())
    }

    /// Where a kernel or an initrd may go.
    pub fn free_ram(&self) -> FreeRam {
        FreeRam::new(self.high_ram())
    }
}
