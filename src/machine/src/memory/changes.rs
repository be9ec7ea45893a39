//! Which pages a snapshot must hold. Each answer may have too many pages, but never too few.

use jumpjack_error::Result;
use kvm_ioctls::VmFd;

use super::{Memory, PageSet};
use crate::kvm::failed;
use crate::memory_map::PAGE;
use crate::to_usize;

impl Memory {
    /// KVM logs the guest's writes only, so the monitor's own are noted here.
    pub fn note_write(&self, start: u64, length: usize) {
        if self.is_tracked
            && let Some(range) = self.placement.offsets(start, length)
        {
            self.changed.insert(range);
        }
    }

    /// The pages that may differ from the last snapshot, or from the start if there was none.
    pub fn changed_pages(&self, vm: &VmFd) -> Result<&PageSet> {
        if !self.is_tracked {
            self.add_touched_pages(&self.changed);
            return Ok(&self.changed);
        }
        for ((region, offset), slot) in self.placement.regions.iter().zip(0..) {
            // Reading KVM's log clears it, so its pages stay in ours until a snapshot has succeeded.
            let log = vm.get_dirty_log(slot, to_usize(region.end - region.start));
            self.changed
                .merge(*offset, log.map_err(failed("list the changed pages"))?);
        }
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
        // A page in swap is not resident, and would be lost.
        if rustix::system::sysinfo().totalswap > 0 {
            pages.insert(0..self.size());
        }
    }

    fn add_resident_pages(&self, pages: &PageSet) {
        const PAGES_AT_ONCE: usize = 4096;
        let (page, mut flags) = (to_usize(PAGE), [0_u8; PAGES_AT_ONCE]);
        for offset in (0..self.size()).step_by(PAGES_AT_ONCE * page) {
            let length = (self.size() - offset).min(PAGES_AT_ONCE * page);
            let address = self
                .mapping
                .as_mut_ptr()
                .wrapping_add(self.placement.start + offset);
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
