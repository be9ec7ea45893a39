//! `jumpjack snapshot merge`: bringing a memory file up to date with diffs, each checked first.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use zerocopy::IntoBytes;

use super::chain::{digest, page_sums};
use super::contents::MAX_RUN;
use super::load::open_memory_file;
use super::marks::{MAGIC, Marks, Ram, Stamp, is_mark, page_of};
use super::target::{Readers, Target};
use crate::arch::memory_map::{PAGE, SNAPSHOT_LABEL, SNAPSHOT_ORIGIN};
use crate::{FileLock, sparse, to_usize};

struct Diff<'a> {
    path: &'a Path,
    lock: FileLock,
    marks: Marks,
    data: Vec<Range<usize>>,
}

/// Merges the memory files `diffs`, oldest first, into `base`. Nothing is written unless they all fit.
/// A merge that was stopped is finished by running it again.
pub fn merge_diffs(base: &Path, diffs: &[PathBuf]) -> Result<()> {
    let name = |path: &Path| format!("cannot merge into \"{}\"", path.display());
    let size = std::fs::metadata(base).context(|| name(base))?.len();
    let target = Target::open(base, &[], None)?;
    if target.readers != Readers::None {
        let error = Error::new("guests or another program are reading it").context(name(base));
        return Err(error.help("merge into a copy of it, and load new guests from that"));
    }
    let diffs: Vec<_> = (diffs.iter())
        .map(|path| {
            Diff::open(path, size).context(|| format!("cannot merge \"{}\"", path.display()))
        })
        .collect::<Result<_>>()?;
    let (diffs, is_sound) = still_to_merge(&target.file, &diffs).context(|| name(base))?;
    let mut data = diffs.iter().flat_map(|diff| &diff.data);
    target.change(|file| data.try_for_each(|range| sparse::reserve(file, range.clone())))?;
    (diffs.iter()).try_for_each(|diff| target.change(|file| diff.merge_into(file, is_sound)))
}

/// Also says whether the result is sure to be right. It is not if another program has merged earlier diffs.
fn still_to_merge<'a>(base: &File, diffs: &'a [Diff]) -> Result<(&'a [Diff<'a>], bool)> {
    let marks = (Marks::found_in(base).filter(|marks| !marks.lacks_base())).ok_or_else(|| {
        Error::new("it is not the memory file of a whole snapshot")
            .help("name that file first, and then the diffs")
    })?;
    for [one, next] in diffs.array_windows() {
        if !next.follows(one.marks.stamp(), &one.marks, &marks) {
            return Err(next.out_of_order(&format!("\"{}\"", one.path.display())));
        }
    }
    let (held, sound) = (marks.stamp(), marks.last_sound());
    let place = |stamp: Stamp| {
        (diffs.iter()).position(|diff| [stamp, stamp.unfinished()].contains(&diff.marks.stamp()))
    };
    let rest = &diffs[place(sound).map_or(0, |done| done + 1)..];
    let follows = |stamp| {
        rest.first()
            .is_none_or(|next| next.follows(stamp, &marks, &marks))
    };
    match (place(held), rest.first()) {
        (begun, _) if follows(sound) && (held == sound || begun.is_some()) => Ok((rest, true)),
        (Some(begun), _) => Ok((&diffs[begun..], false)),
        (None, Some(_)) if follows(held) => Ok((rest, false)),
        (None, _) => Err(diffs[0].out_of_order("what it holds")),
    }
}

impl<'a> Diff<'a> {
    fn open(path: &'a Path, size: u64) -> Result<Self> {
        let lock = open_memory_file(path, size >> 20).help("give the memory file of a diff")?;
        let is_diff = |marks: &Marks| marks.lacks_base() || marks.is_lone_diff();
        let marks = (Marks::found_in(lock.file()).filter(is_diff)).ok_or_else(|| {
            Error::new("it is not a diff").help("a whole snapshot needs no base; load it as it is")
        })?;
        let data = sparse::data_ranges(lock.file(), to_usize(size))?;
        let diff = Self {
            path,
            lock,
            marks,
            data,
        };
        let mut sums = Vec::new();
        diff.for_each_run(|bytes, offset| {
            sums.extend(page_sums(bytes, offset));
            Ok(())
        })?;
        if !diff.marks.is_format_1() && digest(&sums) != diff.marks.label.digest {
            return Err(Error::new("it is damaged, or its holes are not as they were written")
                .help("copy it again with a program that keeps holes exactly, such as cp or tar --sparse"));
        }
        Ok(diff)
    }

    /// Format 1 does not say what a diff follows. One that needs no base follows any earlier one.
    fn follows(&self, stamp: Stamp, before: &Marks, base: &Marks) -> bool {
        let label = &self.marks.label;
        match self.marks.is_format_1() {
            true => base.is_format_1(),
            false if label.needs_base == 0 => {
                let is_later = label.length > before.label.length || label.stamp == before.stamp();
                label.origin == base.origin
                    && (is_later || before.is_format_1())
                    && label.stamp != stamp
            }
            false => label.parents().any(|parent| parent == stamp),
        }
    }

    fn out_of_order(&self, before: &str) -> Error {
        Error::new(format!("\"{}\" does not follow {before}", self.path.display())).help(
            "give every diff of this guest since the base, oldest first; `jumpjack snapshot inspect` says what each follows",
        )
    }

    fn for_each_run(&self, mut take: impl FnMut(&[u8], usize) -> io::Result<()>) -> io::Result<()> {
        let mut bytes = Vec::new();
        for range in &self.data {
            for offset in range.clone().step_by(MAX_RUN) {
                bytes.resize((range.end - offset).min(MAX_RUN), 0);
                self.lock.file().read_into(&mut bytes, offset)?;
                take(&bytes, offset)?;
            }
        }
        Ok(())
    }

    /// No state file matches the base from the first write until the last.
    fn merge_into(&self, base: &File, is_sound: bool) -> io::Result<()> {
        let stamp = self.marks.stamp();
        base.write_all_at(stamp.unfinished().as_bytes(), SNAPSHOT_LABEL.0)?;
        base.sync_data()?;
        let page = to_usize(PAGE);
        self.for_each_run(|bytes, offset| match offset < MAX_RUN {
            true => (bytes.chunks(page).zip((offset..).step_by(page)))
                .filter(|(_, at)| !is_mark(*at))
                .try_for_each(|(bytes, at)| base.write_all_at(bytes, at as u64)),
            false => base.write_all_at(bytes, offset as u64),
        })?;
        base.sync_data()?;

        let start = page_of(SNAPSHOT_LABEL).start;
        let mut marks = vec![0; page_of(SNAPSHOT_ORIGIN).end - start];
        base.read_into(&mut marks, start)?;
        let mut put = |at: u64, bytes: &[u8]| {
            marks[to_usize(at) - start..][..bytes.len()].copy_from_slice(bytes);
        };
        if self.marks.is_format_1() {
            put(SNAPSHOT_LABEL.0, MAGIC.as_bytes());
            put(SNAPSHOT_ORIGIN.0, stamp.as_bytes());
        } else {
            put(SNAPSHOT_LABEL.0, self.marks.label.as_bytes());
            if is_sound {
                put(
                    SNAPSHOT_ORIGIN.0,
                    [self.marks.label.origin, stamp].as_bytes(),
                );
            }
        }
        base.write_all_at(&marks, start as u64)?;
        base.sync_data()
    }
}
