//! The part of a vhost-user drive that its thread owns: handing the queue over, and taking it back.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use jumpjack_error::{Error, ErrorKind, Result};
use rustix::event::{PollFlags, epoll};
use virtio_queue::QueueState;
use vm_memory::{Bytes, GuestAddress};

use super::{BackEnd, Lease, Step, VhostDrive};
use crate::memory::Memory;
use crate::virtio::core::VirtioDevice;
use crate::virtio::worker::{Turn, Worker};
use crate::virtio::{CoreCount, NextTurn};
use crate::{Wakeup, wait};

/// How often the used ring is read while requests drain. A stopped queue need not notify.
const DRAIN_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct VhostWorker {
    back_end: Arc<BackEnd>,
    /// From the first time that the back end has the queue.
    signals: Option<Signals>,
    served: Option<Served>,
    has_failed: bool,
}

struct Signals {
    kick: Wakeup,
    call: Wakeup,
    /// Readable on a call, or when the back end hangs up.
    either: OwnedFd,
}

struct Served {
    memory: Arc<Memory>,
    used_index: GuestAddress,
    /// Set once the back end takes no more requests: the index up to which it owes answers.
    stopped_at: Option<u16>,
}

impl VhostWorker {
    pub(super) fn new(back_end: Arc<BackEnd>) -> Self {
        Self {
            back_end,
            signals: None,
            served: None,
            has_failed: false,
        }
    }

    fn work(&mut self, device: &VirtioDevice, turn: Turn) -> Result<()> {
        let connection = &self.back_end.connection;
        if let Some(signals) = self.signals.as_ref().filter(|_| turn.host_is_ready) {
            if signals.call.event().read().is_ok() {
                device.signal_queues(1);
            } else if wait([(connection.as_fd(), PollFlags::IN)], Some(Duration::ZERO))? == [true] {
                return Err(Error::new("it has hung up").with_kind(ErrorKind::Unavailable));
            }
        }
        let (wants_config, is_revoked) = device
            .with(|it: &mut VhostDrive| (it.wants_config, matches!(it.queue, Lease::Revoked)));
        if wants_config {
            let (started, config) = (Instant::now(), connection.config()?);
            self.back_end.time(Step::ConfigChange, started);
            device.with(|it: &mut VhostDrive| {
                it.has_new_config |= it.config != config;
                (it.config, it.wants_config) = (config, false);
            });
        }
        if is_revoked
            || !turn.may_take_requests
            || self
                .served
                .as_ref()
                .is_some_and(|it| it.stopped_at.is_some())
        {
            self.take_back(device)?;
        }
        if let Some(signals) = self
            .signals
            .as_ref()
            .filter(|_| turn.is_notified && self.served.is_some())
        {
            signals.kick.wake();
        }
        if turn.may_take_requests {
            self.hand_over(device)?;
        }
        Ok(())
    }

    fn hand_over(&mut self, device: &VirtioDevice) -> Result<()> {
        device.with(|it: &mut VhostDrive| {
            if matches!(it.queue, Lease::Monitor) {
                it.queue = Lease::Wanted;
            }
        });
        device.take_turn(false);
        let granted = device.with(|it: &mut VhostDrive| {
            match std::mem::replace(&mut it.queue, Lease::BackEnd) {
                Lease::Granted(queue, features, memory) => Some((queue, features, memory)),
                other => {
                    it.queue = other;
                    None
                }
            }
        });
        let Some((queue, features, memory)) = granted else {
            return Ok(());
        };
        let started = Instant::now();
        self.start(&queue, features, &memory)
            .inspect_err(|_| device.count(CoreCount::FailedActivations))?;
        self.back_end.time(Step::Activate, started);
        self.served = Some(Served {
            memory,
            used_index: GuestAddress(queue.used_ring + 2),
            stopped_at: None,
        });
        Ok(())
    }

    fn start(&mut self, queue: &QueueState, features: u64, memory: &Memory) -> Result<()> {
        let connection = &self.back_end.connection;
        connection.set_features(features)?;
        let signals = match &mut self.signals {
            Some(signals) => signals,
            none => {
                connection.share(memory)?;
                none.insert(Signals::new(connection.as_fd())?)
            }
        };
        connection.start_queue(queue, &signals.kick, &signals.call)?;
        signals.kick.wake();
        Ok(())
    }

    /// Some back ends stop the queue without waiting for their requests, so the used ring must show them all.
    fn take_back(&mut self, device: &VirtioDevice) -> Result<()> {
        let Some(served) = &mut self.served else {
            return Ok(());
        };
        let owed = match served.stopped_at {
            Some(index) => index,
            None => *served
                .stopped_at
                .insert(self.back_end.connection.stop_queue()?),
        };
        if served
            .memory
            .ram()
            .load::<u16>(served.used_index, Ordering::Acquire)
            .ok()
            != Some(owed)
        {
            return Ok(());
        }
        self.served = None;
        let is_live = device.with(|it: &mut VhostDrive| {
            let is_live = matches!(it.queue, Lease::BackEnd);
            it.queue = if is_live {
                Lease::Returned(owed)
            } else {
                Lease::Monitor
            };
            is_live
        });
        device.take_turn(false);
        // The call for the last answers may still be on its way, or never come.
        if is_live {
            device.signal_queues(1);
        }
        Ok(())
    }

    /// Nothing more will come from the back end, so nothing is waited for.
    fn let_go(&mut self, device: &VirtioDevice, failure: Option<Error>) {
        (self.served, self.signals, self.has_failed) = (None, None, true);
        self.back_end.connection.hang_up();
        device.with(|it: &mut VhostDrive| (it.queue, it.failure) = (Lease::Monitor, failure));
    }
}

impl Signals {
    fn new(socket: BorrowedFd) -> Result<Self> {
        let (kick, call) = (Wakeup::new()?, Wakeup::new()?);
        let either = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(std::io::Error::from)?;
        for source in [call.as_fd(), socket] {
            epoll::add(
                &either,
                source,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )
            .map_err(std::io::Error::from)?;
        }
        Ok(Self { kick, call, either })
    }
}

impl Worker for VhostWorker {
    fn take_turn(&mut self, device: &VirtioDevice, turn: Turn) -> NextTurn {
        if turn.has_ended {
            self.let_go(device, None);
        } else if !self.has_failed
            && let Err(error) = self.work(device, turn)
        {
            let error = error.context("its back end has failed");
            log::error!("{}: {error}", device.id());
            self.let_go(device, Some(error));
        }
        if self.has_failed && turn.may_take_requests && !turn.has_ended {
            device.take_turn(false);
        }
        let is_draining = self
            .served
            .as_ref()
            .is_some_and(|it| it.stopped_at.is_some());
        NextTurn {
            deadline: is_draining.then(|| Instant::now() + DRAIN_INTERVAL),
            on_host_event: self.served.is_some(),
        }
    }

    fn host_events<'a>(&'a self, _: &'a VirtioDevice) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((self.signals.as_ref()?.either.as_fd(), PollFlags::IN))
    }

    fn has_requests_in_flight(&self) -> bool {
        self.served.is_some()
    }
}
