//! Hot-pluggable memory. It is all mapped from the start, but KVM has only the slots in which a
//! block is plugged, and devices and snapshots only the plugged blocks.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use jumpjack_error::Result;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;

use super::region::Region;
use super::{FIRST_HOT_SLOT, Memory, PageSet};
use crate::{MemoryHotplug, kvm, to_u32, to_usize};

const UNUSED: u8 = 0;
const PLUGGED: u8 = 1;
/// It was plugged, so an earlier snapshot may have bytes for it that it has lost since.
const RELEASED: u8 = 2;

pub(super) struct Blocks {
    start: u64,
    size: usize,
    per_slot: usize,
    /// Only the virtio-mem device changes them.
    states: Box<[AtomicU8]>,
}

impl Blocks {
    pub fn new(start: u64, shape: MemoryHotplug) -> Self {
        Self {
            start,
            size: to_usize(shape.block),
            per_slot: to_usize(shape.slot / shape.block),
            states: (0..shape.total / shape.block)
                .map(|_| UNUSED.into())
                .collect(),
        }
    }

    fn is_plugged(&self, block: usize) -> bool {
        self.states[block].load(Relaxed) == PLUGGED
    }

    fn slot_is_used(&self, slot: usize) -> bool {
        (slot * self.per_slot..(slot + 1) * self.per_slot).any(|it| self.is_plugged(it))
    }

    fn bytes(&self, blocks: &Range<usize>) -> Range<usize> {
        blocks.start * self.size..blocks.end * self.size
    }
}

impl Memory {
    fn hot(&self) -> Option<(&Blocks, &Region)> {
        Some((self.hot.as_ref()?, self.regions.last()?))
    }

    /// False if a range of RAM touches a block that is not plugged.
    pub(super) fn is_usable(&self, start: u64, length: usize) -> bool {
        let Some(blocks) = self.hot.as_ref().filter(|it| start >= it.start) else {
            return true;
        };
        let from = to_usize(start - blocks.start);
        (from / blocks.size..(from + length).div_ceil(blocks.size)).all(|it| blocks.is_plugged(it))
    }

    pub fn block_is_plugged(&self, block: usize) -> bool {
        self.hot.as_ref().is_some_and(|it| it.is_plugged(block))
    }

    /// Plugs or unplugs blocks, as far as KVM lets it. `vm` is absent only in tests.
    pub fn set_plugged(&self, vm: Option<&VmFd>, range: Range<usize>, plug: bool) -> Result<()> {
        let (blocks, region) = self.hot().expect("the device has its memory");
        for slot in range.start / blocks.per_slot..range.end.div_ceil(blocks.per_slot) {
            let whole = slot * blocks.per_slot..(slot + 1) * blocks.per_slot;
            let part = range.start.max(whole.start)..range.end.min(whole.end);
            let was_used = blocks.slot_is_used(slot);
            let is_used =
                plug || (whole.clone()).any(|it| !part.contains(&it) && blocks.is_plugged(it));
            if let Some(vm) = vm.filter(|_| is_used != was_used) {
                let mut slot = self.hot_slot(slot);
                slot.memory_size *= u64::from(is_used);
                // SAFETY: the slot lies in the region's mapping, which outlives the vCPUs.
                unsafe { kvm::set_slot(vm, slot) }?;
            }
            for block in part.clone() {
                let state = &blocks.states[block];
                match (plug, state.load(Relaxed)) {
                    (true, RELEASED) => {
                        self.changed
                            .insert(region.in_file(blocks.bytes(&(block..block + 1))));
                        state.store(PLUGGED, Relaxed);
                    }
                    (true, _) => state.store(PLUGGED, Relaxed),
                    (false, PLUGGED) => state.store(RELEASED, Relaxed),
                    (false, _) => {}
                }
            }
            // While it had the slot, the guest could also touch blocks that it had not plugged.
            if !plug && was_used {
                let bytes = blocks.bytes(if is_used { &part } else { &whole });
                self.release(blocks.start + bytes.start as u64, bytes.len())?;
            }
        }
        Ok(())
    }

    fn hot_slot(&self, slot: usize) -> kvm_userspace_memory_region {
        let (blocks, region) = self.hot().expect("only it has such slots");
        let bytes = blocks.bytes(&(slot * blocks.per_slot..(slot + 1) * blocks.per_slot));
        self.slot(FIRST_HOT_SLOT + to_u32(slot as u64), region, bytes)
    }

    /// The slots that KVM has now, each with its offset in a memory file.
    pub(super) fn hot_slots(&self) -> Vec<(kvm_userspace_memory_region, usize)> {
        let Some((blocks, region)) = self.hot() else {
            return Vec::new();
        };
        let used = (0..blocks.states.len() / blocks.per_slot).filter(|&it| blocks.slot_is_used(it));
        let offset = |slot| region.offset + slot * blocks.per_slot * blocks.size;
        used.map(|it| (self.hot_slot(it), offset(it))).collect()
    }

    /// Takes the blocks that are not plugged out of `pages`.
    pub fn leave_out_unplugged(&self, pages: &PageSet) {
        let Some((blocks, region)) = self.hot() else {
            return;
        };
        for block in (0..blocks.states.len()).filter(|&it| !blocks.is_plugged(it)) {
            pages.remove_words(region.in_file(blocks.bytes(&(block..block + 1))));
        }
    }
}
