//! The signal that brings a vCPU's thread out of the guest.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;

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

/// Brings the vCPUs that are in the guest out of it. A kick that comes just before a thread enters the
/// guest is lost, so the caller repeats it.
pub(crate) fn kick(threads: &[JoinHandle<()>]) {
    for thread in threads {
        // SAFETY: the handle keeps the thread's id valid. The call fails only if the thread has ended.
        unsafe { libc::pthread_kill(thread.as_pthread_t(), KICK) };
    }
}
