//! What a snapshot makes of its memory file: all of the RAM, a merge into the last one, or a diff.

use std::fs::File;

use jumpjack_error::{Context, Error, Result};
use zerocopy::IntoBytes;

use super::chain::{self, Chain, Scrutiny};
use super::contents::{Contents, Gaps};
use super::marks::{Label, Marks, Stamp, page_of};
use super::{Snapshot, SnapshotKind, State};
use crate::arch::memory_map::{SNAPSHOT_LABEL, SNAPSHOT_ORIGIN, SNAPSHOT_OWNER};
use crate::memory::{Memory, PageSet};
use crate::sparse;

/// What the pages that have changed are counted from.
pub(crate) enum History {
    /// The boot.
    Fresh,
    /// This snapshot.
    After(Stamp, Option<Chain>),
    /// Nothing that a file is sure to hold, so the next diff has every page.
    Lost,
}

impl History {
    pub fn after(snapshot: &Snapshot) -> Self {
        match snapshot.journal {
            Some(_) => Self::Lost,
            None => Self::After(snapshot.state.stamp, snapshot.state.chain.clone()),
        }
    }
}

pub(super) enum Plan {
    /// The pages that hold anything but zeros.
    Full(PageSet),
    /// Every page, so that it can go over any base.
    Everything,
    /// The changed pages, into the file of this last snapshot.
    Merge(Stamp),
    /// The changed pages, with holes between them.
    Diff {
        /// Unless it is the guest's first snapshot.
        chain: Option<Chain>,
        parents: Vec<Stamp>,
        needs_base: bool,
    },
}

impl Plan {
    /// `held` are the marks that `file` has now.
    pub fn choose(
        kind: SnapshotKind,
        (memory, changed): (&Memory, &PageSet),
        history: &History,
        (file, held): (&File, Option<&Marks>),
    ) -> Result<Self> {
        let (last, chain) = match history {
            _ if kind == SnapshotKind::Full => return Ok(Self::Full(memory.used_pages())),
            History::Lost => return Ok(Self::Everything),
            History::Fresh => {
                return Ok(Self::Diff {
                    chain: None,
                    parents: Vec::new(),
                    needs_base: false,
                });
            }
            History::After(last, chain) => (*last, chain.as_ref()),
        };
        let mut needs_base = !memory.has_every_page_in_diffs();
        let is_large_enough = file.metadata()?.len() >= memory.size() as u64;
        let mut parents = vec![last];
        match held.filter(|_| is_large_enough) {
            // It may not have been merged yet, so it keeps its pages and gains the new ones.
            Some(marks) if marks.stamp() == last && marks.is_lone_diff() => {
                let data = sparse::data_ranges(file, memory.size())?;
                data.into_iter().for_each(|range| changed.insert(range));
                parents.splice(..0, marks.label.parents());
                needs_base &= marks.lacks_base();
            }
            Some(marks) if marks.stamp() == last => {
                chain::check(file, (last, chain), Scrutiny::Every).help("take a full snapshot")?;
                leave_holes(file, (memory, changed))?;
                return Ok(Self::Merge(last));
            }
            // Merging would give a mix of two states, and replacing would lose pages.
            Some(_) if needs_base => {
                return Err(
                    Error::new("it is not the memory file of this guest's last snapshot")
                        .help("name that file, or a new one, or take a full snapshot"),
                );
            }
            _ => {}
        }
        Ok(Self::Diff {
            chain: Some(Chain::after(last, chain)),
            parents,
            needs_base,
        })
    }

    /// Puts the marks in the RAM and their other half in `snapshot`, and returns what is to be written.
    pub fn mark<'a>(
        &'a self,
        snapshot: &mut State,
        (memory, changed): (&'a Memory, &'a PageSet),
        begins_with_label: bool,
    ) -> Result<Contents<'a>> {
        let (stamp, pages) = match self {
            Self::Full(used) => (snapshot.stamp, used),
            _ => (snapshot.stamp, changed),
        };
        let contents = Contents {
            memory,
            pages,
            skips_zeros: matches!(self, Self::Full(_)),
            begins_with_label,
        };
        for mark in [SNAPSHOT_LABEL, SNAPSHOT_ORIGIN, SNAPSHOT_OWNER] {
            pages.insert(page_of(mark));
        }
        let origin = match self {
            Self::Diff {
                chain: Some(chain), ..
            } => chain.origin,
            _ => stamp,
        };
        memory.write(SNAPSHOT_ORIGIN, [origin, Stamp::BLANK].as_bytes());
        memory.write(SNAPSHOT_OWNER, origin.as_bytes());
        let mut label = Label::new(stamp, origin, &[]);
        match self {
            Self::Full(_) => {}
            Self::Everything => {
                pages.insert(0..memory.size());
                memory.leave_out_unplugged(pages);
            }
            Self::Merge(last) => snapshot.journal_bases = vec![*last, stamp],
            Self::Diff {
                chain,
                parents,
                needs_base,
            } => {
                label = Label::new(stamp, origin, parents);
                pages.remove(page_of(SNAPSHOT_OWNER).start);
                if *needs_base {
                    pages.remove(page_of(SNAPSHOT_ORIGIN).start);
                    label.needs_base = 1.into();
                    snapshot.journal_bases = label.parents().chain([stamp]).collect();
                }
                let chain = chain
                    .clone()
                    .unwrap_or_else(|| Chain::beginning_with(stamp));
                let chain = snapshot.chain.insert(chain);
                chain.sign(memory, stamp, pages);
                label.length = chain.length.into();
                // Nobody merges a guest's first snapshot.
                if chain.length > 0 {
                    let mut sums = Vec::new();
                    contents.for_each_run(|bytes, offset| {
                        sums.extend(chain::page_sums(bytes, offset));
                        Ok(())
                    })?;
                    label.digest = chain::digest(&sums);
                    chain.add(sums);
                }
            }
        }
        memory.write(SNAPSHOT_LABEL, label.as_bytes());
        Ok(contents)
    }

    pub fn gaps(&self) -> Gaps {
        match self {
            Self::Merge(_) => Gaps::Kept,
            Self::Diff {
                needs_base: true, ..
            } => Gaps::Punched,
            _ => Gaps::Zeroed,
        }
    }
}

/// A page that was only read counts as changed without tracking, and would fill its hole with zeros.
fn leave_holes(file: &File, (memory, changed): (&Memory, &PageSet)) -> Result<()> {
    let (data, mut page) = (sparse::data_ranges(file, memory.size())?, [0; 4096]);
    for offset in changed.runs().flat_map(|run| run.step_by(4096)) {
        let next = data.get(data.partition_point(|range| range.end <= offset));
        if next.is_none_or(|range| offset < range.start) {
            memory.copy_out(offset, &mut page);
            if page == [0; 4096] {
                changed.remove(offset);
            }
        }
    }
    Ok(())
}
