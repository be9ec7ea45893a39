//! The virtio block device.
//!
//! Under the device's lock, [`device`] checks requests and submits them. Without it, [`worker`] has an
//! engine carry them out, and brings the completions back. So no vCPU or API request waits for a disk.

mod device;
mod file;
mod nbd;
mod request;
mod storage;
#[cfg(test)]
mod tests;
mod uring;
mod worker;

use std::io;
use std::path::Path;
use std::sync::Arc;

use device::Drain;
pub(crate) use device::{Block, CORE_NAMES, Counters, GROUP};
pub(super) use file::open_image;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_nbd::Uri;
#[cfg(feature = "fuzzing")]
pub use nbd::fuzzing::{nbd_server, nbd_server_seeds};
pub use storage::Storage;
use storage::{NewEngine, Place};
pub use uring::IoRing;
use uring::UringEngine;
pub(crate) use worker::BlockWorker;

use super::core::VirtioDevice;
use super::vhost::BackEnd;
use crate::Drive;
use crate::deadline::{PATIENCE, poll_until};

impl Storage {
    /// Opens a path, or connects to an `nbd+unix:` URI. It is for writing too, unless `read_only`.
    pub fn open(path: &Path, read_only: bool) -> Result<Self> {
        match path.to_str().and_then(Uri::parse) {
            Some(uri) => uri.and_then(|uri| nbd::open(uri, read_only)),
            None => file::open(path, read_only),
        }
        .context(|| format!("cannot use \"{}\"", path.display()))
    }

    /// Connects to a vhost-user back end, which says whether the drive is read-only.
    pub fn connect(socket: &Path) -> Result<Self> {
        BackEnd::connect(socket, None).map(Self::of_back_end)
    }

    pub(super) fn of_back_end(back_end: BackEnd) -> Self {
        Self {
            size: 0,
            is_read_only: back_end.is_read_only(),
            can_discard: false,
            lease: None,
            place: Place::BackEnd(Arc::new(back_end)),
            new_engine: Arc::new(|| unreachable!("the back end serves the queue itself")),
        }
    }

    /// Whether `path` is an NBD URI.
    pub fn is_remote(path: &Path) -> bool {
        path.to_str().and_then(Uri::parse).is_some()
    }
}

fn engine_for(drive: &Drive) -> NewEngine {
    match (drive.ring.clone(), drive.storage.file()) {
        (Some(ring), Some(file)) => {
            Arc::new(move || Box::new(UringEngine::new(ring.clone(), file.clone())))
        }
        _ => drive.storage.new_engine.clone(),
    }
}

/// Returns once all that the guest has written to a drive is as durable as the drive's cache mode promises.
pub(crate) fn flush(drive: &VirtioDevice) -> Result<()> {
    drain(drive, |_, flushed| Ok(flushed?))
}

/// Fails if the drive is a volume that another client has written to.
pub(crate) fn check_lease(drive: &VirtioDevice) -> Result<()> {
    match drive.control(|block: &mut Block| block.version())? {
        // A flush that failed earlier is no reason, if the server has done this one.
        Some(_) => drain(drive, |_, flushed| match flushed {
            Err(error) if error.kind() != io::ErrorKind::InvalidData => Err(error.into()),
            _ => Ok(()),
        }),
        None => Ok(()),
    }
}

/// Swaps a drive's storage between two requests. The old one gets the flush that the guest can no
/// longer send it.
pub(crate) fn replace_storage(drive: &VirtioDevice, storage: Storage) -> Result<()> {
    drain(drive, |block, flushed| {
        if let Err(error) = flushed {
            log::error!(
                "{} may have lost writes to its former file: {error}",
                drive.id()
            );
        }
        block.set_storage(storage);
        Ok(())
    })
}

/// Calls `then` with the result of a flush, while nothing is in flight.
fn drain(
    drive: &VirtioDevice,
    then: impl FnOnce(&mut Block, io::Result<()>) -> Result<()>,
) -> Result<()> {
    // A disk may need long for a large cache of writes.
    let patience = 3 * PATIENCE;
    let drainer = Arc::new(());
    drive.control(|block: &mut Block| {
        (block.drain, block.drainer) = (Drain::Wanted, Arc::downgrade(&drainer));
    })?;
    let is_pending = |block: &mut Block| !matches!(block.drain, Drain::Done(_));
    poll_until(patience, || {
        (drive.control(is_pending) != Ok(true)).then_some(())
    });
    let result =
        drive.control(
            |block: &mut Block| match std::mem::replace(&mut block.drain, Drain::Off) {
                Drain::Done(flushed) => then(block, flushed),
                _ => Err(Error::new(format!(
                    "its storage has not answered for {} s",
                    patience.as_secs()
                ))
                .with_kind(ErrorKind::TimedOut)
                .help("check the disk or the NBD server, and try again")),
            },
        );
    drop(drainer);
    drive.notify();
    result?
}
