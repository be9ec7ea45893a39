//! Files that are mapped into the guest above all of its RAM. No snapshot holds their bytes.

use std::fs::File;
use std::io;

use jumpjack_base::{GIB, PhysAddr, PhysRange};
use jumpjack_error::{Context, Error, Result};
use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::{FIRST_HOT_SLOT, FIRST_WINDOW_SLOT, Memory};
use crate::arch::memory_map::check_addressable;
use crate::{kvm, lock, to_usize};

/// A window's size is a multiple of this, which is the least that Linux takes as device memory.
pub(crate) const WINDOW_UNIT: u64 = 2 << 20;

pub(super) struct Window {
    guest: PhysRange,
    slot: u32,
    _mapping: MmapRaw,
}

/// What a window shows.
pub(crate) struct View<'a> {
    pub file: &'a File,
    /// Zeros follow, up to a whole [`WINDOW_UNIT`].
    pub length: u64,
    pub is_read_only: bool,
}

impl Memory {
    /// Shows a file to the guest at `start`, or else at the lowest place that is free.
    pub fn open_window(&self, vm: &VmFd, start: Option<PhysAddr>, view: &View) -> Result<PhysAddr> {
        let (mut windows, size) = (
            lock(&self.windows),
            view.length.next_multiple_of(WINDOW_UNIT),
        );
        let is_free = |start: &PhysAddr| {
            let end = PhysAddr(start.0.saturating_add(size));
            *start >= self.first_window
                && (windows.iter()).all(|it| it.guest.end <= *start || end <= it.guest.start)
        };
        let after_others = windows.iter().map(|it| it.guest.end.align_up(GIB));
        let lowest = after_others
            .chain([self.first_window])
            .filter(is_free)
            .min();
        let start = (start.or(lowest).filter(is_free))
            .ok_or_else(|| Error::new("its addresses are taken"))?;
        check_addressable(PhysAddr(start.0.saturating_add(size)))?;
        let slot = (FIRST_WINDOW_SLOT..FIRST_HOT_SLOT)
            .find(|&slot| windows.iter().all(|it| it.slot != slot));
        let slot = slot.expect("there are more slots than devices");
        let (mapping, host_start) = map(view, to_usize(size)).context(|| "cannot map its file")?;
        let region = kvm_userspace_memory_region {
            slot,
            flags: if view.is_read_only {
                KVM_MEM_READONLY
            } else {
                0
            },
            guest_phys_addr: start.0,
            memory_size: size,
            userspace_addr: host_start as u64,
        };
        // SAFETY: the window keeps the mapping until KVM has let go of it, or the vCPUs have ended.
        unsafe { kvm::set_slot(vm, region) }?;
        windows.push(Window {
            guest: start..start + size,
            slot,
            _mapping: mapping,
        });
        Ok(start)
    }

    pub fn close_window(&self, vm: &VmFd, start: PhysAddr) -> Result<()> {
        let mut windows = lock(&self.windows);
        let Some(place) = windows.iter().position(|it| it.guest.start == start) else {
            return Ok(());
        };
        let empty = kvm_userspace_memory_region {
            slot: windows[place].slot,
            ..Default::default()
        };
        // SAFETY: a slot of no size gives the guest nothing.
        unsafe { kvm::set_slot(vm, empty) }?;
        windows.swap_remove(place);
        Ok(())
    }
}

/// Returns the address of the file in the mapping too. It is aligned, so that huge pages can back it.
fn map(view: &View, size: usize) -> io::Result<(MmapRaw, usize)> {
    let unit = to_usize(WINDOW_UNIT);
    let mapping = MmapRaw::from(
        MmapOptions::new()
            .len(size + unit)
            .no_reserve_swap()
            .map_anon()?,
    );
    let start = mapping
        .as_mut_ptr()
        .wrapping_add(mapping.as_ptr().align_offset(unit));
    let mut protection = ProtFlags::READ;
    protection.set(ProtFlags::WRITE, !view.is_read_only);
    let (length, flags) = (to_usize(view.length), MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: the pages lie in the new mapping, and no reference ever points into them.
    unsafe { mmap(start.cast(), length, protection, flags, view.file, 0) }?;
    Ok((mapping, start.expose_provenance()))
}
