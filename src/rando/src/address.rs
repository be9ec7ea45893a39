//! The kernel's place in the virtual address space.

use std::fmt;

use jumpjack_base::{GIB, MIB};

/// The step of both bases: the kernel maps itself with pages of this size.
pub const SLOT_SIZE: u64 = 2 * MIB;

/// Where physical address 0 lies in the kernel's link-time view.
pub(crate) const KERNEL_MAP: u64 = 0xffff_ffff_8000_0000;
/// A slid kernel must end within this much of [`KERNEL_MAP`]; modules come next.
pub(crate) const KERNEL_WINDOW: u64 = GIB;

/// How far the kernel's virtual addresses lie above their link-time values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slide(pub u32);

impl fmt::Debug for Slide {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Slide(secret)")
    }
}
