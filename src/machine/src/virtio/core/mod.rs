//! A virtio device with its status, features and queues. It knows no transport.

mod counts;
mod driver;
mod held;
mod interrupt;
mod saved;

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

pub(crate) use counts::{CoreCount, CoreCounters, CoreNames};
pub(crate) use driver::QueueField;
use held::Held;
pub(crate) use interrupt::Interrupt;
use jumpjack_error::{Error, ErrorKind, Result};
use virtio_bindings::virtio_config::*;
use virtio_queue::{Queue, QueueT};

use super::ring::{QUEUE_SIZE, Ring, Violation};
use super::{Description, Device, NextTurn};
use crate::deadline::{PATIENCE, poll_until};
use crate::log_budget::LogBudget;
use crate::memory::Memory;
use crate::{Metrics, Wakeup, lock, try_lock};

jumpjack_telemetry::counters! {
    pub(crate) struct Interrupts { triggers, config_updates }
}

pub(crate) struct VirtioDevice {
    pub(super) description: Description,
    /// Wakes the device's thread. The driver's notifications of every queue arrive here.
    pub(super) wakeup: Arc<Wakeup>,
    locked: Mutex<Locked>,
    /// Held while waiting for `locked`, so that a busy device cannot take it again ahead of a waiter.
    turnstile: Mutex<()>,
    interrupt: Arc<dyn Interrupt>,
    memory: Arc<Memory>,
    interrupts: Interrupts,
    counters: CoreCounters,
    /// Set from a wake-up until the turn that follows. Only the device's thread uses it.
    was_woken: AtomicBool,
}

struct Locked {
    status: u32,
    driver_features: u64,
    config_generation: u32,
    queues: Vec<Queue>,
    /// Each queue's available index in the last turn.
    offered: Vec<u16>,
    held: Held,
    device: Box<dyn Device>,
    log: LogBudget,
}

impl Locked {
    fn has_status(&self, bits: u32) -> bool {
        self.status & bits != 0
    }

    fn is_live(&self) -> bool {
        self.has_status(VIRTIO_CONFIG_S_DRIVER_OK)
            && !self.has_status(VIRTIO_CONFIG_S_NEEDS_RESET | VIRTIO_CONFIG_S_FAILED)
    }

    fn device<D: Device>(&mut self) -> &mut D {
        let device: &mut dyn Any = &mut *self.device;
        device
            .downcast_mut()
            .expect("an id names the type of its device")
    }
}

fn new_queue() -> Queue {
    Queue::new(QUEUE_SIZE).expect("the size is a power of two")
}

impl VirtioDevice {
    pub fn new(
        device: Box<dyn Device>,
        memory: Arc<Memory>,
        wakeup: Arc<Wakeup>,
        interrupt: Arc<dyn Interrupt>,
    ) -> Self {
        let description = device.description();
        let locked = Mutex::new(Locked {
            status: 0,
            driver_features: 0,
            config_generation: 0,
            queues: (0..description.queues).map(|_| new_queue()).collect(),
            offered: vec![0; description.queues],
            held: Held::default(),
            device,
            log: LogBudget::default(),
        });
        Self {
            description,
            wakeup,
            locked,
            turnstile: Mutex::default(),
            interrupt,
            memory,
            interrupts: Interrupts::default(),
            counters: CoreCounters::default(),
            was_woken: false.into(),
        }
    }

    pub fn id(&self) -> String {
        self.description.id()
    }

    pub fn group(&self) -> &str {
        self.description.group
    }

    /// Gives the device a turn soon.
    pub fn notify(&self) {
        self.wakeup.wake();
    }

    /// For the device's thread, which [`Self::notify`] or the driver has woken.
    pub(super) fn take_wakeup(&self) {
        self.wakeup.clear();
        self.was_woken.store(true, Relaxed);
    }

    /// For what a transport or a worker sees, and the core does not.
    pub fn count(&self, count: CoreCount) {
        self.counters.of(count).bump();
    }

