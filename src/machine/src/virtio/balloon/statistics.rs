//! What a guest says of its memory.

use std::collections::BTreeMap;

use crate::virtio::buffers::Buffers;

/// By their tags in the virtio specification, under the names of Firecracker's API.
const NAMES: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kill",
    "alloc_stall",
    "async_scan",
    "direct_scan",
    "async_reclaim",
    "direct_reclaim",
];
/// Later kernels have more tags, but not nearly so many.
const MAX_ENTRIES: usize = 256;

/// How far a balloon has got. Every figure but the target is the guest's own word.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct BalloonStatistics {
    /// The pages of 4 KiB that the guest is asked to give up.
    pub target_pages: u32,
    /// Those that it has given up.
    pub actual_pages: u32,
    /// Its latest figures, such as `free_memory`. Amounts of memory are in bytes.
    pub guest: BTreeMap<&'static str, u64>,
}

/// The latest value under each tag that is known.
pub(super) type Figures = [Option<u64>; NAMES.len()];

pub(super) fn read(buffer: &mut Buffers, figures: &mut Figures) {
    let mut entry = [0; 10];
    for _ in 0..MAX_ENTRIES {
        let Some(()) = buffer.copy_to(&mut entry) else {
            break;
        };
        let [low, high, value @ ..] = entry;
        if let Some(figure) = figures.get_mut(usize::from(u16::from_le_bytes([low, high]))) {
            *figure = Some(u64::from_le_bytes(value));
        }
    }
}

pub(super) fn by_name(figures: &Figures) -> BTreeMap<&'static str, u64> {
    NAMES
        .into_iter()
        .zip(figures)
        .filter_map(|(name, figure)| Some((name, (*figure)?)))
        .collect()
}
