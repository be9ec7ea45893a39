//! How much of a kernel's code moves, and why the rest does not.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Kernel;

/// Bytes of code between `_stext` and `_etext`, padding aside.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Census {
    /// All of it.
    pub code: u32,
    /// Fixed: the boot code, which holds the entry point.
    pub boot: u32,
    /// Fixed: the entry code, which page table isolation maps into every process.
    pub entry: u32,
    /// Fixed: return thunks whose exact address bits a CPU mitigation depends on.
    pub pinned_thunks: u32,
    /// Fixed: whatever else the linker script puts behind the entry code.
    pub behind_entry: u32,
    /// Moves, but in blocks of several functions: assembly files and ranges such as `.sched.text`.
    pub in_blocks: u32,
}

impl Census {
    /// The census of a kernel that was opened for function shuffling.
    pub fn of(kernel: &Kernel) -> Option<Self> {
        Self::read_from_bytes(kernel.plan.as_ref()?.array(1).as_bytes()).ok()
    }

    /// The bytes that keep their distance from `_stext`.
    pub fn fixed(&self) -> u64 {
        [self.boot, self.entry, self.pinned_thunks, self.behind_entry]
            .into_iter()
            .map(u64::from)
            .sum()
    }
}
