//! The virtio MMIO transport, version 2, and the thread that serves a device.

mod causes;
mod registers;
mod saved;

use std::any::Any;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

pub(crate) use causes::Causes;
use jumpjack_error::Result;
use rustix::event::PollFlags;
pub(crate) use saved::SavedTransport;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use virtio_queue::{Queue, QueueT};

use super::ring::{QUEUE_SIZE, Ring};
use super::{Description, Device, NextTurn, Violation};
use crate::devices::LogBudget;
use crate::devices::interrupt::Line;
use crate::devices::wakeup::{Wakeup, wait};
use crate::exit::Ending;
use crate::gate::Gate;
use crate::memory::Memory;
use crate::{Metrics, lock};

jumpjack_telemetry::counters! {
    pub(crate) struct Interrupts { triggers, config_updates }
}

jumpjack_telemetry::counters! {
    /// Reported with the device's own: how often it was stopped for a broken rule.
    pub(crate) struct Stops { event_fails }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
struct State {
    status: u32,
    offered_page: u32,
    accepted_page: u32,
    accepted_features: u64,
    selected_queue: u32,
    config_generation: u32,
}

impl State {
    fn has(&self, status: u32) -> bool {
        self.status & status != 0
    }

    fn is_live(&self) -> bool {
        self.has(VIRTIO_CONFIG_S_DRIVER_OK)
            && !self.has(VIRTIO_CONFIG_S_NEEDS_RESET | VIRTIO_CONFIG_S_FAILED)
    }
}

struct Locked {
    state: State,
    queues: Vec<Queue>,
    device: Box<dyn Device>,
    log: LogBudget,
}

fn new_queue() -> Queue {
    Queue::new(QUEUE_SIZE).expect("the size is a power of two")
}

pub(crate) struct Transport {
    description: Description,
    locked: Mutex<Locked>,
    /// Held while waiting for `locked`, so that a busy device cannot take it again ahead of a waiter.
    turnstile: Mutex<()>,
    causes: Causes,
    interrupts: Interrupts,
    stops: Stops,
    line: Line,
    doorbell: Arc<Wakeup>,
    memory: Arc<Memory>,
}

impl Transport {
    pub fn new(
        device: Box<dyn Device>,
        memory: Arc<Memory>,
        (doorbell, causes): (Arc<Wakeup>, Causes),
        line: Line,
    ) -> Self {
        let description = device.description();
        let locked = Mutex::new(Locked {
            state: State::default(),
            queues: (0..description.queues).map(|_| new_queue()).collect(),
            device,
            log: LogBudget::default(),
        });
        Self {
            description,
            locked,
            turnstile: Mutex::default(),
            causes,
            interrupts: Interrupts::default(),
            stops: Stops::default(),
            line,
            doorbell,
            memory,
        }
    }

    fn lock(&self) -> MutexGuard<'_, Locked> {
        let _next_in_line = lock(&self.turnstile);
        lock(&self.locked)
    }

    pub fn name(&self) -> String {
        self.description.name()
    }

    pub fn group(&self) -> &str {
        self.description.group
    }

    pub fn is(&self, group: &str, id: Option<&str>) -> bool {
        self.description.group == group && self.description.id.as_deref() == id
    }

    /// Whether a driver is using the device.
    pub fn is_live(&self) -> bool {
        self.lock().state.is_live()
    }

    /// Lets the host at the device between two turns, and tells the driver if it is changed.
    pub fn with_device<D: Device, T>(&self, work: impl FnOnce(&mut D) -> T) -> T {
        let mut locked = self.lock();
        let before = locked.device.config();
        let device: &mut dyn Any = &mut *locked.device;
        let result = work(
            device
                .downcast_mut()
                .expect("a group has one type of device"),
        );
        if locked.device.config() != before {
            locked.state.config_generation = locked.state.config_generation.wrapping_add(1);
            if locked.state.is_live() {
                self.interrupts.config_updates.bump();
                self.interrupt(VIRTIO_MMIO_INT_CONFIG);
            }
        }
        self.doorbell.wake();
        result
    }

    pub fn report(&self, metrics: &mut Metrics) {
        let Description {
            group,
            id,
            take_counts,
            ..
        } = &self.description;
        let mut counts = take_counts();
        counts.extend(self.stops.take());
        if let Some(id) = id {
            metrics.add(format!("{group}_{id}"), counts.clone());
        }
        metrics.add(*group, counts);
        metrics.add("interrupts", self.interrupts.take());
    }

    fn stop(&self, locked: &mut Locked, Violation(how): Violation) {
        if locked.log.allows() {
            log::warn!(
                "{} is stopped until the guest resets it: {how}",
                self.name()
            );
        }
        self.stops.event_fails.bump();
        locked.state.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        locked.device.reset();
        self.interrupt(VIRTIO_MMIO_INT_CONFIG);
    }

    fn interrupt(&self, cause: u32) {
        self.interrupts.triggers.bump();
        self.causes.change(|bits| bits | cause);
        self.line.pulse();
    }

    /// Serves the device until the machine ends. The last turn takes what the guest sent last.
    pub fn serve(&self, gate: &Gate, ending: &Ending) -> Result<()> {
        let mut next = NextTurn {
            deadline: None,
            on_host_event: true,
        };
        loop {
            let host_events = self
                .description
                .host_events
                .as_ref()
                .filter(|_| next.on_host_event);
            let sources = [
                self.doorbell.as_fd(),
                host_events.map_or(ending.as_fd(), AsFd::as_fd),
                ending.as_fd(),
            ];
            let timeout = next
                .deadline
                .map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let [rang, host_is_ready, is_last] =
                wait(sources.map(|source| (source, PollFlags::IN)), timeout)?;
            let Some(_pass) = gate.enter() else {
                return Ok(());
            };
            if rang {
                self.doorbell.clear();
            }
            next = self.take_turn(host_is_ready);
            if is_last {
                self.lock().device.finish();
                return Ok(());
            }
        }
    }

    pub(super) fn take_turn(&self, host_is_ready: bool) -> NextTurn {
        let mut locked = self.lock();
        let Locked {
            state,
            queues,
            device,
            ..
        } = &mut *locked;
        if host_is_ready {
            device.on_host_event();
        }
        let live = queues.iter_mut().filter(|_| state.is_live());
        let mut rings: Vec<_> = live.map(|queue| Ring::new(queue, &self.memory)).collect();
        let result = device.process(&mut rings, state.accepted_features);
        if rings
            .iter()
            .fold(false, |so_far, ring| so_far | ring.end_turn())
        {
            self.interrupt(VIRTIO_MMIO_INT_VRING);
        }
        if rings.iter().any(Ring::wants_another_turn) {
            self.doorbell.wake();
        }
        if let Err(violation) = result {
            self.stop(&mut locked, violation);
        }
        locked.device.next_turn()
    }
}
