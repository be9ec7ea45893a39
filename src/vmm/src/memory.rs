//! Guest RAM: owned outright while it is loaded, shared once the guest can run.

use std::sync::Arc;

use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::{GuestRam, PhysAddr, PhysRange, SLOT_SIZE};
use kvm_bindings::kvm_userspace_memory_region;
use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::{MemoryMap, to_usize};

/// Zeroed RAM that nothing else can touch yet.
pub(crate) struct FreshMemory {
    mapping: MmapMut,
    /// Each region, and where it begins in the mapping.
    regions: Vec<(PhysRange, usize)>,
}

impl FreshMemory {
    pub fn new(map: MemoryMap) -> Result<Self> {
        let (size, huge_page) = (to_usize(map.mib() << 20), to_usize(SLOT_SIZE));
        let mapping = MmapOptions::new()
            .len(size + huge_page)
            .no_reserve_swap()
            .map_anon();
        let mapping = mapping
            .context(|| format!("cannot reserve {} MiB for the guest", map.mib()))
            .help("give it less memory, or raise this process's limit on address space")?;
        // A huge page can back the guest only where host and guest addresses are both aligned.
        let mut next = mapping.as_ptr().align_offset(huge_page);
        let place = |region: PhysRange| {
            let start = next;
            next += to_usize(region.end - region.start);
            (region, start)
        };
        Ok(Self {
            regions: map.regions().into_iter().map(place).collect(),
            mapping,
        })
    }

    fn position(&self, range: &PhysRange) -> Option<std::ops::Range<usize>> {
        let (region, start) = self
            .regions
            .iter()
            .find(|(region, _)| region.start <= range.start && range.end <= region.end)?;
        let from = start + to_usize(range.start - region.start);
        Some(from..from + to_usize(range.end - range.start))
    }

    /// Writes one of the boot structures, which all lie in the first MiB.
    pub fn write(&mut self, at: PhysAddr, bytes: &[u8]) {
        self.bytes_mut(at..at + bytes.len() as u64)
            .expect("every guest has its first MiB")
            .copy_from_slice(bytes);
    }

    /// The regions, as KVM is told of them.
    pub fn slots(&self) -> Vec<kvm_userspace_memory_region> {
        let describe =
            |((region, start), slot): (&(PhysRange, usize), u32)| kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start.0,
                memory_size: region.end - region.start,
                userspace_addr: (self.mapping.as_ptr().expose_provenance() + start) as u64,
            };
        self.regions.iter().zip(0..).map(describe).collect()
    }

    pub fn share(self) -> Result<Arc<Memory>> {
        let mapping = MmapRaw::from(self.mapping);
        let wrap = |(region, start): &(PhysRange, usize)| {
            let (protection, flags) = (
                libc::PROT_READ | libc::PROT_WRITE,
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
            );
            // SAFETY: the range lies in `mapping`, which `Memory` keeps for as long as the regions,
            // and no reference to its bytes is left, since `self` was taken by value.
            let host = unsafe {
                MmapRegion::build_raw(
                    mapping.as_mut_ptr().add(*start),
                    to_usize(region.end - region.start),
                    protection,
                    flags,
                )
            };
            Ok(
                GuestRegionMmap::new(host.map_err(Error::new)?, GuestAddress(region.start.0))
                    .expect("RAM ends far below 2^64"),
            )
        };
        let regions =
            GuestMemoryMmap::from_regions(self.regions.iter().map(wrap).collect::<Result<_>>()?)
                .map_err(Error::new)?;
        Ok(Arc::new(Memory {
            regions,
            _mapping: mapping,
        }))
    }
}

impl GuestRam for FreshMemory {
    fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
        let position = self.position(&range)?;
        Some(&mut self.mapping[position])
    }

    fn will_fill(&mut self, range: PhysRange) {
        // Only whole huge pages inside the range can be had, so the advice adds no more than that.
        let pages = range.start.align_up(SLOT_SIZE)..range.end.align_down(SLOT_SIZE);
        if let Some(position) = self.position(&pages).filter(|_| !pages.is_empty()) {
            // A host without huge pages refuses the advice, and is only slower for it.
            let _ = self
                .mapping
                .advise_range(Advice::HugePage, position.start, position.len());
        }
    }
}

/// RAM that the guest and the devices use at the same time.
pub(crate) struct Memory {
    regions: GuestMemoryMmap,
    _mapping: MmapRaw,
}

impl Memory {
    /// Borrow it only: a clone would not keep the mapping alive.
    pub fn regions(&self) -> &GuestMemoryMmap {
        &self.regions
    }
}
