//! The signal that brings a vCPU's thread out of the guest.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::Duration;

use jumpjack_error::{Error, Result};
use vmm_sys_util::signal::{register_signal_handler, unblock_signal};

/// A standard signal is pending once at most. Real-time ones would pile up behind a stuck thread,
/// in a queue that all of the user's processes share.
const KICK: libc::c_int = libc::SIGURG;

/// Lets [`kick`] reach the threads that the caller starts from now on.
pub(crate) fn allow_kicks() -> Result<()> {
    extern "C" fn nothing(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
    register_signal_handler(KICK, nothing).map_err(io::Error::from)?;
    // Whoever started the monitor may have had it blocked.
    unblock_signal(KICK).map_err(Error::new)
}

/// Brings the vCPUs that are in the guest out of it.
pub(crate) fn kick(threads: &[JoinHandle<()>]) {
    for thread in threads {
        // SAFETY: the handle keeps the thread's id valid. The call fails only if the thread has ended.
        unsafe { libc::pthread_kill(thread.as_pthread_t(), KICK) };
    }
}

/// How long to wait after each kick. One that comes just before the thread enters the guest is lost,
/// so the next follows soon. A thread that is stuck gets ever fewer.
pub(crate) fn kick_intervals() -> impl Iterator<Item = Duration> {
    let longer = |last: &Duration| Some((*last * 5 / 4).min(Duration::from_millis(10)));
    std::iter::successors(Some(Duration::from_micros(100)), longer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_is_stuck_for_a_second_gets_about_a_hundred_kicks() {
        assert!(kick_intervals().take(4).sum::<Duration>() < Duration::from_millis(1));
        assert!(kick_intervals().take(120).sum::<Duration>() > Duration::from_secs(1));
        assert_eq!(kick_intervals().nth(1000), Some(Duration::from_millis(10)));
    }
}
