//! How a machine ends.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use jumpjack_error::Result;
pub use jumpjack_error::report::GuestExit as Exit;

use crate::wakeup::Wakeup;

/// Where any thread can end the machine. The first reason given stands.
pub(crate) struct Ending {
    reason: OnceLock<Result<Exit>>,
    stopping: AtomicBool,
    wakeup: Wakeup,
}

impl Ending {
    pub fn new() -> Result<Self> {
        Ok(Self {
            reason: OnceLock::new(),
            stopping: AtomicBool::new(false),
            wakeup: Wakeup::new()?,
        })
    }

    pub fn end(&self, reason: Result<Exit>) {
        self.reason.get_or_init(|| reason);
        self.stop();
    }

    /// Ends the machine if a thread's work has failed.
    pub fn end_if_failed(&self, result: Result<()>) {
        if let Err(error) = result {
            self.end(Err(error));
        }
    }

    /// Tells every thread to finish.
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.wakeup.wake();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }

    pub fn reason(&self) -> Option<Result<Exit>> {
        self.reason.get().cloned()
    }
}

impl AsFd for Ending {
    /// Readable from the moment that the machine is stopping.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}
