//! One range of guest-physical memory, and the host's mapping behind it.

use std::fs::File;
use std::io;
use std::ops::Range;

use jumpjack_base::PhysRange;
use jumpjack_error::{Context, Result};
use jumpjack_rando::SLOT_SIZE;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::arch::memory_map::PAGE;
use crate::{HugePages, to_usize};

/// Making a longer tile costs more than the mappings that it saves.
pub(super) const TILE: usize = 128 << 10;

pub(super) struct Region {
    pub guest: PhysRange,
    /// Where it begins in a snapshot's memory file, and in a [`PageSet`](super::PageSet).
    pub offset: usize,
    pub page_size: usize,
    mapping: MmapRaw,
    /// Where it begins in `mapping`.
    start: usize,
}

impl Region {
    /// Zeroed memory: the process's own, or else `shared`'s from `offset` on.
    pub fn zeroed(
        guest: PhysRange,
        offset: usize,
        pages: HugePages,
        shared: Option<&File>,
    ) -> Result<Self> {
        let (size, huge_page) = (to_usize(guest.end - guest.start), to_usize(SLOT_SIZE));
        let map_shared = |file: &File| {
            MmapOptions::new()
                .offset(offset as u64)
                .len(size)
                .map_raw(file)
        };
        if pages == HugePages::Reserved {
            // Reserved now, so that a pool that is too small is an error here and no SIGBUS later.
            let map_own = || {
                Ok(MmapOptions::new()
                    .len(size)
                    .huge(Some(21))
                    .map_anon()?
                    .into())
            };
            let mapping = (shared.map_or_else(map_own, map_shared))
                .context(|| {
                    format!(
                        "cannot reserve {} huge pages of 2 MiB for the guest",
                        size / huge_page
                    )
                })
                .help("raise vm.nr_hugepages, or use \"huge_pages\": \"None\"")?;
            return Ok(Self {
                page_size: huge_page,
                ..Self::new(guest, offset, mapping, 0)
            });
        }
        let map_own = || {
            Ok(MmapOptions::new()
                .len(size + huge_page)
                .no_reserve_swap()
                .map_anon()?
                .into())
        };
        let mapping: MmapRaw = (shared.map_or_else(map_own, map_shared))
            .context(|| format!("cannot reserve {} MiB for the guest", size >> 20))
            .help("give it less memory, or raise this process's limit on address space")?;
        // A huge page can back the guest only where host and guest addresses are both aligned.
        let start = shared.map_or(mapping.as_ptr().align_offset(huge_page), |_| 0);
        let region = Self::new(guest, offset, mapping, start);
        if pages == HugePages::Transparent {
            (region.want_huge_pages(0..size))
                .context(|| "this host has no transparent huge pages")
                .help("use \"huge_pages\": \"None\"")?;
        }
        Ok(region)
    }

    /// A private copy of `file` from `offset` on, whose pages are read as they are needed. Of `holes`,
    /// which are ranges of the file, those parts that lie in the region get anonymous memory.
    pub fn of_file(
        guest: PhysRange,
        offset: usize,
        file: &File,
        holes: &[Range<usize>],
    ) -> io::Result<Self> {
        let (size, mut options) = (to_usize(guest.end - guest.start), MmapOptions::new());
        options.offset(offset as u64).len(size).no_reserve_swap();
        // SAFETY: the file could change under a reference, but only a kernel's loader takes any, and
        // no kernel is loaded into restored RAM.
        let mut mapping = unsafe { options.map_copy(file) }?;
        for hole in holes {
            let [start, end] = [hole.start, hole.end].map(|it| it.saturating_sub(offset).min(size));
            if let pages @ [_, ..] = &mut mapping[start..end] {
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
        }
        Ok(Self::new(guest, offset, mapping.into(), 0))
    }

    fn new(guest: PhysRange, offset: usize, mapping: MmapRaw, start: usize) -> Self {
        Self {
            guest,
            offset,
            page_size: to_usize(PAGE),
            mapping,
            start,
        }
    }

    pub fn size(&self) -> usize {
        to_usize(self.guest.end - self.guest.start)
    }

    /// Its first byte in the monitor's address space.
    pub fn host_start(&self) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(self.start)
    }

    /// The same bytes of the region, as offsets in a memory file.
    pub fn in_file(&self, bytes: Range<usize>) -> Range<usize> {
        self.offset + bytes.start..self.offset + bytes.end
    }

    pub fn want_huge_pages(&self, bytes: Range<usize>) -> io::Result<()> {
        (self.mapping).advise_range(Advice::HugePage, self.start + bytes.start, bytes.len())
    }

    /// Covers whole pages with private copies of `tile`, which is [`TILE`] bytes long.
    pub fn tile(&mut self, bytes: Range<usize>, tile: &File) -> io::Result<()> {
        assert!(bytes.end <= self.size());
        for start in bytes.clone().step_by(TILE) {
            // SAFETY: the pages lie in the region's own mapping, which is borrowed exclusively.
            unsafe {
                mmap(
                    self.host_start().add(start).cast(),
                    TILE.min(bytes.end - start),
                    ProtFlags::READ | ProtFlags::WRITE,
                    MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE,
                    tile,
                    0,
                )
            }?;
        }
        Ok(())
    }

    /// Gives whole pages back to the host.
    pub fn release(&self, bytes: Range<usize>, is_shared: bool) -> io::Result<()> {
        let start = self.start + bytes.start;
        // A shared page stays in its file when it is merely unmapped.
        let advice = if is_shared {
            UncheckedAdvice::Remove
        } else {
            UncheckedAdvice::DontNeed
        };
        // SAFETY: the range is guest RAM, which no reference points into. To the monitor this is no
        // different from a write by the guest.
        unsafe { (self.mapping).unchecked_advise_range(advice, start, bytes.len()) }
    }
}
