//! Working in other namespaces of the host's, on a thread that then ends.

use std::fs::File;
use std::os::fd::AsFd;
use std::{io, thread};

use jumpjack_error::{Context, Result};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// That of the calling thread. `kind` is its name under `/proc`.
pub fn current(kind: &str) -> Result<File> {
    File::open(format!("/proc/thread-self/ns/{kind}")).context(|| "cannot open a namespace")
}

/// For the calling thread, and those that it starts.
pub fn unshare(flags: UnshareFlags) -> Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe.
    let result = unsafe { unshare_unsafe(flags - UnshareFlags::FILES) };
    (result.map_err(io::Error::from)).context(|| "cannot make a namespace")
}

/// As [`unshare`].
pub fn enter(namespace: &File) -> Result<()> {
    (move_into_link_name_space(namespace.as_fd(), None).map_err(io::Error::from))
        .context(|| "cannot enter a namespace")
}

/// The thread has a working folder of its own too.
pub fn apart<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let work = || unshare(UnshareFlags::FS).and_then(|()| work());
    thread::scope(|scope| scope.spawn(work).join().expect("a panic ends the shim"))
}

pub fn within<T: Send>(namespace: &File, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    apart(|| enter(namespace).and_then(|()| work()))
}
