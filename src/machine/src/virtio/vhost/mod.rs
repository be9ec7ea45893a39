//! A drive whose queue another process serves, over vhost-user.
//!
//! The back end has the queue only while the machine runs. Notifications pass through the drive's
//! thread in both directions, so the back end can neither interrupt a paused guest nor hold one of
//! KVM's descriptors.

mod connection;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod scripted;
#[cfg(test)]
mod tests;
mod worker;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use connection::{CONFIG_SIZE, Connection};
use jumpjack_error::{Context, Error, ErrorKind, Result};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::QueueState;
pub(super) use worker::VhostWorker;

use super::core::VirtioDevice;
use super::ring::Ring;
use super::{CoreCount, CoreNames, Description, Device, NextTurn, Violation};
use crate::deadline::{PATIENCE, poll_until};
use crate::memory::Memory;
use crate::snapshot::schema::virtio as schema;
use crate::{CacheMode, Drive, socket};

pub(crate) const GROUP: &str = "vhost_user_block";
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(5);
/// Those that need nothing of the monitor.
const PASSED_ON: u64 = 1 << VIRTIO_BLK_F_SIZE_MAX
    | 1 << VIRTIO_BLK_F_SEG_MAX
    | 1 << VIRTIO_BLK_F_RO
    | 1 << VIRTIO_BLK_F_BLK_SIZE
    | 1 << VIRTIO_BLK_F_TOPOLOGY
    | 1 << VIRTIO_BLK_F_DISCARD
    | 1 << VIRTIO_BLK_F_WRITE_ZEROES;
const CORE_NAMES: CoreNames = &[
    (CoreCount::FailedActivations, "activate_fails"),
    (CoreCount::BadConfigAccesses, "cfg_fails"),
];
/// The metrics that say how long each step took the last time, in the order of [`Step`].
const TIMES: [&str; 3] = ["init_time_us", "activate_time_us", "config_change_time_us"];

enum Step {
    Init,
    Activate,
    ConfigChange,
}

/// A back end that has been greeted.
pub(crate) struct BackEnd {
    connection: Connection,
    features: u64,
    config: Vec<u8>,
    times: [AtomicU64; 3],
}

impl BackEnd {
    pub fn connect(path: &Path) -> Result<Self> {
        Self::on(
            socket::connect(path).help("start the back end first, and check its socket's path")?,
        )
    }

    fn on(stream: UnixStream) -> Result<Self> {
        let started = Instant::now();
        let mut connection = Connection::on(stream, Some(started + HANDSHAKE_PATIENCE));
        let (features, config) = (connection.greet()?, connection.config()?);
        if features & 1 << VIRTIO_F_VERSION_1 == 0 {
            return Err(Error::new("it has only the legacy interface of virtio")
                .help("use one that has virtio 1.0"));
        }
        // From now on only the drive's thread waits for it, as it would for a slow disk.
        connection.deadline = None;
        let back_end = Self {
            connection,
            features,
            config,
            times: Default::default(),
        };
        back_end.time(Step::Init, started);
        Ok(back_end)
    }

    pub fn is_read_only(&self) -> bool {
        self.features & 1 << VIRTIO_BLK_F_RO != 0
    }

    fn time(&self, step: Step, started: Instant) {
        let microseconds = started.elapsed().as_micros().try_into().unwrap_or(u64::MAX);
        self.times[step as usize].store(microseconds, Relaxed);
    }
}

pub(crate) struct VhostDrive {
    id: String,
    back_end: Arc<BackEnd>,
    offers_flush: bool,
    config: Vec<u8>,
    has_new_config: bool,
    /// Set by the main thread, until the worker has asked the back end.
    wants_config: bool,
    queue: Lease,
    /// Why the back end is of no more use.
    failure: Option<Error>,
}

/// Who has the queue.
enum Lease {
    Monitor,
    /// The worker would hand it over, if the driver is up.
    Wanted,
    /// With its state and the driver's features, which the worker is yet to take.
    Granted(QueueState, u64, Arc<Memory>),
    BackEnd,
    /// The driver has been reset, and waits until the back end has let go.
    Revoked,
    /// The back end has answered every request before this index.
    Returned(u16),
}

