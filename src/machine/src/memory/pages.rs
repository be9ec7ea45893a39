//! Sets of pages.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zerocopy::FromZeros;

const PAGE: usize = 4096;

/// Some of the 4 KiB pages of RAM, by their offsets in it. A size in MiB fills whole words.
pub(crate) struct PageSet(Box<[AtomicU64]>);

impl PageSet {
    /// The set takes no memory until it is used.
    pub fn empty(ram_size: usize) -> Self {
        let words = <[AtomicU64]>::new_box_zeroed_with_elems(ram_size / PAGE / 64);
        Self(words.expect("it is far smaller than the RAM, which was mapped"))
    }

    /// Adds every page that `bytes` touch.
    pub fn insert(&self, bytes: Range<usize>) {
        let (mut page, end) = (bytes.start / PAGE, bytes.end.div_ceil(PAGE));
        while page < end {
            let count = (64 - page % 64).min(end - page);
            self.0[page / 64].fetch_or(u64::MAX >> (64 - count) << (page % 64), Relaxed);
            page += count;
        }
    }

    /// Takes out the page that holds the byte at `offset`.
    pub fn remove(&self, offset: usize) {
        let page = offset / PAGE;
        self.0[page / 64].fetch_and(!(1 << (page % 64)), Relaxed);
    }

    /// Takes out `bytes`, which begin and end at multiples of 256 KiB.
    pub fn remove_words(&self, bytes: Range<usize>) {
        let words = &self.0[bytes.start / PAGE / 64..bytes.end / PAGE / 64];
        words.iter().for_each(|word| word.store(0, Relaxed));
    }

    /// Adds the pages of a bitmap that begins at `offset`.
    pub fn merge(&self, offset: usize, bitmap: impl IntoIterator<Item = u64>) {
        for (word, bits) in self.0[offset / PAGE / 64..].iter().zip(bitmap) {
            word.fetch_or(bits, Relaxed);
        }
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|word| word.store(0, Relaxed));
    }

    /// The bytes of each run of pages, cut at every multiple of 256 KiB.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().enumerate().flat_map(|(index, word)| {
            let mut bits = word.load(Relaxed);
            std::iter::from_fn(move || {
                let first = bits.trailing_zeros();
                let end = first + bits.checked_shr(first)?.trailing_ones();
                bits &= u64::MAX.checked_shl(end).unwrap_or(0);
                let offset = |bit: u32| (index * 64 + bit as usize) * PAGE;
                Some(offset(first)..offset(end))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_runs_are_just_the_pages_that_were_touched(
            ranges in prop::collection::vec((0..1_usize << 20, 1..1_usize << 20), 0..4)
        ) {
            let (set, mut expected) = (PageSet::empty(2 << 20), BTreeSet::new());
            for (start, length) in ranges {
                set.insert(start..start + length);
                expected.extend(start / PAGE..=(start + length - 1) / PAGE);
            }
            let pages = set.runs().flat_map(|run| run.start / PAGE..run.end / PAGE);
            prop_assert!(pages.eq(expected));
        }
    }
}
