//! Threads that run at the same time as their parent from their first moment.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope, ScopedJoinHandle};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Locks a mutex. A panic in one thread ends the program, so poison has nothing to protect.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts `work` on another core than the caller's, if the process may use one.
///
/// Linux often queues a new thread behind its parent while another core idles, and moves it only
/// milliseconds later. That is as long as a whole load takes.
pub fn spawn_beside<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    let parents_core = sched_getcpu();
    let thread = thread::Builder::new().spawn_scoped(scope, move || {
        // Where it cannot leave, it is only slower.
        let _ = leave_core(parents_core);
        wiping_stack(work)
    })?;
    // If it is queued behind us, this lets it leave.
    thread::yield_now();
    Ok(thread)
}

/// For all of a thread's work, if that handles a layout: the C library keeps the top of an ended
/// thread's stack.
pub fn wiping_stack<T>(work: impl FnOnce() -> T) -> T {
    let result = in_own_frame(work);
    zeroize::zeroize_stack::<{ 16 << 10 }>();
    result
}

#[inline(never)]
fn in_own_frame<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// Moves this thread off `core`, without tying it to any.
fn leave_core(core: usize) -> rustix::io::Result<()> {
    if sched_getcpu() != core {
        return Ok(());
    }
    let allowed = sched_getaffinity(None)?;
    let mut others = allowed;
    others.unset(core);
    sched_setaffinity(None, &others)?;
    sched_setaffinity(None, &allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_leaves_a_core_may_still_use_every_one() {
        let allowed = sched_getaffinity(None).unwrap();
        assert_eq!(leave_core(sched_getcpu()).is_ok(), allowed.count() > 1);
        assert!(sched_getaffinity(None).unwrap() == allowed);
    }
}
