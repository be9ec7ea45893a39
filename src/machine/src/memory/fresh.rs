//! Mapping a guest's RAM, and filling it before the guest can run.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use jumpjack_base::{GIB, PhysAddr, PhysRange};
use jumpjack_error::{Error, Result};
use jumpjack_rando::{GuestRam, SLOT_SIZE};
use kvm_bindings::kvm_userspace_memory_region;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, getrlimit};
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use super::region::{Region, TILE};
use super::{Memory, PageServer, PageSet, hot, shared, userfault};
use crate::arch::memory_map::{PAGE, check_addressable};
use crate::{HugePages, MachineConfig, sparse, to_usize};

/// RAM that nothing else can touch yet.
pub(crate) struct FreshMemory {
    memory: Memory,
    huge_pages: HugePages,
    /// A file of one byte, repeated, once the kernel's padding has needed one.
    tile: Option<(u8, File)>,
}

impl FreshMemory {
    /// Zeroed RAM.
    pub fn new(config: &MachineConfig) -> Result<Self> {
        config.huge_pages.check(config.memory)?;
        let share = || shared::create(config.whole_mib() << 20, config.huge_pages);
        let file = config.shares_memory().then(share).transpose()?;
        let mut fresh = Self::map(config, |guest, offset| {
            Region::zeroed(guest, offset, config.huge_pages, file.as_ref())
        })?;
        // No log has a back end's writes, so every page that is in use counts as changed.
        fresh.memory.is_tracked &= file.is_none();
        fresh.memory.shared = file;
        Ok(fresh)
    }

    /// A private copy of `file`, which is as large as the RAM. Pages are read as they are needed.
    pub fn of_file(config: &MachineConfig, file: &File) -> Result<Self> {
        if config.shares_memory() {
            let fresh = Self::new(config)?;
            fresh.memory.fill_from(file)?;
            return Ok(fresh);
        }
        if config.huge_pages == HugePages::Reserved {
            return Err(Error::new("a mapped file cannot have reserved huge pages")
                .help("load it through the Uffd backend, or with \"huge_pages\": \"None\""));
        }
        let holes = holes_to_cover(file, to_usize(config.whole_mib() << 20))?;
        let mut fresh = Self::map(config, |guest, offset| {
            Ok(Region::of_file(guest, offset, file, &holes)?)
        })?;
        fresh.memory.began_empty = false;
        Ok(fresh)
    }

    /// RAM whose pages come from the server that listens on `socket`.
    pub fn served_from(config: &MachineConfig, socket: &Path) -> Result<(Self, PageServer)> {
        if config.shares_memory() {
            return Err(Error::new(
                "a vhost-user back end would read zeros in the pages that are not served yet",
            )
            .help("load a snapshot that has a vhost-user drive with the File backend"));
        }
        let mut fresh = Self::new(config)?;
        let (userfaultfd, connection) = userfault::hand_over(socket, &fresh.memory.regions)?;
        (fresh.memory._userfaultfd, fresh.memory.began_empty) = (Some(userfaultfd), false);
        Ok((fresh, PageServer::new(socket, connection)))
    }

    fn map(
        config: &MachineConfig,
        map_region: impl Fn(PhysRange, usize) -> Result<Region>,
    ) -> Result<Self> {
        let (mut regions, mut views, mut size) = (Vec::new(), Vec::new(), 0);
        let hot = config.hot_range();
        hot.iter().try_for_each(|it| check_addressable(it.end))?;
        for guest in config.memory.regions().into_iter().chain(hot.clone()) {
            let region = map_region(guest, size)?;
            let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE);
            // SAFETY: these bytes are the region's, which `Memory` keeps for as long as the view.
            let view = unsafe {
                MmapRegion::build_raw(region.host_start(), region.size(), protection, flags)
            };
            let view = GuestRegionMmap::new(
                view.map_err(Error::new)?,
                GuestAddress(region.guest.start.0),
            );
            views.push(view.expect("RAM ends far below 2^64"));
            size += region.size();
            regions.push(region);
        }
        let memory = Memory {
            ram: GuestMemoryMmap::from_regions(views).map_err(Error::new)?,
            regions,
            first_window: (hot.as_ref())
                .map_or(config.memory.after_ram(), |it| it.end.align_up(2 * GIB)),
            hot: (hot.zip(config.memory_hotplug))
                .map(|(range, shape)| hot::Blocks::new(range.start.0, shape)),
            shared: None,
            windows: Default::default(),
            changed: PageSet::empty(size),
            is_tracked: config.track_dirty_pages,
            began_empty: true,
            _userfaultfd: None,
        };
        Ok(Self {
            memory,
            huge_pages: config.huge_pages,
            tile: None,
        })
    }

    /// Writes one of the boot structures, which all lie in the first MiB.
    pub fn write(&mut self, at: PhysAddr, bytes: &[u8]) {
        self.bytes_mut(at..at + bytes.len() as u64)
            .expect("every guest has its first MiB")
            .copy_from_slice(bytes);
    }

    /// The regions, as KVM is told of them.
    pub fn slots(&self) -> Vec<kvm_userspace_memory_region> {
        self.memory.slots()
    }

    pub fn share(self) -> Arc<Memory> {
        Arc::new(self.memory)
    }

    fn locate(&self, range: &PhysRange) -> Option<(&Region, Range<usize>)> {
        let length = range.end.0.checked_sub(range.start.0)?;
        self.memory.locate(range.start.0, to_usize(length))
    }
}

