//! Which pages a snapshot must hold. Each answer may have too many pages, but never too few.

use jumpjack_error::Result;
use kvm_ioctls::VmFd;

use super::{Memory, PageSet};
use crate::arch::memory_map::PAGE;
use crate::kvm::failed;
use crate::to_usize;

impl Memory {
    /// KVM logs the guest's writes only, so the monitor's own are noted here.
    pub fn note_write(&self, start: u64, length: usize) {
        if self.is_tracked
            && let Some((region, bytes)) = self.locate(start, length)
        {
            self.changed.insert(region.in_file(bytes));
        }
    }

    /// The pages that may differ from the last snapshot, or from the start if there was none.
    pub fn changed_pages(&self, vm: &VmFd) -> Result<&PageSet> {
        if self.is_tracked {
            let offsets = self.regions.iter().map(|region| region.offset);
            for (slot, offset) in self
                .slots()
                .into_iter()
                .zip(offsets)
                .chain(self.hot_slots())
            {
                // Reading KVM's log clears it, so its pages stay in ours until a snapshot has succeeded.
                let log = vm.get_dirty_log(slot.slot, to_usize(slot.memory_size));
                (self.changed).merge(offset, log.map_err(failed("list the changed pages"))?);
            }
        } else {
            self.add_touched_pages(&self.changed);
        }
        self.leave_out_unplugged(&self.changed);
        Ok(&self.changed)
    }

    /// Whether those are always all the pages that hold anything but zeros.
    pub fn has_every_page_in_diffs(&self) -> bool {
        self.began_empty && !self.is_tracked
    }

    /// The pages that may hold anything but zeros.
    pub fn used_pages(&self) -> PageSet {
        let pages = PageSet::empty(self.size());
        if self.began_empty {
            self.add_touched_pages(&pages);
        } else {
            pages.insert(0..self.size());
        }
        self.leave_out_unplugged(&pages);
        pages
    }

    /// The pages that take the host's memory now.
    pub fn resident_pages(&self) -> PageSet {
        let pages = PageSet::empty(self.size());
        self.add_resident_pages(&pages);
        pages
    }

    fn add_touched_pages(&self, pages: &PageSet) {
        self.add_resident_pages(pages);
        // A page in swap is not resident, and would be lost. So would a reserved huge page that only
        // a back end has touched, since for those Linux looks at this process's own page tables.
        let is_huge = self.regions[0].page_size > to_usize(PAGE);
        if rustix::system::sysinfo().totalswap > 0 || is_huge && self.shared.is_some() {
            pages.insert(0..self.size());
        }
    }

    fn add_resident_pages(&self, pages: &PageSet) {
        const PAGES_AT_ONCE: usize = 4096;
        let (page, mut flags) = (to_usize(PAGE), [0_u8; PAGES_AT_ONCE]);
        let pieces = self.regions.iter().flat_map(|region| {
            let starts = (0..region.size()).step_by(PAGES_AT_ONCE * page);
            starts.map(move |start| (region, start))
        });
        for (region, start) in pieces {
            let length = (region.size() - start).min(PAGES_AT_ONCE * page);
            let (address, offset) = (
                region.host_start().wrapping_add(start),
                region.offset + start,
            );
            // SAFETY: the call reads no memory, and writes one flag for each page, which fit.
            if unsafe { libc::mincore(address.cast(), length, flags.as_mut_ptr()) } != 0 {
                flags.fill(1);
            }
            let word = |flags: &[u8]| {
                flags
                    .iter()
                    .rfold(0, |word, flag| word << 1 | u64::from(flag & 1))
            };
            pages.merge(offset, flags[..length / page].chunks(64).map(word));
        }
    }
}
