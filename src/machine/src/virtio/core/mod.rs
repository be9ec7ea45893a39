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
use kvm_ioctls::VmFd;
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
    pub(super) wakeup: Wakeup,
    offered_features: u64,
    is_kicked_in_line: bool,
    is_unplugged: AtomicBool,
    locked: Mutex<Locked>,
    /// Held while waiting for `locked`, so that a busy device cannot take it again ahead of a waiter.
    turnstile: Mutex<()>,
    interrupt: Arc<dyn Interrupt>,
    memory: Arc<Memory>,
    interrupts: Interrupts,
    counters: CoreCounters,
    /// Set from a wake-up until the turn that follows.
    was_woken: AtomicBool,
}

struct Locked {
    status: u32,
    /// Set once the host has begun to unplug it. No reset undoes that.
    is_revoked: bool,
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
            && !self.is_revoked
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
        interrupt: Arc<dyn Interrupt>,
    ) -> Result<Self> {
        let description = device.description();
        let offered_features =
            description.features | driver::COMMON_FEATURES & !device.withheld_features();
        let is_kicked_in_line = device.is_kicked_in_line();
        let locked = Mutex::new(Locked {
            status: 0,
            is_revoked: false,
            driver_features: 0,
            config_generation: 0,
            queues: (0..description.queues).map(|_| new_queue()).collect(),
            offered: vec![0; description.queues],
            held: Held::default(),
            device,
            log: LogBudget::default(),
        });
        Ok(Self {
            description,
            wakeup: Wakeup::new()?,
            offered_features,
            is_kicked_in_line,
            is_unplugged: false.into(),
            locked,
            turnstile: Mutex::default(),
            interrupt,
            memory,
            interrupts: Interrupts::default(),
            counters: CoreCounters::default(),
            was_woken: false.into(),
        })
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

    /// Whether its notifications must exit to [`Self::kick`], and so cannot have an ioeventfd.
    pub fn is_kicked_in_line(&self) -> bool {
        self.is_kicked_in_line
    }

    /// For a vCPU whose notification has exited.
    pub fn kick(&self) {
        if self.is_kicked_in_line {
            self.take_turn(false);
        }
        self.notify();
    }

    /// Takes it from its driver for good. Requests in flight are completed, and no others are taken.
    pub fn revoke(&self) -> Result<()> {
        let mut locked = self.lock_or_give_up()?;
        locked.is_revoked = true;
        locked.device.reset();
        self.notify();
        Ok(())
    }

    pub fn is_revoked(&self) -> Result<bool> {
        Ok(self.lock_or_give_up()?.is_revoked)
    }

    /// Has its thread finish, as at the guest's end.
    pub fn unplug(&self) {
        self.is_unplugged.store(true, Relaxed);
        self.notify();
    }

    pub fn is_unplugged(&self) -> bool {
        self.is_unplugged.load(Relaxed)
    }

    pub fn connect(&self, vm: &Arc<VmFd>) -> Result<()> {
        self.lock().device.connect(vm, &self.memory)
    }

    pub fn disconnect(&self, vm: &VmFd) -> Result<()> {
        self.lock_or_give_up()?.device.disconnect(vm, &self.memory)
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

    /// Whether a driver has claimed the device, even if it has not started it or has been stopped.
    pub fn has_driver(&self) -> Result<bool> {
        Ok(
            (self.lock_or_give_up()?)
                .has_status(VIRTIO_CONFIG_S_DRIVER | VIRTIO_CONFIG_S_DRIVER_OK),
        )
    }

    /// Lets the main thread at the device between two turns. The driver is told if its configuration
    /// space has changed.
    pub fn control<D: Device, T>(&self, work: impl FnOnce(&mut D) -> T) -> Result<T> {
        let mut locked = self.lock_or_give_up()?;
        let before = locked.device.config();
        let result = work(locked.device());
        if locked.device.config() != before {
            self.announce_config(&mut locked);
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
        let to_signal = held.end_turn(&rings, self.interrupt.is_shared());
        if to_signal != 0 {
            self.signal_queues(to_signal);
        }
        let was_woken = self.was_woken.load(Relaxed);
        self.was_woken.store(false, Relaxed);
        self.counters.count_turn(&rings, offered, was_woken);
        if rings.iter().any(Ring::wants_another_turn) {
            self.notify();
        }
        if locked.device.take_config_change() {
            self.announce_config(&mut locked);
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

    /// For a device whose queues another process serves.
    pub(super) fn signal_queues(&self, queues: u32) {
        self.interrupts.triggers.bump();
        self.interrupt.signal_queues(queues);
    }

    fn announce_config(&self, locked: &mut Locked) {
        locked.config_generation = locked.config_generation.wrapping_add(1);
        if locked.is_live() {
            self.interrupts.config_updates.bump();
            self.signal_config();
        }
    }

    fn signal_config(&self) {
        self.interrupts.triggers.bump();
        self.interrupt.signal_config();
    }
}
