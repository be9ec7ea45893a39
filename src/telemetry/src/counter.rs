//! Counters, which belong to the thing that they count.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

/// A group's counts, by name.
pub type Counts = BTreeMap<&'static str, u64>;

/// How often something has happened since the last report.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// For a static.
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Counts one.
    pub fn bump(&self) {
        self.add(1);
    }

    /// Counts several.
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Ordering::Relaxed);
    }

    /// The count, which then starts again from 0.
    pub fn take(&self) -> u64 {
        self.0.swap(0, Ordering::Relaxed)
    }
}

/// Declares a group of counters that are reported under their own names.
///
/// ```
/// jumpjack_telemetry::counters! {
///     struct Disk { reads, writes }
/// }
/// let disk = Disk::default();
/// disk.reads.bump();
/// assert_eq!(disk.take(), [("reads", 1), ("writes", 0)].into());
/// assert_eq!(disk.take()["reads"], 0);
/// ```
#[macro_export]
macro_rules! counters {
    ($(#[$doc:meta])* $visibility:vis struct $group:ident { $($name:ident),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Debug, Default)]
        $visibility struct $group {
            $($visibility $name: $crate::Counter),+
        }

        impl $group {
            $visibility fn take(&self) -> $crate::Counts {
                [$((stringify!($name), self.$name.take())),+].into()
            }
        }
    };
}
