//! The guest RAM that a kernel may be put in.

use crate::address::SLOT_SIZE;
use crate::bytes::low_word;
use crate::cmdline::{CommandLine, size};
use crate::{GIB, PhysAddr, PhysRange};

const PAGE: u64 = 4096;
/// With four levels of page tables, Linux cannot run from higher up.
const HIGHEST: PhysAddr = PhysAddr(1 << 46);
const EVERYTHING_ABOVE: PhysAddr = PhysAddr(u64::MAX);

/// Guest RAM, less whatever has been set aside.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FreeRam {
    /// Ascending and disjoint. Neighbours are not joined: a kernel must lie in one E820 entry.
    ranges: Vec<PhysRange>,
}

impl FreeRam {
    /// Starts from the RAM entries of the guest's E820 map.
    pub fn new(ram: impl IntoIterator<Item = PhysRange>) -> Self {
        let mut free = Self { ranges: Vec::new() };
        for range in ram {
            free.reserve(range.clone());
            free.ranges.push(range);
        }
        free.ranges.sort_by_key(|range| range.start);
        free.reserve(HIGHEST..EVERYTHING_ABOVE);
        free
    }

    /// Sets `taken` aside.
    pub fn reserve(&mut self, taken: PhysRange) {
        if taken.is_empty() {
            return;
        }
        let around = |range: &PhysRange| {
            [
                range.start..range.end.min(taken.start),
                range.start.max(taken.end)..range.end,
            ]
        };
        self.ranges = self
            .ranges
            .iter()
            .flat_map(around)
            .filter(|range| !range.is_empty())
            .collect();
    }

    /// Sets aside the highest page-aligned `size` bytes that end at or below `limit`.
    pub fn take_highest(&mut self, size: u64, limit: PhysAddr) -> Option<PhysRange> {
        let start = self.ranges.iter().rev().find_map(|range| {
            let start = PhysAddr(range.end.min(limit).0.checked_sub(size)?).align_down(PAGE);
            (start >= range.start).then_some(start)
        })?;
        self.reserve(start..(start + size).align_up(PAGE));
        Some(start..start + size)
    }

    /// Whether all of `wanted` is free, in one piece.
    pub fn holds(&self, wanted: &PhysRange) -> bool {
        self.ranges
            .iter()
            .any(|range| range.start <= wanted.start && wanted.end <= range.end)
    }

    /// Sets aside what `mem=`, `memmap=` and requests for 1 GiB pages take from the kernel.
    pub fn obey(&mut self, line: &CommandLine) {
        let mut exact_map = None;
        let (mut page_size, mut gigabyte_pages) = (None, 0);
        for (name, value) in line.parameters() {
            let Some(value) = value else { continue };
            let amount = size(value).map(|(amount, _)| amount);
            match name {
                "mem" => self.cap(amount.unwrap_or(0)),
                "memmap" => value
                    .split(',')
                    .for_each(|entry| self.obey_memmap(entry, &mut exact_map)),
                "hugepagesz" | "default_hugepagesz" => page_size = amount,
                "hugepages" if page_size == Some(GIB) => gigabyte_pages = amount.unwrap_or(0),
                _ => {}
            }
        }
        if let Some(usable) = exact_map {
            let mut unlisted = Self::new([PhysAddr(0)..HIGHEST]);
            usable.into_iter().for_each(|range| unlisted.reserve(range));
            unlisted
                .ranges
                .into_iter()
                .for_each(|range| self.reserve(range));
        }
        self.spare_gigabytes(gigabyte_pages);
    }

    fn cap(&mut self, limit: u64) {
        if limit > 0 {
            self.reserve(PhysAddr(limit)..EVERYTHING_ABOVE);
        }
    }

    fn obey_memmap(&mut self, entry: &str, exact_map: &mut Option<Vec<PhysRange>>) {
        if entry.starts_with("exactmap") {
            *exact_map = Some(Vec::new());
        }
        let Some((length, rest)) = size(entry) else {
            return;
        };
        let range = || {
            let start = PhysAddr(size(&rest[1..]).map_or(0, |(start, _)| start));
            start..start + length
        };
        match rest.bytes().next() {
            Some(b'#' | b'$' | b'!' | b'%') => self.reserve(range()),
            Some(b'@') => exact_map.iter_mut().for_each(|usable| usable.push(range())),
            _ => self.cap(length),
        }
    }

    /// A kernel in the middle of an aligned gigabyte would spoil it as a huge page.
    fn spare_gigabytes(&mut self, mut count: u64) {
        for range in self.ranges.clone() {
            let start = range.start.align_up(GIB);
            let spared = count.min((range.end - start) / GIB);
            self.reserve(start..start + spared * GIB);
            count -= spared;
        }
    }

    /// For each free range, its first slot at or above `floor` and its number of slots.
    pub(crate) fn slots(
        &self,
        floor: PhysAddr,
        size: u64,
    ) -> impl Iterator<Item = (PhysAddr, u32)> {
        self.ranges.iter().filter_map(move |range| {
            let first = range.start.max(floor).align_up(SLOT_SIZE);
            let spare = (range.end - first).checked_sub(size)?;
            Some((first, low_word(spare / SLOT_SIZE + 1)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;

    fn free_mib(total: u64, line: &str) -> Vec<(u64, u64)> {
        let mut free = FreeRam::new([PhysAddr(MIB)..PhysAddr(total * MIB)]);
        free.obey(&CommandLine::new(line));
        free.ranges
            .iter()
            .map(|range| (range.start.0 / MIB, range.end.0 / MIB))
            .collect()
    }

    #[test]
    fn the_lowest_limit_caps_the_memory() {
        assert_eq!(free_mib(512, "mem=256M memmap=128M mem=300M"), [(1, 128)]);
        assert_eq!(
            free_mib(512, "mem=nopentium mem=0 mem -- mem=64M"),
            [(1, 512)]
        );
    }

    #[test]
    fn every_reserving_memmap_is_kept_clear() {
        let line = "memmap=8M$32M,8M#64M memmap=8M!96M memmap=\"8M%128M-1+2\" memmap=8M$160M memmap=8M@200M";
        assert_eq!(
            free_mib(256, line),
            [
                (1, 32),
                (40, 64),
                (72, 96),
                (104, 128),
                (136, 160),
                (168, 256)
            ]
        );
    }

    #[test]
    fn an_exact_map_leaves_only_what_it_lists() {
        assert_eq!(
            free_mib(512, "memmap=exactmap memmap=640K@0,63M@1M,64M@128M"),
            [(1, 64), (128, 192)]
        );
    }

    #[test]
    fn requested_gigabyte_pages_are_spared() {
        assert_eq!(
            free_mib(3072, "hugepagesz=1G hugepages=1"),
            [(1, 1024), (2048, 3072)]
        );
        assert_eq!(free_mib(3072, "hugepagesz=2M hugepages=1"), [(1, 3072)]);
    }
}
