//! The part of a vhost-user device that its thread owns: handing the queues over, and taking them back.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use jumpjack_error::{Error, ErrorKind, Result};
use rustix::event::{PollFlags, epoll};
use virtio_queue::QueueState;
use vm_memory::{Bytes, GuestAddress};

use super::{BackEnd, Lease, Step, VhostDevice};
use crate::memory::Memory;
use crate::virtio::core::VirtioDevice;
use crate::virtio::worker::{Turn, Worker};
use crate::virtio::{CoreCount, NextTurn};
use crate::{Wakeup, to_u32, wait};

/// How often the used ring is read while requests drain. A stopped queue need not notify.
const DRAIN_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct VhostWorker {
    back_end: Arc<BackEnd>,
    /// From the first time that the back end has the queues.
    signals: Option<Signals>,
    served: Option<Served>,
    has_failed: bool,
}

struct Signals {
    /// A back end reads a queue's kick to clear it, so no two can share one.
    queues: Vec<Doorbells>,
    /// Readable on a call, or when the back end hangs up.
    any: OwnedFd,
}

struct Doorbells {
    kick: Wakeup,
    call: Wakeup,
}

struct Served {
    memory: Arc<Memory>,
    /// Those that are not ready stay with the monitor.
    queues: Vec<QueueState>,
    /// Set once the back end takes no more requests: for each queue, the index up to which it owes answers.
    stopped_at: Option<Vec<(usize, u16)>>,
}

impl Served {
    fn lent(&self) -> impl Iterator<Item = (usize, &QueueState)> {
        self.queues.iter().enumerate().filter(|(_, it)| it.ready)
    }

    /// That of an available or a used ring.
    fn index(&self, ring: u64) -> Option<u16> {
        (self
            .memory
            .ram()
            .load(GuestAddress(ring + 2), Ordering::Acquire))
        .ok()
    }

    /// The driver's notification names no queue, so each one with unanswered requests is kicked.
    fn kick(&self, signals: &Signals) {
        for (number, queue) in self.lent() {
            if self.index(queue.avail_ring) != self.index(queue.used_ring) {
                signals.queues[number].kick.wake();
            }
        }
    }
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
            let called = signals.take_calls();
            if called != 0 {
                device.signal_queues(called);
            } else if wait([(connection.as_fd(), PollFlags::IN)], Some(Duration::ZERO))? == [true] {
                return Err(Error::new("it has hung up").with_kind(ErrorKind::Unavailable));
            }
        }
        let (wants_config, is_revoked) = device
            .with(|it: &mut VhostDevice| (it.wants_config, matches!(it.queues, Lease::Revoked)));
        if wants_config {
            let (started, config) = (Instant::now(), connection.config()?);
            self.back_end.time(Step::ConfigChange, started);
            device.with(|it: &mut VhostDevice| {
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
        if let (Some(signals), Some(served)) = (&self.signals, &self.served)
            && turn.is_notified
            && served.stopped_at.is_none()
        {
            served.kick(signals);
        }
        if turn.may_take_requests {
            self.hand_over(device)?;
        }
        Ok(())
    }

    fn hand_over(&mut self, device: &VirtioDevice) -> Result<()> {
        device.with(|it: &mut VhostDevice| {
            if matches!(it.queues, Lease::Monitor) {
                it.queues = Lease::Wanted;
            }
        });
        device.take_turn(false);
        let granted = device.with(|it: &mut VhostDevice| {
            match std::mem::replace(&mut it.queues, Lease::BackEnd) {
                Lease::Granted(queues, features, memory) => Some((queues, features, memory)),
                other => {
                    it.queues = other;
                    None
                }
            }
        });
        let Some((queues, features, memory)) = granted else {
            return Ok(());
        };
        let started = Instant::now();
        let served = Served {
            memory,
            queues,
            stopped_at: None,
        };
        self.start(&served, features)
            .inspect_err(|_| device.count(CoreCount::FailedActivations))?;
        self.back_end.time(Step::Activate, started);
        self.served = Some(served);
        Ok(())
    }

    fn start(&mut self, served: &Served, features: u64) -> Result<()> {
        let connection = &self.back_end.connection;
        connection.set_features(features)?;
        let signals = match &mut self.signals {
            Some(signals) => signals,
            none => {
                connection.share(&served.memory)?;
                none.insert(Signals::new(served.queues.len(), connection.as_fd())?)
            }
        };
        for (number, queue) in served.lent() {
            let Doorbells { kick, call } = &signals.queues[number];
            connection.start_queue(to_u32(number as u64), queue, kick, call)?;
            kick.wake();
        }
        Ok(())
    }

    /// Some back ends stop a queue without waiting for their requests, so the used ring must show them all.
    fn take_back(&mut self, device: &VirtioDevice) -> Result<()> {
        let Some(served) = &mut self.served else {
            return Ok(());
        };
        let owed = match served.stopped_at.take() {
            Some(owed) => owed,
            None => {
                let mut owed = Vec::new();
                for (number, _) in served.lent() {
                    owed.push((
                        number,
                        self.back_end.connection.stop_queue(to_u32(number as u64))?,
                    ));
                }
                owed
            }
        };
        if (owed.iter())
            .any(|&(number, index)| served.index(served.queues[number].used_ring) != Some(index))
        {
            served.stopped_at = Some(owed);
            return Ok(());
        }
        let returned = owed.iter().fold(0, |all, (number, _)| all | 1 << number);
        self.served = None;
        let is_live = device.with(|it: &mut VhostDevice| {
            let is_live = matches!(it.queues, Lease::BackEnd);
            it.queues = if is_live {
                Lease::Returned(owed)
            } else {
                Lease::Monitor
            };
            is_live
        });
        device.take_turn(false);
        // The call for the last answers may still be on its way, or never come.
        if is_live {
            device.signal_queues(returned);
        }
        Ok(())
    }

    /// Nothing more will come from the back end, so nothing is waited for.
    fn let_go(&mut self, device: &VirtioDevice, failure: Option<Error>) {
        (self.served, self.signals, self.has_failed) = (None, None, true);
        self.back_end.connection.hang_up();
        device.with(|it: &mut VhostDevice| (it.queues, it.failure) = (Lease::Monitor, failure));
    }
}

impl Signals {
    fn new(count: usize, socket: BorrowedFd) -> Result<Self> {
        let mut queues = Vec::new();
        for _ in 0..count {
            let (kick, call) = (Wakeup::new()?, Wakeup::new()?);
            queues.push(Doorbells { kick, call });
        }
        let any = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(std::io::Error::from)?;
        for source in queues.iter().map(|it| it.call.as_fd()).chain([socket]) {
            epoll::add(
                &any,
                source,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )
            .map_err(std::io::Error::from)?;
        }
        Ok(Self { queues, any })
    }

    /// A bit for each queue that the back end has called for.
    fn take_calls(&self) -> u32 {
        let called = |it: &Doorbells| u32::from(it.call.event().read().is_ok());
        (self.queues.iter().rev()).fold(0, |all, it| all << 1 | called(it))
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
            on_host_room: false,
        }
    }

    fn host_events<'a>(&'a self, _: &'a VirtioDevice) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((self.signals.as_ref()?.any.as_fd(), PollFlags::IN))
    }

    fn has_requests_in_flight(&self) -> bool {
        self.served.is_some()
    }
}
