//! Following the registry, and bringing backups in. Writes and flushes wait while one is away or behind.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_base::lock;
use jumpjack_error::Result;
use jumpjack_nbd::Token;

use super::{Shared, State};
use crate::format::{Header, PAGE, Page};
use crate::link::{Address, Link};
use crate::pages::{Fault, Pages};
use crate::walk::Walk;
use crate::wire::Request;

const WATCH_PERIOD: Duration = Duration::from_millis(250);
/// A backup that restarts is no witness until it is greeted again, so that is noticed without a write.
const PING_PERIOD: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(10);

impl Shared {
    /// No request depends on this. It only tells an idle primary what its next flush would find.
    pub(super) fn watch_registry(&self) {
        while self.check().is_ok() {
            thread::sleep(WATCH_PERIOD);
            let Ok(record) = self.registry.read() else {
                continue;
            };
            let _membership = lock(&self.membership);
            match (self.state(), record.check(self.ballot)) {
                (Ok(_), Err(fenced)) => drop(self.board.end(fenced.into())),
                (Ok(mut state), Ok(())) => {
                    // One that has been removed stays for as long as this copy is repaired from it.
                    let is_repairing =
                        state.lacks_since.is_some() && self.board.repair(|it| it.lost_pages == 0);
                    let linked = state.pages.links.iter().map(|it| it.address.clone());
                    let kept: Vec<_> = linked
                        .filter(|it| is_repairing && !record.backups.contains(it))
                        .collect();
                    let backups = [record.backups, kept].concat();
                    if state.pages.backups != backups {
                        state.pages.set_backups(&backups);
                        self.changed.notify_all();
                    }
                }
                (Err(_), _) => {}
            }
        }
        let _membership = lock(&self.membership);
        if !self.is_stopping.load(SeqCst) {
            self.hand_over();
        }
    }

    pub(super) fn keep_backups(&self) {
        // Nothing, if the registry may or may not have taken the last change.
        let mut witnesses = Some(Vec::new());
        let (mut pause, mut pinged) = (FIRST_PAUSE, Instant::now());
        while let Ok(mut state) = self.state() {
            if state.pages.is_ready && pinged.elapsed() >= PING_PERIOD {
                state.pages.tell_all(&Request::Ping);
                pinged = Instant::now();
            }
            if state.pages.is_ready {
                pause = FIRST_PAUSE;
                drop(self.await_change(state, PING_PERIOD));
                continue;
            }
            drop(state);
            match self.rejoin(&mut witnesses) {
                Ok(true) => continue,
                Err(error) if self.check().is_ok() => self.board.set_problem(Some(error)),
                _ => {}
            }
            thread::sleep(pause);
            pause = PING_PERIOD.min(2 * pause);
        }
    }

    /// Says whether all are ready.
    fn rejoin(&self, recorded: &mut Option<Vec<Token>>) -> Result<bool> {
        let absent = self.state()?.pages.absent();
        for address in absent {
            match Link::open(&address, &self.tls, Some(self.ballot)) {
                Ok(link) => self.state()?.pages.add(link),
                Err(error) => self.board.backup_failed(&address, error),
            }
        }
        let membership = lock(&self.membership);
        let mut state = self.state()?;
        // One that has restarted since it was greeted must not become the only witness.
        state.pages.tell_all(&Request::Ping);
        let (is_complete, root) = (state.pages.absent().is_empty(), state.confirmed);
        // While it waits, the registry has the latest root, and no crash can make that unprovable.
        let witnesses = if is_complete {
            state.pages.witnesses()
        } else {
            Vec::new()
        };
        drop(state);
        if recorded.as_ref() != Some(&witnesses) {
            *recorded = None;
            if !self.commit(root, &witnesses)? {
                return Ok(false);
            }
            *recorded = Some(witnesses.clone());
        }
        drop(membership);
        if !is_complete {
            return Ok(false);
        }
        let behind = |state: &State| {
            state
                .pages
                .links
                .iter()
                .find(|it| !it.is_current)
                .map(|it| it.address.clone())
        };
        while let Some(address) = { behind(&*self.state()?) } {
            if !self.catch_up(&address)? {
                return Ok(false);
            }
        }
        let pages = &mut self.state()?.pages;
        pages.is_ready = pages.absent().is_empty() && pages.witnesses() == witnesses;
        self.board.set_problem(None);
        self.changed.notify_all();
        Ok(pages.is_ready)
    }

    /// Sends what it lacks of the last flush, and what has been written since. Says whether that was done.
    fn catch_up(&self, address: &Address) -> Result<bool> {
        let mut state = self.state()?;
        let State {
            tree,
            pages,
            confirmed,
            ..
        } = &mut *state;
        let (root, written) = (*confirmed, tree.write_back(pages)?);
        let Some(link) = pages.links.iter().find(|it| it.address == *address) else {
            return Ok(false);
        };
        let header = link.welcome.headers.first();
        self.board.backup_is_behind(
            address,
            root.flush
                .saturating_sub(header.map_or(0, |it| it.root.flush)),
        );
        let walks = [
            (root.entry, Header::holds_of(header, &root)),
            (written, root.entry.nonce),
        ];
        let walks = walks.map(|(top, since)| (top, Walk::new(pages, since)));
        drop(state);
        let send = |pages: &mut Pages, batch: &[Page]| {
            let mut sealed = vec![0; batch.len() * PAGE];
            let lost = pages.gather(batch, &mut sealed)?;
            // The scrub reports them.
            self.board.wants_scrub.fetch_or(!lost.is_empty(), SeqCst);
            pages.send(
                address,
                batch,
                &sealed,
                (0..batch.len()).filter(|it| !lost.contains(it)),
            );
            pages.absent().is_empty().then_some(()).ok_or(Fault::Wait)
        };
        let mut seen = 0;
        for (top, mut walk) in walks {
            loop {
                self.give_way(&mut seen, Duration::from_millis(1));
                match walk.step(&mut self.state()?.pages, top, send) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(_) => return Ok(false),
                }
            }
        }
        let pages = &mut self.state()?.pages;
        pages.on_links(|link| {
            if link.address == *address {
                link.ask(&Request::Commit(root))
                    .and_then(|()| link.await_done())?;
                link.is_current = true;
                self.board.backup_is_current(address);
            }
            Ok(())
        });
        Ok(true)
    }
}
