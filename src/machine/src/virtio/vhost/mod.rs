//! A device whose queues another process serves, over vhost-user: a drive, or a shared folder.
//!
//! The back end has the queues only while the machine runs. Notifications pass through the device's
//! thread in both directions, so the back end can neither interrupt a paused guest nor hold one of
//! KVM's descriptors.

mod connection;
mod kind;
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
use kind::{DRIVE, Kind};
pub(crate) use kind::{FOLDER, TAG_SIZE};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_queue::QueueState;
pub(super) use worker::VhostWorker;

use super::core::VirtioDevice;
use super::ring::Ring;
use super::{CoreCount, CoreNames, Description, Device, NextTurn, Violation};
use crate::deadline::{PATIENCE, poll_until};
use crate::memory::Memory;
use crate::snapshot::schema::virtio as schema;
use crate::{CacheMode, Drive, SharedFolder, socket};

pub(crate) const GROUP: &str = DRIVE.group;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(5);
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
    /// One with a `tag` serves a folder, and any other a drive.
    pub fn connect(path: &Path, tag: Option<&str>) -> Result<Self> {
        (socket::connect(path).help("start the back end first, and check its socket's path"))
            .and_then(|stream| Self::on(stream, tag))
            .context(|| {
                format!(
                    "cannot use the vhost-user back end at \"{}\"",
                    path.display()
                )
            })
    }

    fn on(stream: UnixStream, tag: Option<&str>) -> Result<Self> {
        let started = Instant::now();
        let mut connection = Connection::on(stream, Some(started + HANDSHAKE_PATIENCE));
        let features = connection.greet(tag.is_none())?;
        let config = match tag {
            Some(tag) => kind::folder_config(tag),
            None => connection.config()?,
        };
        if features & 1 << VIRTIO_F_VERSION_1 == 0 {
            return Err(Error::new("it has only the legacy interface of virtio")
                .help("use one that has virtio 1.0"));
        }
        // From now on only the device's thread waits for it, as it would for a slow disk.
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

pub(crate) struct VhostDevice {
    id: String,
    kind: &'static Kind,
    back_end: Arc<BackEnd>,
    /// Those that the guest is offered, if the back end has them.
    features: u64,
    config: Vec<u8>,
    has_new_config: bool,
    /// Set by the main thread, until the worker has asked the back end.
    wants_config: bool,
    queues: Lease,
    /// Why the back end is of no more use.
    failure: Option<Error>,
}

/// Who has the queues.
enum Lease {
    Monitor,
    /// The worker would hand them over, if the driver is up.
    Wanted,
    /// With their states and the driver's features, which the worker is yet to take.
    Granted(Vec<QueueState>, u64, Arc<Memory>),
    BackEnd,
    /// The driver has been reset, and waits until the back end has let go.
    Revoked,
    /// The back end has answered every request before these indices, each after its queue's number.
    Returned(Vec<(usize, u16)>),
}

impl VhostDevice {
    pub fn drive(drive: &Drive, back_end: Arc<BackEnd>) -> Self {
        let mut device = Self::new(&DRIVE, &drive.id, back_end);
        device.features |= u64::from(drive.cache == CacheMode::Writeback) << VIRTIO_BLK_F_FLUSH;
        device
    }

    pub fn folder(folder: &SharedFolder) -> Self {
        Self::new(&FOLDER, &folder.tag, folder.back_end.clone())
    }

    fn new(kind: &'static Kind, id: &str, back_end: Arc<BackEnd>) -> Self {
        Self {
            id: id.into(),
            kind,
            features: kind.passed_on,
            config: back_end.config.clone(),
            back_end,
            has_new_config: false,
            wants_config: false,
            queues: Lease::Monitor,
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
        .control(|it: &mut VhostDevice| it.failure.clone())?
        .map_or(Ok(()), Err)
}

/// For a drive that is revoked: waits until the back end has answered its last request, or else
/// hangs up on it.
pub(crate) fn release(drive: &VirtioDevice) -> Result<()> {
    let is_lent = |it: &mut VhostDevice| it.is_resetting();
    if poll_until(PATIENCE, || {
        (drive.control(is_lent) != Ok(true)).then_some(())
    })
    .is_none()
    {
        drive.control(|it: &mut VhostDevice| it.back_end.connection.hang_up())?;
        return Err(Error::new(
            "its back end has not answered every request, and may still be writing",
        ));
    }
    check(drive)
}

/// Reads the back end's configuration space again, and tells the guest if that has changed.
pub(crate) fn refresh(drive: &VirtioDevice) -> Result<()> {
    drive.control(|it: &mut VhostDevice| it.wants_config = true)?;
    let is_pending = |it: &mut VhostDevice| it.wants_config && it.failure.is_none();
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

impl Device for VhostDevice {
    fn description(&self) -> Description {
        let back_end = self.back_end.clone();
        Description {
            group: self.kind.group,
            name: Some(self.id.clone()),
            kind: self.kind.device_type,
            features: back_end.features & self.features,
            queues: self.kind.queues,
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
        match (&self.queues, &*rings) {
            (_, [_, ..]) if self.failure.is_some() => {
                return Err(Violation("its back end has failed"));
            }
            (Lease::Wanted, [first, ..]) if rings.iter().any(|it| it.state().ready) => {
                let states = rings.iter().map(Ring::state).collect();
                self.queues = Lease::Granted(states, features, first.memory().clone())
            }
            (Lease::Returned(indices), [_, ..]) => {
                for &(queue, index) in indices {
                    rings[queue].skip_to(index);
                }
                self.queues = Lease::Monitor;
            }
            (Lease::Wanted | Lease::Returned(_), _) => self.queues = Lease::Monitor,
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
        self.queues = match self.queues {
            Lease::BackEnd | Lease::Revoked => Lease::Revoked,
            _ => Lease::Monitor,
        };
    }

    fn is_resetting(&self) -> bool {
        matches!(self.queues, Lease::Revoked)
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
