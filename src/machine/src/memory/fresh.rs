//! Mapping a guest's RAM, and filling it before the guest can run.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use jumpjack_base::{PhysAddr, PhysRange, spawn_beside};
use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::{GuestRam, SLOT_SIZE, Step};
use jumpjack_telemetry::trace::Trace;
use kvm_bindings::kvm_userspace_memory_region;
use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use super::{Memory, PageServer, PageSet, Placement};
use crate::memory_map::PAGE;
use crate::{HugePages, MachineConfig, sparse, to_usize};

/// RAM that nothing else can touch yet.
pub(crate) struct FreshMemory {
    mapping: MmapMut,
    placement: Placement,
    written: PageSet,
    is_tracked: bool,
    began_empty: bool,
    page_server: Option<PageServer>,
}

impl FreshMemory {
    /// Zeroed RAM.
    pub fn new(config: &MachineConfig) -> Result<Self> {
        config.huge_pages.check(config.memory)?;
        let (mib, huge_page) = (config.memory.mib(), to_usize(SLOT_SIZE));
        let size = to_usize(mib << 20);
        if config.huge_pages == HugePages::Reserved {
            // Reserved now, so that a pool that is too small is an error here and no SIGBUS later.
            let mapping = MmapOptions::new().len(size).huge(Some(21)).map_anon();
            let mapping = mapping
                .context(|| {
                    format!(
                        "cannot reserve {} huge pages of 2 MiB for the guest",
                        mib / 2
                    )
                })
                .help("raise vm.nr_hugepages, or use \"huge_pages\": \"None\"")?;
            return Ok(Self::of_mapping(config, mapping, 0, huge_page));
        }
        let mapping = MmapOptions::new()
            .len(size + huge_page)
            .no_reserve_swap()
            .map_anon();
        let mapping = mapping
            .context(|| format!("cannot reserve {mib} MiB for the guest"))
            .help("give it less memory, or raise this process's limit on address space")?;
        // A huge page can back the guest only where host and guest addresses are both aligned.
        let start = mapping.as_ptr().align_offset(huge_page);
        if config.huge_pages == HugePages::Transparent {
            mapping
                .advise_range(Advice::HugePage, start, size)
                .context(|| "this host has no transparent huge pages")
                .help("use \"huge_pages\": \"None\"")?;
        }
        Ok(Self::of_mapping(config, mapping, start, to_usize(PAGE)))
    }

