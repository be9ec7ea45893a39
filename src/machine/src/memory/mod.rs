//! Guest memory: a table of regions, each with a mapping and a KVM slot of its own.
//!
//! It is owned outright while it is loaded, and shared once the guest can run. A snapshot's memory file
//! has the regions back to back.

mod changes;
mod fresh;
mod hot;
mod page_server;
mod pages;
mod region;
mod shared;
mod userfault;
mod windows;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

pub(crate) use fresh::FreshMemory;
use jumpjack_base::PhysAddr;
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
pub(crate) use page_server::PageServer;
pub(crate) use pages::PageSet;
use region::Region;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};
pub(crate) use windows::{View, WINDOW_UNIT};

use crate::arch::memory_map::PAGE;
use crate::to_usize;

// KVM's slots begin with those of the boot's RAM.
const FIRST_WINDOW_SLOT: u32 = 2;
const FIRST_HOT_SLOT: u32 = 64;

/// Memory that the guest and the devices use at the same time.
pub(crate) struct Memory {
    /// The same regions, for `vm-memory`.
    ram: GuestMemoryMmap,
    /// In ascending order.
    regions: Vec<Region>,
    /// Set if the last region is hot-pluggable.
    hot: Option<hot::Blocks>,
    /// The file behind all regions, if they are shared.
    shared: Option<File>,
    windows: Mutex<Vec<windows::Window>>,
    first_window: PhysAddr,
    /// Pages known to have changed since the last snapshot. See `changes` for the others.
    changed: PageSet,
    is_tracked: bool,
    /// Whether a page that was never touched holds zeros, and not a snapshot's bytes.
    began_empty: bool,
    /// Without a descriptor of the monitor's own, a guest whose page server died would read zeros.
    _userfaultfd: Option<std::os::fd::OwnedFd>,
}

impl Memory {
    /// Borrow it only: a clone would not keep the mappings alive.
    pub fn ram(&self) -> &GuestMemoryMmap {
        &self.ram
    }

    /// Bytes that a driver names, if they are RAM that the guest has now.
    pub fn slice(&self, start: u64, length: usize) -> Option<VolatileSlice<'_>> {
        let slice = self.ram.get_slice(GuestAddress(start), length).ok()?;
        self.is_usable(start, length).then_some(slice)
    }

    pub fn size(&self) -> usize {
        self.regions.iter().map(Region::size).sum()
    }

    /// The boot's RAM, as KVM is told of it.
    pub fn slots(&self) -> Vec<kvm_userspace_memory_region> {
        let fixed = &self.regions[..self.regions.len() - usize::from(self.hot.is_some())];
        let describe = |(region, slot): (&Region, u32)| self.slot(slot, region, 0..region.size());
        fixed.iter().zip(0..).map(describe).collect()
    }

    fn slot(&self, slot: u32, region: &Region, bytes: Range<usize>) -> kvm_userspace_memory_region {
        kvm_userspace_memory_region {
            slot,
            flags: if self.is_tracked {
                KVM_MEM_LOG_DIRTY_PAGES
            } else {
                0
            },
            guest_phys_addr: region.guest.start.0 + bytes.start as u64,
            memory_size: bytes.len() as u64,
            userspace_addr: (region.host_start().expose_provenance() + bytes.start) as u64,
        }
    }

    /// The region that holds all of a range of guest addresses, and the range's bytes in it.
    fn locate(&self, start: u64, length: usize) -> Option<(&Region, Range<usize>)> {
        let end = start.checked_add(length as u64)?;
        let holds = |it: &&Region| it.guest.start.0 <= start && end <= it.guest.end.0;
        let region = self.regions.iter().find(holds)?;
        let from = to_usize(start - region.guest.start.0);
        Some((region, from..from + length))
    }

    /// Where the guest sees the byte that the monitor has at `host_address`.
    pub fn guest_address(&self, host_address: usize) -> Option<u64> {
        self.regions.iter().find_map(|region| {
            let offset = host_address.checked_sub(region.host_start().addr())?;
            (offset < region.size()).then(|| region.guest.start.0 + offset as u64)
        })
    }

    /// Where the guest sees the byte that a memory file has at `offset`.
    fn address_of_offset(&self, offset: usize) -> GuestAddress {
        let region = self.regions.iter().rfind(|it| it.offset <= offset);
        let region = region.expect("the first region has offset 0");
        GuestAddress(region.guest.start.0 + (offset - region.offset) as u64)
    }

    /// Writes one of the monitor's own structures, which all lie in the first MiB.
    pub fn write(&self, at: PhysAddr, bytes: &[u8]) {
        (self.ram.write_slice(bytes, GuestAddress(at.0))).expect("every guest has its first MiB");
        self.note_write(at.0, bytes.len());
    }

    /// The reverse of [`Memory::write`].
    pub fn read(&self, at: PhysAddr, bytes: &mut [u8]) {
        self.copy_out(to_usize(at.0), bytes);
    }

    /// Copies memory from `offset` on, in the order of a memory file.
    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) {
        match &self.shared {
            // Reading a hole through a shared mapping would fill it.
            Some(file) => (file.read_exact_at(bytes, offset as u64))
                .expect("the file is in memory, and sealed"),
            None => self.copy_mapped(offset, bytes),
        }
    }

    /// As [`Memory::copy_out`], with no system call.
    pub fn copy_mapped(&self, mut offset: usize, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let length = self.ram.read(bytes, self.address_of_offset(offset));
            let length = length.expect("the offset is in RAM");
            (offset, bytes) = (offset + length, &mut bytes[length..]);
        }
    }

    /// The reverse of [`Memory::copy_out`], before the guest runs.
    pub fn copy_in(&self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let length = self.ram.write(bytes, self.address_of_offset(offset));
            let length = length.expect("the offset is in RAM");
            (offset, bytes) = (offset + length, &bytes[length..]);
        }
    }

    /// Gives the whole pages of a range back to the host. Returns how many bytes that is.
    pub fn release(&self, start: u64, length: usize) -> io::Result<usize> {
        let (region, bytes) =
            (self.locate(start, length)).ok_or_else(|| io::Error::other("it is not RAM"))?;
        let page = region.page_size;
        // Linux 6.1 drops the reservation of a huge page with it, and the guest would die if another
        // took the page. Later hosts keep it reserved, so nobody would gain by it.
        if page > to_usize(PAGE) {
            return Ok(0);
        }
        let pages = bytes.start.next_multiple_of(page)..bytes.end / page * page;
        if !pages.is_empty() {
            region.release(pages.clone(), self.shared.is_some())?;
            self.changed.insert(region.in_file(pages.clone()));
        }
        Ok(pages.len())
    }
}
