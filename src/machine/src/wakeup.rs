//! Waking a thread, and waiting to be woken.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use jumpjack_error::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

/// A descriptor that is readable from `wake` until `clear`.
#[derive(Debug)]
pub struct Wakeup(EventFd);

impl Wakeup {
    /// One that is clear.
    pub fn new() -> Result<Self> {
        EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)
            .map(Self)
            .context(|| "cannot create an eventfd")
            .help("raise this process's limit on open files")
    }

    /// Makes it readable. A signal handler may call this.
    pub fn wake(&self) {
        // It fails only with the counter full, which is awake.
        let _ = self.0.write(1);
    }

    /// Makes it unreadable.
    pub fn clear(&self) {
        // It fails only with the counter empty, which is clear.
        let _ = self.0.read();
    }

    pub(crate) fn event(&self) -> &EventFd {
        &self.0
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the EventFd keeps the descriptor open for as long as `self` is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}

/// Waits until one of `sources` is ready, a signal comes or the time is up. Says which are ready.
pub fn wait<const N: usize>(
    sources: [(BorrowedFd, PollFlags); N],
    timeout: Option<Duration>,
) -> Result<[bool; N]> {
    let mut polled = sources.map(|(source, events)| PollFd::from_borrowed_fd(source, events));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match poll(&mut polled, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(polled.map(|source| !source.revents().is_empty())),
        Err(errno) => Err(std::io::Error::from(errno)).context(|| "cannot wait for events"),
    }
}
