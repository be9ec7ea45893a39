//! A flush: first the copy gets the new tree on disk, and then somebody who is trusted gets its root.
//! So after any crash, the root that is found is whole in this copy.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use jumpjack_base::lock;
use jumpjack_error::{Error, ErrorKind, Result};

use super::{Shared, State};
use crate::copy::Access;
use crate::format::{Header, Root};
use crate::link::Link;
use crate::pages::Fault;
use crate::wire::Request;

const PAUSE: Duration = Duration::from_millis(100);

impl Shared {
    /// Even with nothing to write it asks for a confirmation, which a fenced primary does not get.
    pub(super) fn flush(&self, _turn: &MutexGuard<()>) -> Result<()> {
        self.with_state(|state| self.keep_copy_in_place(state))?;
        let root = self.persist(self.state()?)?;
        loop {
            self.with_state(|it| it.pages.is_ready.then_some(()).ok_or(Fault::Wait))?;
            if self.confirm(root)? {
                return Ok(());
            }
        }
    }

    fn persist(&self, mut state: MutexGuard<State>) -> Result<Root> {
        if !state.is_dirty {
            return Ok(state.confirmed);
        }
        let State {
            tree,
            pages,
            confirmed,
            version,
            writer,
            ..
        } = &mut *state;
        let (entry, flush) = (tree.write_back(pages)?, confirmed.flush + 1);
        let root = Root {
            entry,
            flush,
            version: *version,
            writer: *writer,
            time: Root::now(),
            ..*confirmed
        };
        // The backups write while this host syncs.
        pages.on_links(Link::push);
        let copy = pages.copy.clone();
        copy.write_header(&state.header(root))?;
        drop(state);
        // Linux reports lost writes to one sync only, and the next would claim success.
        copy.sync()
            .map_err(|error| self.board.end(error))
            .map(|()| root)
    }

    /// Says whether it is done. If not, it may be all the same, so no write may come in between.
    fn confirm(&self, root: Root) -> Result<bool> {
        let membership = lock(&self.membership);
        let mut state = self.state()?;
        if !state.pages.is_ready {
            return Ok(false);
        }
        if state.pages.backups.is_empty() {
            drop(state);
            if !self.commit(root, &[])? {
                drop(membership);
                thread::sleep(PAUSE);
                return Ok(false);
            }
            state = lock(&self.state);
        } else {
            state.pages.tell_all(&Request::Commit(root));
            if !state.pages.is_ready {
                return Ok(false);
            }
        }
        state.tree.mark_flushed();
        (state.confirmed, state.is_dirty) = (root, false);
        self.board.flushed(root.flush);
        Ok(true)
    }

    /// Says whether the registry has answered.
    pub(super) fn commit(&self, root: Root, witnesses: &[jumpjack_nbd::Token]) -> Result<bool> {
        let error = self
            .registry
            .update(|it| Ok(it.commit(root, witnesses)?))
            .err();
        match error {
            Some(error) if error.kind() != ErrorKind::Unavailable => Err(self.board.end(error)),
            error => {
                let is_done = error.is_none();
                self.board.set_problem(error);
                Ok(is_done)
            }
        }
    }

    fn keep_copy_in_place(&self, state: &mut State) -> Result<(), Fault> {
        if state.pages.copy.is_in_place() {
            return Ok(());
        }
        let gone = Error::new(format!(
            "{:?} has been deleted or replaced",
            state.pages.copy.path
        ));
        if state.pages.backups.is_empty() {
            return Err(gone
                .help("it can still be read, so copy the data out before it stops")
                .into());
        }
        // The file that is still open may have pages that no backup has yet.
        state.pages.tell_all(&Request::Ping);
        if !state.pages.is_ready {
            return Err(Fault::Wait);
        }
        let copy = self.volume.open_copy(Access::Create)?;
        copy.lock()?;
        self.board.warn(gone);
        let holds = Header::holds_of(copy.headers().first(), &state.confirmed);
        state.set_lack(Some(holds.min(state.confirmed.entry.nonce)));
        (state.pages.copy, state.losses) = (copy.into(), state.losses + 1);
        Ok(())
    }

    /// It waits for no backup, since the registry can take the root in their place.
    pub(super) fn stop(&self) -> Result<()> {
        if self.is_stopping.swap(true, SeqCst) {
            return Ok(());
        }
        self.changed.notify_all();
        let _turn = lock(&self.turn);
        let _membership = lock(&self.membership);
        let mut state = lock(&self.state);
        let confirmed = state.confirmed;
        if let Some(error) = self.board.ending() {
            drop(state);
            self.hand_over();
            return Err(error);
        }
        let persisted = match self.keep_copy_in_place(&mut state) {
            Ok(()) => self.persist(state),
            Err(fault) => {
                drop(state);
                Err(fault.into_error())
            }
        };
        let root = *persisted.as_ref().unwrap_or(&confirmed);
        let mut state = lock(&self.state);
        if state.pages.is_ready {
            state.pages.tell_all(&Request::Commit(root));
        }
        let recorded = self.registry.update(|record| {
            record.commit(root, &[])?;
            record.primary = None;
            Ok(())
        });
        if !state.pages.is_ready && root != confirmed {
            let error = Error::new("not every backup has its last writes");
            self.board.warn(error.help("attach it while they all run"));
        }
        state.pages.tell_all(&Request::Sync);
        if state.lacks_since.is_some() {
            self.board.warn(
                Error::new("its copy is not yet repaired")
                    .help("attach it, and the repair goes on"),
            );
        }
        drop(state);
        match &recorded {
            Err(error) if error.kind() == ErrorKind::Busy => self.hand_over(),
            _ => self.let_go(),
        }
        persisted.and(recorded).map(drop)
    }

    /// Once it has failed or been fenced, under the lock of `membership`.
    pub(super) fn hand_over(&self) {
        let root = lock(&self.state).confirmed;
        // If this fails, the witnesses still know.
        let _ = self.registry.update(|record| {
            record.hand_over(root);
            Ok(())
        });
        self.let_go();
    }
}