    /// A private copy of `file`, which is as large as the RAM. Pages are read as they are needed.
    pub fn of_file(config: &MachineConfig, file: &File) -> Result<Self> {
        if config.huge_pages == HugePages::Reserved {
            return Err(Error::new("a mapped file cannot have reserved huge pages")
                .help("load it through the Uffd backend, or with \"huge_pages\": \"None\""));
        }
        let mut options = MmapOptions::new();
        options
            .len(to_usize(config.memory.mib() << 20))
            .no_reserve_swap();
        // SAFETY: the file could change under a reference, but only a kernel's loader takes any, and
        // no kernel is loaded into restored RAM.
        let mut mapping = unsafe { options.map_copy(file) }?;
        if rustix::fs::fstatfs(file).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC) {
            cover_holes(&mut mapping, file)?;
        }
        Ok(Self {
            began_empty: false,
            ..Self::of_mapping(config, mapping, 0, to_usize(PAGE))
        })
    }

    /// RAM whose pages come from the server that listens on `socket`.
    pub fn served_from(config: &MachineConfig, socket: &Path) -> Result<Self> {
        let mut memory = Self::new(config)?;
        memory.page_server = Some(PageServer::connect(socket, &memory.placement)?);
        memory.began_empty = false;
        Ok(memory)
    }

    fn of_mapping(
        config: &MachineConfig,
        mapping: MmapMut,
        start: usize,
        page_size: usize,
    ) -> Self {
        let mut next = 0;
        let place = |region: PhysRange| {
            let offset = next;
            next += to_usize(region.end - region.start);
            (region, offset)
        };
        let placement = Placement {
            map: config.memory,
            regions: config.memory.regions().into_iter().map(place).collect(),
            start,
            host_address: mapping.as_ptr().expose_provenance() + start,
            page_size,
        };
        Self {
            mapping,
            written: PageSet::empty(placement.size()),
            placement,
            is_tracked: config.track_dirty_pages,
            began_empty: true,
            page_server: None,
        }
    }

    /// Writes one of the boot structures, which all lie in the first MiB.
    pub fn write(&mut self, at: PhysAddr, bytes: &[u8]) {
        self.bytes_mut(at..at + bytes.len() as u64)
            .expect("every guest has its first MiB")
            .copy_from_slice(bytes);
    }

    /// Has another core fault in the huge pages of `ranges`, until `work` calls what it is given.
    pub fn fault_in_during<T>(
        &mut self,
        ranges: &[PhysRange],
        trace: &Trace,
        work: impl FnOnce(&dyn Fn()) -> T,
    ) -> T {
        let is_wanted = AtomicBool::new(true);
        let fault_in = || {
            for range in ranges {
                self.will_fill(range.clone());
                let pages = (range.start.0..range.end.0).step_by(to_usize(SLOT_SIZE));
                for page in pages
                    .take_while(|_| is_wanted.load(Ordering::Relaxed))
                    .map(PhysAddr)
                {
                    if let Some([first]) = self.bytes_mut(page..page + 1) {
                        trace.time(Step::Copy.name(), || *std::hint::black_box(first) = 0);
                    }
                }
            }
        };
        std::thread::scope(|scope| {
            // Without the thread, the loader takes the faults itself.
            let _ = spawn_beside(scope, fault_in);
            work(&|| is_wanted.store(false, Ordering::Relaxed))
        })
    }

    /// The regions, as KVM is told of them.
    pub fn slots(&self) -> Vec<kvm_userspace_memory_region> {
        self.placement.slots(self.is_tracked)
    }

    pub fn share(self) -> Result<Arc<Memory>> {
        let mapping = MmapRaw::from(self.mapping);
        let wrap = |(region, offset): &(PhysRange, usize)| {
            // SAFETY: the range lies in `mapping`, which `Memory` keeps for as long as the regions,
            // and no reference to its bytes is left, since `self` was taken by value.
            let host = unsafe {
                MmapRegion::build_raw(
                    mapping.as_mut_ptr().add(self.placement.start + offset),
                    to_usize(region.end - region.start),
                    libc::PROT_READ | libc::PROT_WRITE,
                    libc::MAP_PRIVATE,
                )
            };
            Ok(
                GuestRegionMmap::new(host.map_err(Error::new)?, GuestAddress(region.start.0))
                    .expect("RAM ends far below 2^64"),
            )
        };
        let regions = self
            .placement
            .regions
            .iter()
            .map(wrap)
            .collect::<Result<_>>()?;
        Ok(Arc::new(Memory {
            regions: GuestMemoryMmap::from_regions(regions).map_err(Error::new)?,
            placement: self.placement,
            mapping,
            changed: self.written,
            is_tracked: self.is_tracked,
            began_empty: self.began_empty,
            _page_server: self.page_server,
        }))
    }

    fn offsets(&self, range: &PhysRange) -> Option<std::ops::Range<usize>> {
        let length = range.end.0.checked_sub(range.start.0)?;
        self.placement.offsets(range.start.0, to_usize(length))
    }
}

/// On a tmpfs, even reading a hole through a private mapping fills it in the file, for good. So each
/// hole gets memory of its own.
fn cover_holes(mapping: &mut MmapMut, file: &File) -> io::Result<()> {
    /// Each takes two of the 65,530 mappings that Linux allows a process by default.
    const MAX_HOLES: usize = 16_384;
    let (size, mut next) = (mapping.len(), 0);
    let data = sparse::data_ranges(file, size)?.into_iter();
    let mut holes: Vec<_> = (data.chain(std::iter::once(size..size)))
        .map(|data| std::mem::replace(&mut next, data.end)..data.start)
        .filter(|hole| !hole.is_empty())
        .collect();
    holes.sort_by_key(|hole| std::cmp::Reverse(hole.len()));
    for hole in holes.into_iter().take(MAX_HOLES) {
        let pages = &mut mapping[hole];
        // SAFETY: the pages are borrowed exclusively, and hold zeros both before and after.
        unsafe {
            mmap_anonymous(
                pages.as_mut_ptr().cast(),
                pages.len(),
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE,
            )
        }?;
    }
    Ok(())
}

impl GuestRam for FreshMemory {
    fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
        let offsets = self.offsets(&range)?;
        if self.is_tracked {
            self.written.insert(offsets.clone());
        }
        Some(&mut self.mapping[self.placement.start..][offsets])
    }

    fn will_fill(&mut self, range: PhysRange) {
        // Only whole huge pages inside the range can be had, so the advice adds no more than that.
        let pages = range.start.align_up(SLOT_SIZE)..range.end.align_down(SLOT_SIZE);
        if let Some(offsets) = self.offsets(&pages).filter(|_| !pages.is_empty()) {
            // A host without huge pages refuses the advice, and is only slower for it.
            let start = self.placement.start + offsets.start;
            let _ = self
                .mapping
                .advise_range(Advice::HugePage, start, offsets.len());
        }
    }
}
