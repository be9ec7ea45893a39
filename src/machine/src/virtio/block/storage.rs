//! Where a drive's bytes are, and the interface through which they are reached.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use jumpjack_nbd::Lease;
use rustix::event::PollFlags;

use crate::virtio::buffers::OwnedBuffers;
use crate::virtio::vhost::BackEnd;

/// The storage behind a drive: a raw image, a block device of the host, an NBD export or a vhost-user back end.
#[derive(Clone)]
pub struct Storage {
    /// In bytes.
    pub(super) size: u64,
    pub(super) is_read_only: bool,
    pub(super) can_discard: bool,
    pub(super) place: Place,
    /// That of a volume, which its engine replaces at each connection.
    pub(super) lease: Option<Arc<Mutex<Lease>>>,
    pub(super) new_engine: NewEngine,
}

/// Only a drive's thread calls it, so that a start which fails uses up no connection.
pub(super) type NewEngine = Arc<dyn Fn() -> Box<dyn Engine> + Send + Sync>;

#[derive(Clone)]
pub(super) enum Place {
    Nowhere,
    File(Arc<File>),
    Socket(PathBuf),
    BackEnd(Arc<BackEnd>),
}

impl Storage {
    /// Whether writes are refused.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// The socket of its NBD server, which the monitor must be able to reach again.
    pub fn socket(&self) -> Option<&Path> {
        match &self.place {
            Place::Socket(path) => Some(path),
            _ => None,
        }
    }

    pub(crate) fn back_end(&self) -> Option<&Arc<BackEnd>> {
        match &self.place {
            Place::BackEnd(back_end) => Some(back_end),
            _ => None,
        }
    }

    /// The file of the host that holds its bytes, for the machine to lock.
    pub(crate) fn file(&self) -> Option<Arc<File>> {
        match &self.place {
            Place::File(file) => Some(file.clone()),
            _ => None,
        }
    }
}

/// The device has checked that each range lies inside the storage.
pub(super) enum Operation {
    Read {
        offset: u64,
        buffers: OwnedBuffers,
    },
    Write {
        offset: u64,
        buffers: OwnedBuffers,
    },
    /// Makes every write durable that was completed before it was submitted.
    Flush,
    Discard {
        offset: u64,
        length: u32,
    },
}

/// Names an operation from its submission to its completion.
pub(super) type Tag = usize;
pub(super) type Completion = (Tag, io::Result<()>);

/// Carries operations out, many at a time and in any order. It belongs to the drive's thread, which
/// holds no lock while it calls it. Draining is completing all that was submitted.
pub(super) trait Engine: Send {
    fn submit(&mut self, tag: Tag, operation: Operation);

    /// Has the next operation take a new lease, or fail if another client has written. Nothing may be
    /// in flight or unflushed.
    fn renew_lease(&mut self) {}

    /// Makes what progress it can, and adds the operations that have finished to `completions`.
    fn complete(&mut self, completions: &mut Vec<Completion>);

    /// When `complete` should next be called, at the latest.
    fn deadline(&self) -> Option<Instant>;

    /// Hands over the completed writes that would be lost with the engine. Returns whether any remain.
    fn wind_up(&mut self) -> bool {
        false
    }

    /// A descriptor whose events call for `complete`.
    fn events(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        None
    }
}
