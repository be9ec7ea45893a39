//! The pages that a snapshot writes. They always go in ascending order, which some platforms' file
//! systems count on.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::marks::page_of;
use crate::arch::memory_map::SNAPSHOT_LABEL;
use crate::memory::{Memory, PageSet};
use crate::sparse;

/// No run is longer.
pub(super) const MAX_RUN: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Contents<'a> {
    pub memory: &'a Memory,
    pub pages: &'a PageSet,
    /// Not in a diff, where a hole means "as before".
    pub skips_zeros: bool,
    /// Whether the first run reaches to the label, so that an older snapshot's state file stops
    /// matching in the same write that changes its first page.
    pub begins_with_label: bool,
}

/// What becomes of a file's old bytes between the runs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gaps {
    Kept,
    /// Holes, if the file system makes any.
    Punched,
    /// Holes, or else zeros.
    Zeroed,
}

impl Contents<'_> {
    /// Gives `take` the bytes and the offset of each run.
    pub fn for_each_run(
        &self,
        mut take: impl FnMut(&[u8], usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let first = match self.pages.runs().next() {
            Some(run) if self.begins_with_label => run.start..page_of(SNAPSHOT_LABEL).end,
            _ => 0..0,
        };
        let rest = (self.pages.runs()).map(|run| run.start.max(first.end)..run.end);
        let runs = std::iter::once(first.clone()).chain(rest);
        let mut bytes = Vec::new();
        for run in runs.filter(|run| !run.is_empty()) {
            bytes.resize(run.len(), 0);
            self.memory.copy_out(run.start, &mut bytes);
            if self.skips_zeros && run != first {
                take_all_but_zeros(&bytes, run.start, &mut take)?;
            } else {
                take(&bytes, run.start)?;
            }
        }
        Ok(())
    }

    pub fn reserve_in(&self, file: &File) -> io::Result<()> {
        self.for_each_run(|bytes, offset| sparse::reserve(file, offset..offset + bytes.len()))
    }

    /// Returns once they are on the disk. The file is never cut below the size of the RAM, since the
    /// guest itself may be running from it.
    pub fn write_to(&self, file: &File, gaps: Gaps) -> io::Result<()> {
        let (size, old_size) = (self.memory.size(), file.metadata()?.len());
        if old_size != size as u64 {
            file.set_len(size as u64)?;
        }
        let gaps = if old_size == 0 { Gaps::Kept } else { gaps };
        let mut next = 0;
        self.for_each_run(|bytes, offset| {
            clear(file, next..offset, gaps)?;
            next = offset + bytes.len();
            file.write_all_at(bytes, offset as u64)
        })?;
        clear(file, next..size, gaps)?;
        file.sync_data()
    }
}

fn take_all_but_zeros(
    bytes: &[u8],
    mut offset: usize,
    take: &mut impl FnMut(&[u8], usize) -> io::Result<()>,
) -> io::Result<()> {
    let is_zero = |page: &[u8; 4096]| *page == [0; 4096];
    for pages in (bytes.as_chunks().0).chunk_by(|one, next| is_zero(one) == is_zero(next)) {
        if !is_zero(&pages[0]) {
            take(pages.as_flattened(), offset)?;
        }
        offset += size_of_val(pages);
    }
    Ok(())
}

fn clear(file: &File, gap: Range<usize>, gaps: Gaps) -> io::Result<()> {
    if gap.is_empty() || gaps == Gaps::Kept || sparse::punch(file, gap.clone())? {
        return Ok(());
    }
    if gaps == Gaps::Zeroed {
        let zeros = vec![0; gap.len().min(MAX_RUN)];
        for offset in gap.clone().step_by(MAX_RUN) {
            file.write_all_at(&zeros[..(gap.end - offset).min(MAX_RUN)], offset as u64)?;
        }
    }
    Ok(())
}
