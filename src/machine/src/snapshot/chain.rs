//! A whole snapshot and the diffs since. Any program may merge those, so the state file has a
//! checksum of each page that they hold.

use jumpjack_error::{Error, Result};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::marks::{MERGE_IN_ORDER, Marks, Ram, Stamp, is_mark, page_of};
pub(super) use super::schema::{Chain, PageSum};
use crate::arch::memory_map::{DIFF_TRAIL, PAGE};
use crate::memory::{Memory, PageSet};
use crate::to_usize;

/// Each page costs a round trip to a page server.
const SAMPLE_SIZE: usize = 64;
/// So many pages of the trail are signed in turn. Of the others, each diff signs a few at random.
const TURNS: u64 = 16;
const RANDOM_SIGNATURES: usize = 4;

/// The checksums of the pages in `bytes`, which begin at `offset`.
pub(super) fn page_sums(bytes: &[u8], offset: usize) -> impl Iterator<Item = PageSum> {
    let page = to_usize(PAGE);
    let pages = bytes.chunks(page).zip((offset..).step_by(page));
    pages
        .filter(|(_, at)| !is_mark(*at))
        .map(move |(bytes, at)| PageSum {
            number: u32::try_from(at / page).unwrap_or(u32::MAX).into(),
            checksum: crc32fast::hash(bytes).into(),
        })
}

pub(super) fn digest(sums: &[PageSum]) -> U32 {
    crc32fast::hash(sums.as_bytes()).into()
}

/// How many of a chain's pages are compared with their checksums.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scrutiny {
    Every,
    Sample,
    /// Only those that show which diffs have been merged.
    Trail,
}

impl Chain {
    /// That of a guest's first snapshot, where this is a diff.
    pub(super) fn beginning_with(origin: Stamp) -> Self {
        Self {
            origin,
            length: 0,
            sums: Vec::new(),
        }
    }

    /// The chain of the diff that follows the snapshot `parent`, before its pages are added.
    pub(super) fn after(parent: Stamp, chain: Option<&Self>) -> Self {
        let mut chain = chain.map_or_else(|| Self::beginning_with(parent), Self::clone);
        chain.length = chain.length.wrapping_add(1);
        chain
    }

    /// Changes a page that the next fifteen diffs leave alone, so that even a sample shows a skip. The
    /// random ones, which a sibling's diff is unlikely to share, show that this diff is in a file.
    pub(super) fn sign(&mut self, memory: &Memory, stamp: Stamp, changed: &PageSet) {
        let others = (DIFF_TRAIL.end - DIFF_TRAIL.start) / PAGE - TURNS;
        let random = stamp.as_bytes().iter().take(RANDOM_SIGNATURES);
        let random = random.map(|&byte| TURNS + u64::from(byte) % others);
        for page in random.chain([u64::from(self.length) % TURNS]) {
            let place = DIFF_TRAIL.start + page * PAGE;
            memory.write(place, stamp.as_bytes());
            changed.insert(page_of(place));
        }
        let mut bytes = vec![0; trail().len()];
        memory.copy_out(trail().start, &mut bytes);
        self.add(page_sums(&bytes, trail().start).collect());
    }

    pub(super) fn add(&mut self, mut newer: Vec<PageSum>) {
        newer.append(&mut self.sums);
        newer.sort_by_key(|sum| sum.number.get());
        newer.dedup_by_key(|sum| sum.number.get());
        self.sums = newer;
    }

    pub(super) fn verify(&self, ram: &impl Ram, scrutiny: Scrutiny) -> Result<()> {
        let step = match scrutiny {
            Scrutiny::Every => 1,
            Scrutiny::Sample => self.sums.len().div_ceil(SAMPLE_SIZE),
            Scrutiny::Trail => usize::MAX,
        };
        let mut page = vec![0; to_usize(PAGE)];
        // A merge that stops has most likely missed the last page.
        for (index, sum) in self.sums.iter().rev().enumerate() {
            let offset = sum.number.get() as usize * page.len();
            if index % step != 0 && !trail().contains(&offset) {
                continue;
            }
            ram.read_into(&mut page, offset)?;
            if crc32fast::hash(&page) != sum.checksum.get() {
                return Err(Error::new(
                    "it has stale pages: a diff was skipped or merged in part, or one of another snapshot is in it",
                )
                .help(MERGE_IN_ORDER));
            }
        }
        Ok(())
    }
}

fn trail() -> std::ops::Range<usize> {
    page_of(DIFF_TRAIL.start).start..page_of(DIFF_TRAIL.end).start
}

/// Fails unless `ram` is the memory of the snapshot `stamp`.
pub(super) fn check(
    ram: &impl Ram,
    (stamp, chain): (Stamp, Option<&Chain>),
    scrutiny: Scrutiny,
) -> Result<()> {
    let marks = Marks::read(ram)?;
    marks.check(stamp, chain.map_or(stamp, |chain| chain.origin))?;
    match chain {
        Some(chain) if marks.seal == stamp => chain.verify(ram, Scrutiny::Trail),
        Some(chain) => chain.verify(ram, scrutiny),
        None => Ok(()),
    }
}
