//! Addresses of different kinds, as different types.

use std::fmt;
use std::ops::{Add, Range, Sub};

/// One mebibyte.
pub const MIB: u64 = 1 << 20;
/// One gibibyte.
pub const GIB: u64 = 1 << 30;
/// The step of both bases: the kernel maps itself with pages of this size.
pub const SLOT_SIZE: u64 = 2 * MIB;

/// Where physical address 0 lies in the kernel's link-time view.
pub(crate) const KERNEL_MAP: u64 = 0xffff_ffff_8000_0000;
/// A slid kernel must end within this much of [`KERNEL_MAP`]; modules come next.
pub(crate) const KERNEL_WINDOW: u64 = GIB;

/// A guest-physical address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PhysAddr(pub u64);

/// A range of guest-physical addresses.
pub type PhysRange = Range<PhysAddr>;

impl Add<u64> for PhysAddr {
    type Output = Self;

    /// Saturates, since sizes come from files and command lines.
    fn add(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }
}

impl Sub for PhysAddr {
    type Output = u64;

    /// The distance from `start`, or 0 if that is higher.
    fn sub(self, start: Self) -> u64 {
        self.0.saturating_sub(start.0)
    }
}

impl PhysAddr {
    /// The next multiple of `step`.
    #[must_use]
    pub fn align_up(self, step: u64) -> Self {
        Self(self.0.checked_next_multiple_of(step).unwrap_or(u64::MAX))
    }

    /// The previous multiple of `step`.
    #[must_use]
    pub fn align_down(self, step: u64) -> Self {
        Self(self.0 - self.0 % step)
    }
}

/// How far the kernel's virtual addresses lie above their link-time values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slide(pub u32);

impl fmt::Debug for Slide {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Slide(secret)")
    }
}
