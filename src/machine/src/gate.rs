//! Pausing. Every thread that changes the guest's state does so from inside one gate.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use crate::deadline::backoff;
use crate::lock;

#[derive(Default)]
pub(crate) struct Gate {
    state: Mutex<State>,
    /// Changed under the lock only.
    is_closed: AtomicBool,
    opened: Condvar,
    emptied: Condvar,
}

#[derive(Default)]
struct State {
    inside: Vec<Thread>,
    is_abandoned: bool,
}

/// Keeps a pause waiting until it is dropped.
pub(crate) struct Pass<'a>(&'a Gate, ThreadId);

impl Gate {
    /// Waits while the machine is paused. Gives nothing if it ends that way.
    pub fn enter(&self) -> Option<Pass<'_>> {
        let must_wait = |state: &mut State| self.is_closed() && !state.is_abandoned;
        let state = self.opened.wait_while(lock(&self.state), must_wait);
        self.admit(state.unwrap_or_else(PoisonError::into_inner))
    }

    /// Gives nothing while the machine is paused.
    pub fn try_enter(&self) -> Option<Pass<'_>> {
        self.admit(lock(&self.state))
    }

    fn admit(&self, mut state: MutexGuard<State>) -> Option<Pass<'_>> {
        let thread = (!self.is_closed()).then(thread::current)?;
        let pass = Pass(self, thread.id());
        state.inside.push(thread);
        Some(pass)
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    /// Closes it, and calls `hurry` until every thread has left or `patience` has run out. Returns the
    /// threads that are still inside.
    pub fn close(&self, patience: Duration, hurry: impl Fn()) -> Vec<Thread> {
        let (mut state, started) = (lock(&self.state), Instant::now());
        self.is_closed.store(true, Ordering::SeqCst);
        for interval in backoff() {
            if state.inside.is_empty() || started.elapsed() >= patience {
                break;
            }
            hurry();
            let woken = self.emptied.wait_timeout(state, interval);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.inside.clone()
    }

    pub fn open(&self) {
        let _state = lock(&self.state);
        self.is_closed.store(false, Ordering::SeqCst);
        self.opened.notify_all();
    }

    /// Sends the waiting threads away, so that a paused machine ends just as it was.
    pub fn abandon(&self) {
        lock(&self.state).is_abandoned = true;
        self.opened.notify_all();
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.inside.retain(|thread| thread.id() != self.1);
        if state.inside.is_empty() && self.0.is_closed() {
            self.0.emptied.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn no_work_is_done_behind_a_closed_gate() {
        let (gate, work) = (Gate::default(), AtomicUsize::new(0));
        thread::scope(|scope| {
            scope.spawn(|| {
                while let Some(_pass) = gate.enter() {
                    thread::yield_now();
                    work.fetch_add(1, Ordering::SeqCst);
                }
            });
            for _ in 0..50 {
                gate.open();
                let before = work.load(Ordering::SeqCst);
                while work.load(Ordering::SeqCst) == before {
                    thread::yield_now();
                }
                assert!(gate.close(Duration::MAX, || {}).is_empty());
                let at_pause = work.load(Ordering::SeqCst);
                thread::sleep(Duration::from_micros(200));
                assert_eq!(work.load(Ordering::SeqCst), at_pause);
            }
            gate.abandon();
        });
    }
}
