//! What a memory file says of itself. It can have no header, so this lies in RAM that the guest does
//! not use. Each mark has a page to itself, so that a diff can hold it or leave it to the base.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use jumpjack_base::PhysAddr;
use jumpjack_error::{Error, Result};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub(super) use super::schema::Stamp;
use crate::arch::memory_map::{PAGE, SNAPSHOT_LABEL, SNAPSHOT_ORIGIN, SNAPSHOT_OWNER};
use crate::memory::Memory;
use crate::{random_bytes, to_usize};

/// Format 1 has this as its whole label, in every file but a diff that needs a base.
pub(super) const MAGIC: Stamp = Stamp(*b"jumpjack memory\n");
const MAX_PARENTS: usize = 128;
pub(super) const MERGE_IN_ORDER: &str =
    "merge every diff up to this snapshot into its base, in order, with `jumpjack snapshot merge`";

/// A guest's RAM, in a machine or in a file.
pub(super) trait Ram {
    fn read_into(&self, bytes: &mut [u8], offset: usize) -> io::Result<()>;
}

impl Ram for File {
    fn read_into(&self, bytes: &mut [u8], offset: usize) -> io::Result<()> {
        self.read_exact_at(bytes, offset as u64)
    }
}

impl Ram for Memory {
    fn read_into(&self, bytes: &mut [u8], offset: usize) -> io::Result<()> {
        if offset + bytes.len() > self.size() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.copy_out(offset, bytes);
        Ok(())
    }
}

impl Stamp {
    pub(super) const BLANK: Self = Self([0; 16]);

    pub fn new() -> Result<Self> {
        random_bytes().map(Self)
    }

    /// What a file has while this diff is being merged into it.
    pub(super) fn unfinished(self) -> Self {
        Self(self.0.map(|byte| !byte))
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", u128::from_be_bytes(self.0) >> 64)
    }
}

/// The mark of the last snapshot that went into a file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Label {
    pub stamp: Stamp,
    magic: Stamp,
    /// The whole snapshot that its chain of diffs begins with, which may be itself.
    pub origin: Stamp,
    /// Of a diff: the CRC-32 of its pages' checksums, which shows if holes have come or gone.
    pub digest: U32,
    /// Of a diff: not 0 if it has only some of the pages that are in use.
    pub needs_base: U32,
    /// Of a diff: how many there have been since the origin, with itself.
    pub length: U32,
    /// Of a diff: the snapshots that it can be merged into, oldest first, and then blanks.
    parents: [Stamp; MAX_PARENTS],
}

impl Label {
    /// Of too many `parents`, it keeps the first and the latest.
    pub fn new(stamp: Stamp, origin: Stamp, parents: &[Stamp]) -> Self {
        let mut label = Self {
            stamp,
            origin,
            magic: MAGIC,
            ..Self::new_zeroed()
        };
        let rest = parents
            .iter()
            .skip(1 + parents.len().saturating_sub(MAX_PARENTS));
        for (place, parent) in (label.parents.iter_mut()).zip(parents.iter().take(1).chain(rest)) {
            *place = *parent;
        }
        label
    }

    pub fn parents(&self) -> impl Iterator<Item = Stamp> {
        (self.parents.into_iter()).take_while(|parent| *parent != Stamp::BLANK)
    }
}

pub(super) struct Marks {
    pub label: Label,
    /// As the label's, but left out of a diff that needs a base. Format 1 has its stamp here.
    pub origin: Stamp,
    /// Beside that: the last diff that is known to have been merged rightly.
    pub seal: Stamp,
    /// The origin once more, but left out of every diff.
    pub owner: Stamp,
}

