//! Guest RAM: owned outright while it is loaded, shared once the guest can run.
//!
//! It is one mapping with the regions back to back, as in a snapshot's memory file.

mod changes;
mod fresh;
mod pages;
mod userfault;

use std::io;
use std::ops::Range;

pub(crate) use fresh::FreshMemory;
use jumpjack_base::{PhysAddr, PhysRange};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use memmap2::{MmapRaw, UncheckedAdvice};
pub(crate) use pages::PageSet;
pub(crate) use userfault::PageServer;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::memory_map::PAGE;
use crate::{MemoryMap, to_usize};

/// Where RAM lies in the monitor's address space.
#[derive(Clone)]
struct Placement {
    map: MemoryMap,
    /// Each region, and its offset in RAM.
    regions: Vec<(PhysRange, usize)>,
    /// Where RAM begins in the mapping.
    start: usize,
    host_address: usize,
    page_size: usize,
}

impl Placement {
    fn size(&self) -> usize {
        to_usize(self.map.mib() << 20)
    }

    /// The offsets in RAM of a range that lies in one region.
    fn offsets(&self, start: u64, length: usize) -> Option<Range<usize>> {
        let end = start.checked_add(length as u64)?;
        let holds =
            |(region, _): &&(PhysRange, usize)| region.start.0 <= start && end <= region.end.0;
        let (region, offset) = self.regions.iter().find(holds)?;
        let from = offset + to_usize(start - region.start.0);
        Some(from..from + length)
    }

    fn guest_address(&self, offset: usize) -> u64 {
        let region = self.regions.iter().rfind(|(_, start)| *start <= offset);
        let (region, start) = region.expect("the first region has offset 0");
        region.start.0 + (offset - start) as u64
    }

    fn slots(&self, log_writes: bool) -> Vec<kvm_userspace_memory_region> {
        let describe =
            |((region, offset), slot): (&(PhysRange, usize), u32)| kvm_userspace_memory_region {
                slot,
                flags: if log_writes {
                    KVM_MEM_LOG_DIRTY_PAGES
                } else {
                    0
                },
                guest_phys_addr: region.start.0,
                memory_size: region.end - region.start,
                userspace_addr: (self.host_address + offset) as u64,
            };
        self.regions.iter().zip(0..).map(describe).collect()
    }
}

/// RAM that the guest and the devices use at the same time.
pub(crate) struct Memory {
    regions: GuestMemoryMmap,
    placement: Placement,
    mapping: MmapRaw,
    /// Pages known to have changed since the last snapshot. See `changes` for the others.
    changed: PageSet,
    is_tracked: bool,
    /// Whether a page that was never touched holds zeros, and not a snapshot's bytes.
    began_empty: bool,
    _page_server: Option<PageServer>,
}

impl Memory {
    /// Borrow it only: a clone would not keep the mapping alive.
    pub fn regions(&self) -> &GuestMemoryMmap {
        &self.regions
    }

    pub fn size(&self) -> usize {
        self.placement.size()
    }

    /// The regions, as KVM is told of them.
    pub fn slots(&self) -> Vec<kvm_userspace_memory_region> {
        self.placement.slots(self.is_tracked)
    }

    /// Where the guest sees the byte that the monitor has at `host_address`.
    pub fn guest_address(&self, host_address: usize) -> Option<u64> {
        let offset = host_address.checked_sub(self.placement.host_address)?;
        (offset < self.size()).then(|| self.placement.guest_address(offset))
    }

    /// Writes one of the monitor's own structures, which all lie in the first MiB.
    pub fn write(&self, at: PhysAddr, bytes: &[u8]) {
        self.regions
            .write_slice(bytes, GuestAddress(at.0))
            .expect("every guest has its first MiB");
        self.note_write(at.0, bytes.len());
    }

    /// Copies RAM from `offset` on, in the order of a memory file.
    pub fn copy_out(&self, mut offset: usize, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let address = GuestAddress(self.placement.guest_address(offset));
            let length = self
                .regions
                .read(bytes, address)
                .expect("the offset is in RAM");
            (offset, bytes) = (offset + length, &mut bytes[length..]);
        }
    }

    /// The reverse of [`Memory::copy_out`], before the guest runs.
    pub fn copy_in(&self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let address = GuestAddress(self.placement.guest_address(offset));
            let length = self
                .regions
                .write(bytes, address)
                .expect("the offset is in RAM");
            (offset, bytes) = (offset + length, &bytes[length..]);
        }
    }

    /// Gives the whole pages of a range back to the host. Returns how many bytes that is.
    pub fn release(&self, start: u64, length: usize) -> io::Result<usize> {
        let range = self
            .placement
            .offsets(start, length)
            .ok_or_else(|| io::Error::other("it is not RAM"))?;
        let page = self.placement.page_size;
        // Linux 6.1 drops the reservation of a huge page with it, and the guest would die if another
        // took the page. Later hosts keep it reserved, so nobody would gain by it.
        if page > to_usize(PAGE) {
            return Ok(0);
        }
        let pages = range.start.next_multiple_of(page)..range.end / page * page;
        if !pages.is_empty() {
            let offset = self.placement.start + pages.start;
            // SAFETY: the range is guest RAM, which no reference points into. To the monitor this
            // is no different from a write by the guest.
            unsafe {
                self.mapping
                    .unchecked_advise_range(UncheckedAdvice::DontNeed, offset, pages.len())
            }?;
            self.changed.insert(pages.clone());
        }
        Ok(pages.len())
    }
}
