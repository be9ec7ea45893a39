//! Making this host's copy whole, in the time that no read needs.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_image::is_zero;

use super::Volume;
use super::download::Route;
use crate::tree::{self, BLOCK, OF_ZEROS, Wanted};

/// In blocks. A batch shrinks when a read comes during it, and grows while it is short beside the
/// time since the last read.
const BATCH: Range<u32> = 16..4096;
/// How long no read must have come before the repair goes on.
const LULL: Duration = Duration::from_millis(20);

/// Counts of clients' reads.
#[derive(Default)]
pub struct Activity {
    begun: AtomicU64,
    ended: AtomicU64,
}

pub struct Request<'a>(&'a Activity);

impl Activity {
    pub fn begin(&self) -> Request<'_> {
        self.begun.fetch_add(1, Relaxed);
        Request(self)
    }

    /// Waits for a lull, unless no read has begun beyond the `seen`. Says whether it has waited.
    fn give_way(&self, seen: &mut u64) -> bool {
        let before = *seen;
        while self.begun.load(Relaxed) != *seen {
            *seen = self.ended.load(Relaxed);
            thread::sleep(LULL);
        }
        *seen != before
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Relaxed);
    }
}

impl Volume {
    /// Replaces every block that is missing or wrong, and gives their number. `advance` is told of the
    /// bytes that it has passed.
    ///
    /// What needs the store comes first, since that may go away. Zeros, and blocks that the host has
    /// elsewhere, can be read meanwhile.
    pub fn repair(&self, advance: impl Fn(usize)) -> Result<u64> {
        if let Some(local) = self.cached.local()
            && local
                .metadata()
                .is_ok_and(|it| it.is_file() && it.len() != self.size())
        {
            local
                .set_len(self.size())
                .context(|| "cannot resize the local copy")?;
        }
        let (mut later, mut replaced) = (Vec::<Range<u32>>::new(), 0);
        self.in_batches(0..self.shape.blocks(), |batch, wanted| {
            let (mut right, mut remote, mut has_rest) = (Vec::new(), Vec::new(), false);
            self.scan(wanted, |it, _, is_right| match is_right {
                true if it.hash == *OF_ZEROS => has_rest |= self.cached.local().is_some(),
                true => right.push(*it),
                false if self.cached.may_have(&it.hash) => has_rest = true,
                false => remote.push(*it),
            });
            self.cached.announce(right.into_iter());
            if has_rest {
                let start = later
                    .pop_if(|it| it.end == batch.start)
                    .map_or(batch.start, |it| it.start);
                later.push(start..batch.end);
            }
            replaced += remote.len();
            self.mend(remote, Route::Plain, &mut |_, _| ())?;
            advance(wanted.len() * BLOCK);
            Ok(())
        })?;
        for range in later {
            self.in_batches(range, |_, wanted| {
                let mut bad = Vec::new();
                self.scan(wanted, |it, _, is_right| {
                    bad.extend((!is_right).then_some(*it))
                });
                let dirty = self.dirty_zeros(wanted);
                replaced += bad.len() + dirty.len();
                dirty
                    .into_iter()
                    .try_for_each(|it| self.cached.write(it, &[0; BLOCK]))?;
                self.mend(bad, Route::Plain, &mut |_, _| ())
            })?;
        }
        if let Some(local) = self.cached.local() {
            local
                .sync_all()
                .context(|| "cannot write to the local copy")?;
        }
        Ok(replaced as u64)
    }

    /// As [`Volume::repair`]. After each failure it warns, and tries again later.
    pub fn repair_in_the_end(&self) -> u64 {
        let mut pause = Duration::from_secs(1);
        loop {
            match self.repair(|_| ()) {
                Ok(replaced) => return replaced,
                Err(error) => self.report(Err(error.context("the repair has paused"))),
            }
            thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_secs(60));
        }
    }

    /// Fails if the cache could not hold it whole, as far as that shows before it is fetched.
    pub fn check_room(&self, bound: u64) -> Result<()> {
        let mut size = 0;
        if self.size() > bound {
            self.in_batches(0..self.shape.blocks(), |_, wanted| {
                size +=
                    wanted.iter().filter(|it| it.hash != *OF_ZEROS).count() as u64 * tree::bytes(1);
                Ok(())
            })?;
        }
        if size > bound {
            return Err(Error::new(format!(
                "its {} MiB are more than the cache's bound",
                size >> 20
            ))
            .with_kind(ErrorKind::Exhausted)
            .help("raise JUMPJACK_CACHE_SIZE"));
        }
        Ok(())
    }

    /// The positions in a local copy that should be zeros, and are not.
    pub(super) fn dirty_zeros(&self, wanted: &[Wanted]) -> Vec<u32> {
        let zeros = wanted
            .iter()
            .filter(|it| it.hash == *OF_ZEROS && self.cached.local().is_some());
        let is_dirty = |&position: &u32| {
            let mut block = [[0; BLOCK]];
            self.cached.read(position, &mut block);
            !is_zero(&block[0])
        };
        zeros.map(|it| it.position).filter(is_dirty).collect()
    }

    /// Each batch waits until no client reads, and is written back before the next.
    pub(super) fn in_batches(
        &self,
        mut rest: Range<u32>,
        mut work: impl FnMut(Range<u32>, &[Wanted]) -> Result<()>,
    ) -> Result<()> {
        let (mut size, mut seen, mut took) = (BATCH.start, 0, Duration::ZERO);
        let mut last_read: Option<Instant> = None;
        while !rest.is_empty() {
            if self.activity.give_way(&mut seen) {
                (size, last_read) = (BATCH.start.max(size / 4), Some(Instant::now()));
            } else if last_read.is_none_or(|it| it.elapsed() > took * 8) {
                size = BATCH.end.min(size * 2);
            }
            let (began, mark) = (Instant::now(), self.unwritten.mark());
            let batch = rest.start..rest.end.min(rest.start + size);
            rest.start = batch.end;
            let wanted = self.wanted(&batch.clone().collect::<Vec<_>>(), Route::Plain);
            wanted
                .and_then(|it| work(batch, &it))
                .and(self.unwritten.flush(&self.cached, Some(mark)))?;
            took = began.elapsed();
        }
        Ok(())
    }
}