impl Marks {
    pub fn read(ram: &impl Ram) -> io::Result<Self> {
        let (mut label, mut stamps) = (Label::new_zeroed(), [Stamp::BLANK; 3]);
        ram.read_into(label.as_mut_bytes(), to_usize(SNAPSHOT_LABEL.0))?;
        ram.read_into(stamps[..2].as_mut_bytes(), to_usize(SNAPSHOT_ORIGIN.0))?;
        if label.magic == MAGIC {
            ram.read_into(stamps[2].as_mut_bytes(), to_usize(SNAPSHOT_OWNER.0))?;
        }
        let [origin, seal, owner] = stamps;
        Ok(Self {
            label,
            origin,
            seal,
            owner,
        })
    }

    /// Those of a file that holds a snapshot. Other data in their places passes for one.
    pub fn found_in(file: &File) -> Option<Self> {
        Self::read(file)
            .ok()
            .filter(|marks| marks.stamp() != Stamp::BLANK)
    }

    pub fn is_format_1(&self) -> bool {
        self.label.magic != MAGIC
    }

    pub fn stamp(&self) -> Stamp {
        match self.label.stamp {
            MAGIC | Stamp::BLANK => self.origin,
            stamp => stamp,
        }
    }

    /// The last snapshot that the file is known to have held without a fault.
    pub fn last_sound(&self) -> Stamp {
        match self.seal {
            Stamp::BLANK => self.origin,
            seal => seal,
        }
    }

    /// Whether it is a diff that needs a base, and has not been merged into one.
    pub fn lacks_base(&self) -> bool {
        self.label.stamp == Stamp::BLANK || self.origin == Stamp::BLANK
    }

    /// Whether it is a diff of format 2 by itself, which may or may not need a base.
    pub fn is_lone_diff(&self) -> bool {
        let stands_alone = self.label.needs_base == 0 && self.owner == Stamp::BLANK;
        !self.is_format_1()
            && self.label.origin != self.label.stamp
            && (self.lacks_base() || stands_alone && self.seal == Stamp::BLANK)
    }

    /// Fails unless they are those of the snapshot `stamp`, in a chain that began with `origin`.
    pub fn check(&self, stamp: Stamp, origin: Stamp) -> Result<()> {
        if self.stamp() == stamp.unfinished() {
            Err(Error::new("a merge into it stopped half-way").help("run that merge again"))
        } else if self.stamp() != stamp {
            Err(
                Error::new("it does not belong to this state file").help(format!(
                    "use the two files of one snapshot; for a diff, {MERGE_IN_ORDER}"
                )),
            )
        } else if self.lacks_base() {
            Err(Error::new("it is a diff, with only the pages that changed").help(MERGE_IN_ORDER))
        } else if self.origin != origin || ![Stamp::BLANK, origin].contains(&self.owner) {
            Err(
                Error::new("the diff was merged into another guest's base, or an older one")
                    .help(MERGE_IN_ORDER),
            )
        } else {
            Ok(())
        }
    }
}

/// The offsets of the page that holds a mark.
pub(super) fn page_of(mark: PhysAddr) -> Range<usize> {
    let start = mark.0 / PAGE * PAGE;
    to_usize(start)..to_usize(start + PAGE)
}

/// Whether the page at `offset` holds one of the [`Marks`], which no checksum covers.
pub(super) fn is_mark(offset: usize) -> bool {
    [SNAPSHOT_LABEL, SNAPSHOT_ORIGIN, SNAPSHOT_OWNER]
        .iter()
        .any(|mark| page_of(*mark).start == offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_with_too_many_parents_keeps_the_first_and_the_latest() {
        let parents: Vec<_> = (1..=200).map(|number| Stamp([number; 16])).collect();
        let kept = |count| {
            let label = Label::new(MAGIC, MAGIC, &parents[..count]);
            label.parents().map(|it| it.0[0]).collect::<Vec<_>>()
        };
        assert_eq!((kept(0), kept(2)), (vec![], vec![1, 2]));
        assert_eq!(
            kept(200),
            [1].into_iter().chain(74..=200).collect::<Vec<_>>()
        );
    }
}
