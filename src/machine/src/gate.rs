//! Pausing. Every thread that changes the guest's state does so from inside one gate.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::cpu::kick_intervals;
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
    inside: usize,
    is_abandoned: bool,
}

/// Keeps a pause waiting until it is dropped.
pub(crate) struct Pass<'a>(&'a Gate);

impl Gate {
    /// Waits while the machine is paused. Gives nothing if it ends that way.
    pub fn enter(&self) -> Option<Pass<'_>> {
        let must_wait = |state: &mut State| self.is_closed() && !state.is_abandoned;
        let state = self.opened.wait_while(lock(&self.state), must_wait);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        (!self.is_closed()).then(|| {
            state.inside += 1;
            Pass(self)
        })
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    /// Returns once every thread has left, calling `hurry` until then.
    pub fn close(&self, hurry: impl Fn()) {
        let mut state = lock(&self.state);
        self.is_closed.store(true, Ordering::SeqCst);
        for interval in kick_intervals() {
            if state.inside == 0 {
                break;
            }
            hurry();
            let woken = self.emptied.wait_timeout(state, interval);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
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
        state.inside -= 1;
        if state.inside == 0 && self.0.is_closed() {
            self.0.emptied.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::thread;
    use std::time::Duration;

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
                gate.close(|| {});
                let at_pause = work.load(Ordering::SeqCst);
                thread::sleep(Duration::from_micros(200));
                assert_eq!(work.load(Ordering::SeqCst), at_pause);
            }
            gate.abandon();
        });
    }
}
