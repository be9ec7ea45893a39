//! Counters, which belong to the thing that they count.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Timing;

/// A group's counts, by name. A name with a dot, as in `read_agg.sum_us`, is that of a nested field.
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
    #[inline]
    pub fn bump(&self) {
        self.add(1);
    }

    /// Counts several.
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Ordering::Relaxed);
    }

    /// The count, which then starts again from 0.
    pub fn take(&self) -> u64 {
        self.0.swap(0, Ordering::Relaxed)
    }
}

/// The work of [`counters!`](crate::counters), which all groups share to keep the monitor small.
#[doc(hidden)]
#[inline(never)]
pub fn take_group(names: &'static str, counters: &[&Counter], timings: &[&Timing]) -> Counts {
    let mut values =
        (counters.iter().map(|it| it.take())).chain(timings.iter().flat_map(|it| it.take()));
    let mut counts = Counts::new();
    for name in names.split_terminator(' ') {
        counts.insert(name, values.next().unwrap_or(0));
    }
    counts
}

/// Declares a group of counters that are reported under their own names.
///
/// Each of the `timings` is a [`Timing`]. The `zeros` are Firecracker's fields for what cannot happen here.
///
/// ```
/// jumpjack_telemetry::counters! {
///     struct Disk { reads, writes }
///     timings { seek }
///     zeros { jams }
/// }
/// let disk = Disk::default();
/// disk.reads.bump();
/// let times = [("seek.min_us", 0), ("seek.max_us", 0), ("seek.sum_us", 0)];
/// let counts = [("reads", 1), ("writes", 0), ("jams", 0)];
/// assert_eq!(disk.take(), counts.into_iter().chain(times).collect());
/// assert_eq!(disk.take()["reads"], 0);
/// ```
#[macro_export]
macro_rules! counters {
    (
        $(#[$doc:meta])* $visibility:vis struct $group:ident { $($name:ident),* $(,)? }
        $(timings { $($timing:ident),+ $(,)? })?
        $(zeros { $($zero:ident),+ $(,)? })?
    ) => {
        $(#[$doc])*
        #[derive(Debug, Default)]
        $visibility struct $group {
            $($visibility $name: $crate::Counter,)*
            $($($visibility $timing: $crate::Timing,)+)?
        }

        impl $group {
            $visibility fn take(&self) -> $crate::Counts {
                let names = concat!(
                    $(stringify!($name), " ",)*
                    $($(
                        stringify!($timing), ".min_us ",
                        stringify!($timing), ".max_us ",
                        stringify!($timing), ".sum_us ",
                    )+)?
                    $($(stringify!($zero), " ",)+)?
                );
                $crate::take_group(names, &[$(&self.$name),*], &[$($(&self.$timing),+)?])
            }
        }
    };
}