/// On a tmpfs, even reading a hole through a private mapping fills it in the file, for good. So each
/// hole there gets memory of its own.
fn holes_to_cover(file: &File, size: usize) -> io::Result<Vec<Range<usize>>> {
    /// Each takes two of the 65,530 mappings that Linux allows a process by default.
    const MAX_HOLES: usize = 16_384;
    if !rustix::fs::fstatfs(file).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC) {
        return Ok(Vec::new());
    }
    let (data, mut next) = (sparse::data_ranges(file, size)?.into_iter(), 0);
    let mut holes: Vec<_> = (data.chain(std::iter::once(size..size)))
        .map(|data| std::mem::replace(&mut next, data.end)..data.start)
        .collect();
    holes.sort_by_key(|hole| std::cmp::Reverse(hole.len()));
    holes.truncate(MAX_HOLES);
    Ok(holes)
}

/// It is this guest's alone, so tenants share no page.
fn new_tile(byte: u8) -> Option<File> {
    // A longer write would end the process.
    if getrlimit(Resource::Fsize)
        .current
        .is_some_and(|limit| limit < TILE as u64)
    {
        return None;
    }
    let mut file = File::from(memfd_create("padding", MemfdFlags::CLOEXEC).ok()?);
    let page = [byte; 4096];
    let written = file
        .write_vectored(&[IoSlice::new(&page); TILE / 4096])
        .ok()?;
    (written == TILE).then_some(file)
}

impl GuestRam for FreshMemory {
    fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
        let (region, bytes) = self.locate(&range)?;
        self.memory.note_write(range.start.0, bytes.len());
        // SAFETY: the bytes lie in the region's mapping. No vCPU or device has the memory until it is
        // shared, which takes `self`, and that is borrowed for as long as the slice.
        Some(unsafe {
            std::slice::from_raw_parts_mut(region.host_start().add(bytes.start), bytes.len())
        })
    }

    fn will_fill(&mut self, range: PhysRange) {
        // Only whole huge pages inside the range can be had, so the advice adds no more than that.
        let pages = range.start.align_up(SLOT_SIZE)..range.end.align_down(SLOT_SIZE);
        if let Some((region, bytes)) = self.locate(&pages).filter(|_| !pages.is_empty()) {
            // A host without huge pages refuses the advice, and is only slower for it.
            let _ = region.want_huge_pages(bytes);
        }
    }

    fn pad(&mut self, range: PhysRange, byte: u8) -> bool {
        let is_whole = (range.start.0 | range.end.0).is_multiple_of(PAGE);
        // The other kinds promise huge pages everywhere, and a back end would not see a tile.
        if !is_whole || self.huge_pages != HugePages::ForLoading || self.memory.shared.is_some() {
            return false;
        }
        if self.tile.as_ref().is_none_or(|(its, _)| *its != byte) {
            self.tile = new_tile(byte).map(|file| (byte, file));
        }
        let found = self
            .locate(&range)
            .map(|(region, bytes)| (region.offset, bytes));
        let (Some((offset, bytes)), Some((_, tile))) = (found, &self.tile) else {
            return false;
        };
        self.memory.note_write(range.start.0, bytes.len());
        let mut regions = self.memory.regions.iter_mut();
        (regions.find(|it| it.offset == offset)).is_some_and(|it| it.tile(bytes, tile).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use vm_memory::Bytes;

    use super::*;
    use crate::MemoryMap;

    #[test]
    fn padding_reads_as_written_pages_do_and_is_in_snapshots() {
        let mut fresh = FreshMemory::new(&MachineConfig::default()).unwrap();
        let (start, length) = (0x20_1000, 3 * TILE + 4096);
        let range = PhysAddr(start as u64)..PhysAddr((start + length) as u64);
        assert!(!fresh.pad(range.start + 1..range.end, 0xcc) && fresh.pad(range.clone(), 0xcc));
        fresh.write(range.start + 5, &[7]);

        let (memory, mut bytes) = (fresh.share(), vec![1; length + 2]);
        let used = memory.used_pages();
        assert_eq!(used.runs().map(|run| run.len()).sum::<usize>(), length);
        memory.copy_out(start - 1, &mut bytes);
        let mut expected = [&[0][..], &vec![0xcc; length], &[0]].concat();
        expected[6] = 7;
        assert!(bytes == expected);
    }

    #[test]
    fn the_region_above_the_device_hole_follows_the_first_in_a_memory_file() {
        let config = MachineConfig {
            memory: MemoryMap::new(3 * 1024 + 1).unwrap(),
            track_dirty_pages: true,
            ..Default::default()
        };
        // A memfd is on a tmpfs, so its holes are covered too.
        let file =
            File::from(rustix::fs::memfd_create("", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.set_len(config.memory.mib() << 20).unwrap();
        file.write_all_at(b"ab", 3 * GIB - 1).unwrap();
        let memory = FreshMemory::of_file(&config, &file).unwrap().share();
        let byte_at = |address| memory.ram().read_obj::<u8>(GuestAddress(address)).ok();
        let expected = [Some(b'a'), None, Some(b'b'), Some(0)];
        assert_eq!(
            [3 * GIB - 1, 3 * GIB, 4 * GIB, 4 * GIB + 8192].map(byte_at),
            expected
        );

        let (boundary, mut bytes) = (to_usize(3 * GIB), [0; 2]);
        memory.copy_out(boundary - 1, &mut bytes);
        assert_eq!(&bytes, b"ab");
        memory.note_write(4 * GIB, 1);
        assert!(
            memory
                .changed
                .runs()
                .eq(std::iter::once(boundary..boundary + 4096))
        );
    }
}