impl VhostDrive {
    pub fn new(drive: &Drive, back_end: Arc<BackEnd>) -> Self {
        Self {
            id: drive.id.clone(),
            offers_flush: drive.cache == CacheMode::Writeback,
            config: back_end.config.clone(),
            back_end,
            has_new_config: false,
            wants_config: false,
            queue: Lease::Monitor,
            failure: None,
        }
    }

    pub(super) fn worker(&self) -> VhostWorker {
        VhostWorker::new(self.back_end.clone())
    }
}

/// Fails if the back end has, since requests may have been lost with it.
pub(crate) fn check(drive: &VirtioDevice) -> Result<()> {
    drive
        .control(|it: &mut VhostDrive| it.failure.clone())?
        .map_or(Ok(()), Err)
}

/// For a drive that is revoked: waits until the back end has answered its last request, or else
/// hangs up on it.
pub(crate) fn release(drive: &VirtioDevice) -> Result<()> {
    let is_lent = |it: &mut VhostDrive| it.is_resetting();
    if poll_until(PATIENCE, || {
        (drive.control(is_lent) != Ok(true)).then_some(())
    })
    .is_none()
    {
        drive.control(|it: &mut VhostDrive| it.back_end.connection.hang_up())?;
        return Err(Error::new(
            "its back end has not answered every request, and may still be writing",
        ));
    }
    check(drive)
}

/// Reads the back end's configuration space again, and tells the guest if that has changed.
pub(crate) fn refresh(drive: &VirtioDevice) -> Result<()> {
    drive.control(|it: &mut VhostDrive| it.wants_config = true)?;
    let is_pending = |it: &mut VhostDrive| it.wants_config && it.failure.is_none();
    poll_until(PATIENCE, || {
        (drive.control(is_pending) != Ok(true)).then_some(())
    })
    .ok_or_else(|| {
        Error::new(format!(
            "its back end has not answered for {} s",
            PATIENCE.as_secs()
        ))
        .with_kind(ErrorKind::TimedOut)
        .help("check the back end, and try again")
    })?;
    check(drive)
}

impl Device for VhostDrive {
    fn description(&self) -> Description {
        let (back_end, flush) = (
            self.back_end.clone(),
            u64::from(self.offers_flush) << VIRTIO_BLK_F_FLUSH,
        );
        Description {
            group: GROUP,
            name: Some(self.id.clone()),
            kind: VIRTIO_ID_BLOCK,
            features: back_end.features & (PASSED_ON | flush),
            queues: 1,
            host_events: None,
            take_counts: Box::new(move || {
                TIMES
                    .into_iter()
                    .zip(back_end.times.iter().map(|it| it.load(Relaxed)))
                    .collect()
            }),
            core_names: CORE_NAMES,
        }
    }

    fn withheld_features(&self) -> u64 {
        !self.back_end.features
    }

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn process(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Violation> {
        match (&self.queue, rings) {
            (_, [_]) if self.failure.is_some() => return Err(Violation("its back end has failed")),
            (Lease::Wanted, [ring]) if ring.state().ready => {
                self.queue = Lease::Granted(ring.state(), features, ring.memory().clone())
            }
            (&Lease::Returned(index), [ring]) => {
                ring.skip_to(index);
                self.queue = Lease::Monitor;
            }
            (Lease::Wanted | Lease::Returned(_), _) => self.queue = Lease::Monitor,
            _ => {}
        }
        Ok(())
    }

    fn take_config_change(&mut self) -> bool {
        std::mem::take(&mut self.has_new_config)
    }

    fn next_turn(&mut self) -> NextTurn {
        NextTurn::default()
    }

    fn reset(&mut self) {
        self.queue = match self.queue {
            Lease::BackEnd | Lease::Revoked => Lease::Revoked,
            _ => Lease::Monitor,
        };
    }

    fn is_resetting(&self) -> bool {
        matches!(self.queue, Lease::Revoked)
    }

    fn save(&self) -> schema::Device {
        schema::Device::Vhost(self.config.clone())
    }

    fn restore(&mut self, saved: &schema::Device) -> Option<()> {
        let schema::Device::Vhost(config) = saved else {
            return None;
        };
        // It may have changed since the snapshot, or before it and unknown to the guest.
        self.has_new_config = true;
        (config.len() == CONFIG_SIZE).then_some(())
    }
}
