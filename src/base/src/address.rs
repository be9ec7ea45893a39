//! Guest-physical addresses, and sizes.

use std::ops::{Add, Range, Sub};

/// One mebibyte.
pub const MIB: u64 = 1 << 20;
/// One gibibyte.
pub const GIB: u64 = 1 << 30;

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
