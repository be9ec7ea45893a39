//! The one thread that can start others once the guest runs.
//!
//! It is confined itself, to what any hot-plugged device's thread may do and to starting threads. A
//! new thread inherits that, and cannot shed it. It then adds its own confinement, which ends its
//! right to start any.

use std::sync::mpsc;

use jumpjack_error::{Error, Result};

use super::threads::{ThreadPlan, Waiting, spawn_named};
use super::{Confine, ThreadKind};
use crate::IoRing;
use crate::virtio::Device;

/// How many hot-plugged drives can have an io_uring at a time.
const SPARE_RINGS: usize = 8;

pub(super) struct Spawner {
    /// The thread ends when this is dropped.
    plans: mpsc::Sender<ThreadPlan>,
    spawned: mpsc::Receiver<Result<Waiting>>,
    confined: mpsc::Receiver<Result<()>>,
    confine: Option<Confine>,
    /// Made ahead, since a thread that could make a ring could make one without restrictions.
    rings: Result<Vec<IoRing>>,
}

impl Spawner {
    pub fn start(confine: Option<Confine>) -> Result<Self> {
        let ((plans, planned), (reply, spawned)) = (mpsc::channel::<ThreadPlan>(), mpsc::channel());
        let (own, (report, confined)) = (confine.clone(), mpsc::sync_channel(1));
        spawn_named("spawner".into(), move || {
            let _ = report.send(own.map_or(Ok(()), |confine| confine(ThreadKind::Spawner)));
            for plan in planned {
                let _ = reply.send(plan.spawn_jobs());
            }
        })?;
        Ok(Self {
            plans,
            spawned,
            confined,
            confine,
            rings: (0..SPARE_RINGS).map(|_| IoRing::new()).collect(),
        })
    }

    /// Fails unless it is confined.
    pub fn check(&self) -> Result<()> {
        self.confined.recv().map_err(Error::new)?
    }

    /// Returns the device's thread, once that is confined.
    pub fn spawn(&self, device: &dyn Device) -> Result<Waiting> {
        let plan = ThreadPlan::of_device(device, self.confine.clone());
        self.plans.send(plan).map_err(Error::new)?;
        let waiting = self.spawned.recv().map_err(Error::new)??;
        waiting.check().map(|()| waiting)
    }

    pub fn spare_ring(&self) -> Result<IoRing> {
        let rings = self.rings.as_ref().map_err(Error::clone)?;
        rings
            .iter()
            .find(|it| it.is_idle())
            .cloned()
            .ok_or_else(|| {
                Error::new(format!(
                    "{SPARE_RINGS} hot-plugged drives have an io_uring, which is the limit"
                ))
                .help("unplug one, or use \"io_engine\": \"Sync\"")
            })
    }
}
