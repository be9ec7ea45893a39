//! The tree of pages, and where they lie in a copy. A change to a type here is a new format.

use std::time::{Duration, SystemTime};

use jumpjack_nbd::Token;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const FORMAT: u16 = 1;
/// The size of a block of the disk, and of a node of the tree.
pub const PAGE: usize = 4096;
pub const FANOUT: u32 = 128;
/// The slots at the start of a copy that hold its last two headers.
pub const HEADERS: u64 = 2;

/// Rises with each primary, and with each recovery.
pub type Ballot = u32;

/// A ballot and a count, both big-endian, so that a page that is sealed later has a greater one.
pub type Nonce = [u8; 12];

/// What a node says of one child. All zeros stand for a child that is all zeros, and has no page.
#[derive(
    Debug,
    Default,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(C)]
pub struct Entry {
    pub nonce: Nonce,
    pub tag: [u8; 16],
    /// Which of its two slots holds it.
    pub side: u8,
    pub reserved: [u8; 3],
}

pub type Node = [Entry; FANOUT as usize];

impl Entry {
    pub fn is_empty(&self) -> bool {
        self.nonce == Nonce::default()
    }
}

/// Level 0 is the disk's blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PageId {
    pub level: u8,
    pub index: u32,
}

impl PageId {
    pub fn block(index: u32) -> Self {
        Self { level: 0, index }
    }

    /// Its ancestor on that `level`, or itself.
    pub fn above(self, level: u8) -> Self {
        let pages = FANOUT.checked_pow((level - self.level).into());
        let index = pages.map_or(0, |it| self.index / it);
        Self { level, index }
    }

    pub fn parent(self) -> Self {
        self.above(self.level + 1)
    }

    /// That of its entry in its parent.
    pub fn place(self) -> usize {
        (self.index % FANOUT) as usize
    }

    pub fn child(self, place: u32) -> Self {
        let (level, index) = (self.level - 1, self.index * FANOUT + place);
        Self { level, index }
    }

    /// The first byte of the disk that depends on it.
    pub fn offset(self) -> u64 {
        u64::from(self.index) * self.span()
    }

    /// How many bytes do.
    pub fn span(self) -> u64 {
        u64::from(FANOUT).pow(self.level.into()) * PAGE as u64
    }
}

/// One version of a page.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Page {
    pub id: PageId,
    pub entry: Entry,
}

/// Every page has two slots. A write never takes the one that the last flush left it in.
#[derive(Clone)]
pub struct Geometry {
    /// The pages of each level, from the blocks up.
    counts: Vec<u32>,
}

impl Geometry {
    pub fn of(blocks: u32) -> Self {
        let mut counts = vec![blocks, blocks.div_ceil(FANOUT)];
        while let Some(count @ 2..) = counts.last() {
            counts.push(count.div_ceil(FANOUT));
        }
        Self { counts }
    }

    pub fn top(&self) -> PageId {
        let level = u8::try_from(self.counts.len() - 1).expect("a tree is low");
        PageId { level, index: 0 }
    }

    pub fn has(&self, page: &Page) -> bool {
        let count = self.counts.get(usize::from(page.id.level));
        count.is_some_and(|&it| page.id.index < it) && page.entry.side < 2
    }

    /// Of the whole copy.
    pub fn slots(&self) -> u64 {
        HEADERS + 2 * self.pages_from(0)
    }

    /// The levels follow each other from the top down, each with one side after the other.
    pub fn slot(&self, Page { id, entry }: &Page) -> u64 {
        let level = usize::from(id.level);
        let side = u64::from(entry.side) * u64::from(self.counts[level]);
        HEADERS + 2 * self.pages_from(level + 1) + side + u64::from(id.index)
    }

    fn pages_from(&self, level: usize) -> u64 {
        self.counts[level..].iter().copied().map(u64::from).sum()
    }
}

/// One state of a volume.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Root {
    /// That of the last primary to make it or take it up.
    pub ballot: Ballot,
    /// How many flushes that changed something have led to it.
    pub flush: u64,
    /// Changes when a rollback is accepted, since a copy's newer pages then belong to no state.
    pub era: Ballot,
    /// Of the top node.
    pub entry: Entry,
    /// As in a [lease](jumpjack_nbd::Lease).
    pub version: Token,
    pub writer: Token,
    /// In seconds since 1970, for people only.
    pub time: u64,
}

impl Root {
    /// The order of states.
    pub fn stamp(&self) -> (Ballot, u64) {
        (self.ballot, self.flush)
    }

    pub fn now() -> u64 {
        (SystemTime::UNIX_EPOCH.elapsed()).map_or(0, |it| it.as_secs())
    }

    /// Such as "flush 7, of 2027-01-01T12:00:00Z".
    pub fn describe(&self) -> String {
        // Later times cannot be written.
        let seconds = Duration::from_secs(self.time.min(250_000_000_000));
        let time = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + seconds);
        format!("flush {}, of {time}", self.flush)
    }
}

/// What a copy says of itself. It is authentic, but may be old, so it never proves freshness.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub root: Root,
    /// The copy has every page of the root's tree whose nonce is no greater.
    pub whole: Nonce,
}

impl Header {
    /// Of the tree of `root`, the copy may lack the pages with greater nonces.
    pub fn holds_of(header: Option<&Self>, root: &Root) -> Nonce {
        (header.filter(|it| it.root.era == root.era)).map_or_else(Nonce::default, |it| it.whole)
    }
}

pub fn empty_node() -> Box<Node> {
    Box::new(Node::new_zeroed())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_slot_belongs_to_one_side_of_one_page() {
        assert_eq!(size_of::<Node>(), PAGE);
        for blocks in [1, 128, 129, 128 * 128 + 1] {
            let geometry = Geometry::of(blocks);
            let mut slots = BTreeSet::from_iter(0..HEADERS);
            for (level, &count) in (0..).zip(&geometry.counts) {
                for (index, side) in (0..count).flat_map(|it| [(it, 0), (it, 1)]) {
                    let entry = Entry {
                        side,
                        ..Entry::default()
                    };
                    assert!(slots.insert(geometry.slot(&Page {
                        id: PageId { level, index },
                        entry
                    })));
                }
            }
            assert!(slots.into_iter().eq(0..geometry.slots()));
            assert_eq!(
                PageId::block(blocks - 1).above(geometry.top().level),
                geometry.top()
            );
        }
    }
}
