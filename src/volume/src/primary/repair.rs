//! Work in the background: first what the copy is known to lack, and then a scrub of every copy each day.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_base::lock;
use jumpjack_error::Result;
use jumpjack_nbd::Token;

use super::Shared;
use crate::cipher::random;
use crate::format::{Nonce, PAGE, Page, PageId};
use crate::pages::{Fault, Pages};
use crate::walk::Walk;

const SCRUB_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);
/// Bad pages can bring a scrub forward, but no guest can keep one going.
const LEAST_REST: Duration = Duration::from_secs(10);
/// After a node's children: at most 64 MiB a second, unless a scrub has found damage.
const SCRUB_PAUSE: Duration = Duration::from_millis(8);
const TICK: Duration = Duration::from_millis(500);

impl Shared {
    pub(super) fn keep_repairing(&self) {
        let (mut scrubbed, mut in_vain) = (None::<Instant>, None);
        while self.check().is_ok() {
            // Whatever has failed is on the board, and is tried again.
            let _ = self.restore_copy(&mut in_vain);
            // A guest that boots has the disk to itself.
            drop(self.await_change(lock(&self.state), TICK));
            let rest = if self.board.wants_scrub.load(SeqCst) {
                LEAST_REST
            } else {
                SCRUB_PERIOD
            };
            if scrubbed.is_none_or(|it| it.elapsed() > rest) && self.scrub() == Ok(true) {
                scrubbed = Some(Instant::now());
            }
        }
    }

    /// `in_vain` has the backups of an attempt that found pages missing in all of them.
    fn restore_copy(&self, in_vain: &mut Option<Vec<Token>>) -> Result<()> {
        let state = self.state()?;
        let is_gone = !state.pages.copy.is_in_place() && !state.pages.backups.is_empty();
        let (sources, has_been_gone) = (state.pages.witnesses(), state.losses > 0);
        let is_lacking = state.lacks_since.is_some() && in_vain.as_ref() != Some(&sources);
        drop(state);
        if !is_gone && !is_lacking {
            return Ok(());
        }
        // A flush replaces the file, and brings what was written to the lost one into the tree that is walked.
        let turn = (is_gone || has_been_gone).then(|| lock(&self.turn));
        turn.iter().try_for_each(|it| self.flush(it))?;
        let state = self.state()?;
        let (Some(since), losses, has_backups) = (
            state.lacks_since,
            state.losses,
            !state.pages.backups.is_empty(),
        ) else {
            return Ok(());
        };
        let walk = Walk::new(&state.pages, since);
        drop((state, turn));
        if has_backups && !self.board.has_unrepaired.swap(false, SeqCst) {
            self.board
                .say("its copy is older than the last flush, and is repaired from a backup");
        }
        if !self.check_all(walk, false)? || self.board.has_unrepaired.load(SeqCst) {
            thread::sleep(LEAST_REST * u32::from(self.board.has_unrepaired.load(SeqCst)));
            return Ok(());
        }
        *in_vain = self.board.repair(|it| it.lost_pages > 0).then_some(sources);
        if in_vain.is_some() {
            return Ok(());
        }
        let copy = self.state()?.pages.copy.clone();
        copy.sync().map_err(|error| self.board.end(error))?;
        let mut state = self.state()?;
        if state.losses == losses {
            state.set_lack(None);
            copy.write_header(&state.header(state.confirmed))?;
            has_backups.then(|| self.board.say("its copy has been repaired"));
        }
        Ok(())
    }

    fn scrub(&self) -> Result<bool> {
        // So that a volume which is only ever attached briefly is checked all over too.
        let walk = Walk::new(&self.state()?.pages, Nonce::default()).beginning_at(random::<1>()[0]);
        let is_done = self.check_all(walk, true)?;
        self.board.wants_scrub.store(false, SeqCst);
        self.board.repair(|it| it.scrubs += u64::from(is_done));
        Ok(is_done)
    }

    /// Says whether it came to the end. It does not if the copy's file has gone.
    fn check_all(&self, mut walk: Walk, is_scrub: bool) -> Result<bool> {
        let (mut seen, mut found, losses) = (0, Findings::default(), self.state()?.losses);
        loop {
            let mut took = Duration::ZERO;
            let has_more = self.with_state(|state| {
                let pages = &mut state.pages;
                if state.losses != losses || !pages.copy.is_in_place() && !pages.backups.is_empty()
                {
                    return Ok(None);
                }
                let began = Instant::now();
                let has_more = walk.step(pages, state.confirmed.entry, |pages, batch| {
                    found.check(pages, batch, is_scrub)
                });
                took = began.elapsed();
                has_more.map(Some)
            })?;
            self.board.repair(|it| {
                it.lost_pages = found.lost.max(if has_more == Some(false) {
                    0
                } else {
                    it.lost_pages
                })
            });
            if let Some(id) = found.first_lost.take() {
                self.board.warn(Fault::Lost(id).into_error());
            }
            if has_more != Some(true) {
                return Ok(has_more.is_some());
            }
            let is_urgent = !is_scrub || found.has_damage || self.board.wants_scrub.load(SeqCst);
            // With a busy guest, it takes a fifth of the time when that is urgent, and else a fiftieth.
            self.give_way(
                &mut seen,
                (took * if is_urgent { 4 } else { 50 }).min(Duration::from_secs(1)),
            );
            if !is_urgent {
                thread::sleep(SCRUB_PAUSE * found.last_batch / crate::format::FANOUT);
            }
        }
    }
}

#[derive(Default)]
struct Findings {
    lost: u64,
    /// Until it has been reported.
    first_lost: Option<PageId>,
    has_damage: bool,
    last_batch: u32,
}

impl Findings {
    fn check(
        &mut self,
        pages: &mut Pages,
        batch: &[Page],
        checks_backups: bool,
    ) -> Result<(), Fault> {
        if checks_backups && !pages.is_ready {
            return Err(Fault::Wait);
        }
        let mut sealed = vec![0; batch.len() * PAGE];
        let lost = pages.gather(batch, &mut sealed)?;
        let mut damaged = Vec::new();
        if checks_backups {
            pages.on_links(|link| {
                link.check(batch)
                    .map(|places| damaged.push((link.address.clone(), places)))
            });
        }
        for (address, mut places) in damaged {
            places.retain(|it| !lost.contains(it));
            if !places.is_empty() && !std::mem::replace(&mut self.has_damage, true) {
                pages.board.warn(jumpjack_error::Error::new(format!(
                    "the copy of its backup {address} has been changed, and is repaired"
                )));
            }
            pages.send(&address, batch, &sealed, places.into_iter());
        }
        if self.lost == 0 {
            self.first_lost = lost.first().map(|&at| batch[at].id);
        }
        self.lost += lost.len() as u64;
        self.last_batch = batch.len().try_into().expect("a node's children are few");
        pages
            .board
            .repair(|it| it.checked_pages += u64::from(self.last_batch));
        Ok(())
    }
}
