//! The primary: it serves the disk, and has threads that mind its backups, its registry and its copy.
//!
//! Its locks are taken in the order `turn`, `membership`, `state`.

mod flush;
mod membership;
mod repair;
mod requests;
mod start;

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use jumpjack_base::{lock, with_short_path};
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_nbd::Token;

use crate::format::{Ballot, Header, Nonce, Root};
use crate::pages::{Fault, Pages};
use crate::registry::Registry;
use crate::status::{Board, Status};
use crate::tls::Tls;
use crate::tree::Tree;
use crate::{Log, Volume};

/// It is a [disk](jumpjack_nbd::server::Disk) for an NBD server. To drop it without a stop is a crash.
pub struct Primary {
    shared: Arc<Shared>,
    status: UnixListener,
}

struct Shared {
    volume: Volume,
    registry: Registry,
    tls: Tls,
    ballot: Ballot,
    board: Arc<Board>,
    /// Held through a write or a flush. A page has two slots, and a flush that is under way needs both.
    turn: Mutex<()>,
    /// Held while it is decided who has the latest root.
    membership: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
    /// Counts them, so that work in the background can give way.
    requests: AtomicU64,
    is_stopping: AtomicBool,
}

struct State {
    tree: Tree,
    pages: Pages,
    /// That of the last flush.
    confirmed: Root,
    /// Whether there has been a write since.
    is_dirty: bool,
    /// As the next root will have them.
    version: Token,
    writer: Token,
    /// The copy may lack pages that are newer than this.
    lacks_since: Option<Nonce>,
    /// How many times the copy's file has been deleted or replaced.
    losses: u64,
}

impl Primary {
    /// Takes the volume over, and fences any other primary. It may wait for backups, and says so.
    pub fn start(volume: &Volume, log: Log) -> Result<Self> {
        let start = || {
            let primary = Self::start_without_threads(volume, log)?;
            let (askers, board) = (primary.status.try_clone()?, primary.shared.board.clone());
            thread::Builder::new().spawn(move || tell_status(&askers, &board))?;
            for work in [
                Shared::watch_registry,
                Shared::keep_backups,
                Shared::keep_repairing,
            ] {
                let shared = primary.shared.clone();
                thread::Builder::new().spawn(move || work(&shared))?;
            }
            Ok(primary)
        };
        start().map_err(|it| volume.named(it))
    }

    /// That is enough for a short use of a volume that has no backups.
    pub(crate) fn start_without_threads(volume: &Volume, log: Log) -> Result<Self> {
        let shared = Arc::new(start::take_over(volume, log)?);
        for (_, stale) in volume.status_sockets() {
            let _ = fs::remove_file(stale);
        }
        let socket = volume.status_socket(shared.ballot);
        let status = with_short_path(&socket, UnixListener::bind)
            .context(|| format!("cannot listen on {socket:?}"))?;
        Ok(Self { shared, status })
    }

    /// Gives its status, at any time.
    pub fn watcher(&self) -> impl Fn() -> Status + Send + 'static {
        let board = self.shared.board.clone();
        move || board.status()
    }

    /// Flushes, and leaves the latest root in the registry. Later requests are told that it is shutting
    /// down. It fails if it has been fenced.
    pub fn stop(&self) -> Result<()> {
        self.shared
            .stop()
            .map_err(|it| self.shared.volume.named(it))
    }

    /// Why the first request to fail did.
    pub fn first_failure(&self) -> Option<Error> {
        self.shared
            .board
            .first_failure()
            .map(|it| self.shared.volume.named(it))
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
        let _membership = lock(&self.shared.membership);
        self.shared.let_go();
        let _ = rustix::net::shutdown(&self.status, rustix::net::Shutdown::Both);
        let _ = fs::remove_file(self.shared.volume.status_socket(self.shared.ballot));
    }
}

fn tell_status(askers: &UnixListener, board: &Board) {
    for asker in askers.incoming() {
        match asker {
            // It fits the socket's buffer.
            Ok(mut asker) => {
                drop(asker.write_all(&serde_json::to_vec(&board.status()).expect("it has no maps")))
            }
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
}

impl Shared {
    /// Nothing is written to the copy without this check, under the lock of `state`.
    fn check(&self) -> Result<()> {
        match self.board.ending() {
            Some(error) => Err(error),
            None if self.is_stopping.load(SeqCst) => {
                Err(Error::new("it is stopping").with_kind(ErrorKind::Unavailable))
            }
            None => Ok(()),
        }
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        let state = lock(&self.state);
        self.check().map(|()| state)
    }

    /// Calls `work` again for as long as it has to wait for a backup.
    fn with_state<T>(&self, mut work: impl FnMut(&mut State) -> Result<T, Fault>) -> Result<T> {
        let (mut state, mut has_waited) = (self.state()?, false);
        loop {
            match work(&mut state) {
                Ok(done) => return Ok(done),
                Err(Fault::Failed(error)) => return Err(error),
                Err(Fault::Lost(id)) => {
                    self.board.wants_scrub.store(true, SeqCst);
                    return Err(Fault::Lost(id).into_error());
                }
                Err(Fault::Wait) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        self.changed.notify_all();
                    }
                    state = self.await_change(state, Duration::from_millis(100));
                    self.check()?;
                }
            }
        }
    }

    fn await_change<'a>(
        &self,
        state: MutexGuard<'a, State>,
        at_most: Duration,
    ) -> MutexGuard<'a, State> {
        (self
            .changed
            .wait_timeout(state, at_most)
            .unwrap_or_else(PoisonError::into_inner))
        .0
    }

    /// Sleeps if there has been a request since `seen`, which a busy loop would keep from the lock.
    fn give_way(&self, seen: &mut u64, time: Duration) {
        if std::mem::replace(seen, self.requests.load(SeqCst)) != *seen {
            thread::sleep(time);
        }
    }

    /// Lets another primary have the copy. [`Shared::check`] must fail already.
    fn let_go(&self) {
        let pages = &mut lock(&self.state).pages;
        pages.links.clear();
        pages.copy.unlock();
        self.changed.notify_all();
    }
}

impl State {
    fn header(&self, root: Root) -> Header {
        Header {
            root,
            whole: self.lacks_since.unwrap_or(root.entry.nonce),
        }
    }

    fn set_lack(&mut self, since: Option<Nonce>) {
        self.lacks_since = since;
        self.pages.board.repair(|it| it.is_whole = since.is_none());
    }
}
