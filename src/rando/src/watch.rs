//! Timing a load from outside.

use std::time::Instant;

/// A kind of work in a load. The kinds alternate in small pieces, on several threads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Bringing bytes to their place in the guest, the page faults included.
    Copy,
    /// Patching the references that the layout changes.
    Relocate,
    /// Putting the kernel's sorted tables into the new order.
    Tables,
}

impl Step {
    /// In lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::Relocate => "relocate",
            Self::Tables => "tables",
        }
    }
}

/// Is called at the end of each piece of work, on its thread, with the time at which it began.
pub type Watcher<'a> = &'a (dyn Fn(Step, Instant) + Sync);

pub(crate) fn timed<T>(watcher: Option<Watcher>, step: Step, work: impl FnOnce() -> T) -> T {
    let watch = watcher.map(|watcher| (watcher, Instant::now()));
    let result = work();
    if let Some((watcher, started)) = watch {
        watcher(step, started);
    }
    result
}