    fn lock(&self) -> MutexGuard<'_, Locked> {
        let _next_in_line = lock(&self.turnstile);
        lock(&self.locked)
    }

    /// For the main thread. The lock's holder may be in a page fault that a page server never answers.
    fn lock_or_give_up(&self) -> Result<MutexGuard<'_, Locked>> {
        let mut place_in_line = None;
        let attempt = || {
            place_in_line = place_in_line.take().or_else(|| try_lock(&self.turnstile));
            place_in_line.as_ref().and_then(|_| try_lock(&self.locked))
        };
        poll_until(PATIENCE, attempt).ok_or_else(|| {
            let (id, seconds) = (self.id(), PATIENCE.as_secs());
            Error::new(format!(
                "{id} has been waiting for the guest's memory for {seconds} s"
            ))
            .with_kind(ErrorKind::TimedOut)
            .help("check the page server, or the storage of the memory file")
        })
    }

    /// Whether a driver is using the device.
    pub fn is_live(&self) -> Result<bool> {
        Ok(self.lock_or_give_up()?.is_live())
    }

    /// Lets the main thread at the device between two turns. The driver is told if its configuration
    /// space has changed.
    pub fn control<D: Device, T>(&self, work: impl FnOnce(&mut D) -> T) -> Result<T> {
        let mut locked = self.lock_or_give_up()?;
        let before = locked.device.config();
        let result = work(locked.device());
        if locked.device.config() != before {
            locked.config_generation = locked.config_generation.wrapping_add(1);
            if locked.is_live() {
                self.interrupts.config_updates.bump();
                self.signal_config();
            }
        }
        self.notify();
        Ok(result)
    }

    /// Lets the device's own thread at it.
    pub(super) fn with<D: Device, T>(&self, work: impl FnOnce(&mut D) -> T) -> T {
        work(self.lock().device())
    }

    pub(super) fn take_turn(&self, host_is_ready: bool) -> NextTurn {
        let mut locked = self.lock();
        let (is_live, features) = (locked.is_live(), locked.driver_features);
        let Locked {
            queues,
            offered,
            held,
            device,
            ..
        } = &mut *locked;
        if host_is_ready {
            device.on_host_event();
        }
        let live = queues.iter_mut().filter(|_| is_live);
        let mut rings: Vec<_> = live.map(|queue| Ring::new(queue, &self.memory)).collect();
        let result = device.process(&mut rings, features);
        let to_signal = held.end_turn(&rings);
        if to_signal != 0 {
            self.interrupts.triggers.bump();
            self.interrupt.signal_queues(to_signal);
        }
        let was_woken = self.was_woken.load(Relaxed);
        self.was_woken.store(false, Relaxed);
        self.counters.count_turn(&rings, offered, was_woken);
        if rings.iter().any(Ring::wants_another_turn) {
            self.notify();
        }
        if let Err(violation) = result {
            self.stop(&mut locked, violation);
        }
        let mut next = locked.device.next_turn();
        next.deadline = next.deadline.into_iter().chain(locked.held.until).min();
        next
    }

    pub(super) fn finish(&self) {
        self.lock().device.finish();
    }

    pub fn report(&self, metrics: &mut Metrics) {
        let Description { group, name, .. } = &self.description;
        let own = (self.description.take_counts)();
        let counts = self.counters.take(self.description.core_names, own);
        match name {
            Some(name) => metrics.add_named(group, name, counts),
            None => metrics.add(group, counts),
        }
        metrics.add("interrupts", self.interrupts.take());
    }

    fn stop(&self, locked: &mut Locked, Violation(how): Violation) {
        if locked.log.allows() {
            log::warn!("{} is stopped until the guest resets it: {how}", self.id());
        }
        self.count(CoreCount::Stops);
        locked.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        locked.device.reset();
        self.signal_config();
    }

    fn signal_config(&self) {
        self.interrupts.triggers.bump();
        self.interrupt.signal_config();
    }
}
