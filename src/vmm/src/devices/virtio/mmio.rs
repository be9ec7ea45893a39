//! The virtio MMIO transport, version 2: a device's registers, and the thread that serves it.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use jumpjack_error::Result;
use rustix::event::PollFlags;
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueT};

use super::ring::{QUEUE_SIZE, Ring};
use super::{Description, Device, Violation};
use crate::devices::LogBudget;
use crate::devices::interrupt::Line;
use crate::devices::wakeup::{Wakeup, wait};
use crate::exit::Ending;
use crate::memory::Memory;
use crate::{lock, to_u32};

const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;
const STOPPED: u32 = VIRTIO_CONFIG_S_NEEDS_RESET | VIRTIO_CONFIG_S_FAILED;

#[derive(Debug, Default)]
struct State {
    status: u32,
    offered_page: u32,
    accepted_page: u32,
    accepted_features: u64,
    selected_queue: u32,
    queues: Vec<Queue>,
}

impl State {
    fn new(queues: usize) -> Self {
        let queue = |_| Queue::new(QUEUE_SIZE).expect("the size is a power of two");
        Self {
            queues: (0..queues).map(queue).collect(),
            ..Self::default()
        }
    }

    fn has(&self, status: u32) -> bool {
        self.status & status != 0
    }
}

struct Locked {
    state: State,
    device: Box<dyn Device>,
    log: LogBudget,
}

pub(crate) struct Transport {
    description: Description,
    locked: Mutex<Locked>,
    /// Outside the lock, so that the guest's interrupt handler never waits for the host's I/O.
    interrupt_status: AtomicU32,
    line: Line,
    doorbell: Arc<Wakeup>,
    memory: Arc<Memory>,
}

impl Transport {
    pub fn new(
        device: Box<dyn Device>,
        memory: Arc<Memory>,
        doorbell: Arc<Wakeup>,
        line: Line,
    ) -> Self {
        let description = device.description();
        let locked = Mutex::new(Locked {
            state: State::new(description.queues),
            device,
            log: LogBudget::default(),
        });
        Self {
            description,
            locked,
            interrupt_status: AtomicU32::new(0),
            line,
            doorbell,
            memory,
        }
    }

    pub fn name(&self) -> &str {
        &self.description.name
    }

    /// `data` comes in zeroed.
    pub fn read(&self, offset: u32, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = lock(&self.locked).device.config();
            data.iter_mut()
                .zip(config.iter().skip(offset as usize))
                .for_each(|(byte, &value)| *byte = value);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.register(offset).to_le_bytes());
        }
    }

    fn register(&self, offset: u32) -> u32 {
        if offset == VIRTIO_MMIO_INTERRUPT_STATUS {
            return self.interrupt_status.load(Ordering::SeqCst);
        }
        let state = &lock(&self.locked).state;
        let queue = state.queues.get(state.selected_queue as usize);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.description.kind,
            VIRTIO_MMIO_DEVICE_FEATURES if state.offered_page < 2 => {
                to_u32(self.offered_features() >> (32 * state.offered_page) & 0xffff_ffff)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_STATUS => state.status,
            // All ones: there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    pub fn write(&self, offset: u32, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else {
            return;
        };
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.doorbell.wake(),
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.interrupt_status.fetch_and(!value, Ordering::SeqCst);
            }
            _ => {
                let mut locked = lock(&self.locked);
                if let Err(violation) = self.set_register(&mut locked, offset, value) {
                    self.stop(&mut locked, violation);
                }
            }
        }
    }

    fn set_register(&self, locked: &mut Locked, offset: u32, value: u32) -> Result<(), Violation> {
        let state = &mut locked.state;
        match offset {
            VIRTIO_MMIO_STATUS if value == 0 => {
                *state = State::new(self.description.queues);
                locked.device.reset();
                self.interrupt_status.store(0, Ordering::SeqCst);
            }
            VIRTIO_MMIO_STATUS => return self.advance(state, value),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => state.offered_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => state.accepted_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES
                if state.accepted_page < 2 && !state.has(VIRTIO_CONFIG_S_FEATURES_OK) =>
            {
                let shift = 32 * state.accepted_page;
                state.accepted_features =
                    state.accepted_features & !(0xffff_ffff << shift) | u64::from(value) << shift;
            }
            VIRTIO_MMIO_QUEUE_SEL => state.selected_queue = value,
            // Queues were checked when the driver came up, and keep their shape from then on.
            _ if state.has(VIRTIO_CONFIG_S_DRIVER_OK) => {}
            _ => {
                return state
                    .queues
                    .get_mut(state.selected_queue as usize)
                    .map_or(Ok(()), |queue| set_queue_register(queue, offset, value));
            }
        }
        Ok(())
    }

    /// Status bits are only ever added, until a reset.
    fn advance(&self, state: &mut State, status: u32) -> Result<(), Violation> {
        let mut added = status & !state.status & 0xff;
        let features = state.accepted_features;
        if features & !self.offered_features() != 0 || features & 1 << VIRTIO_F_VERSION_1 == 0 {
            added &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        state.status |= added;
        if added & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            if !state.has(VIRTIO_CONFIG_S_FEATURES_OK) {
                return Err(Violation("it started before features were agreed"));
            }
            for queue in state.queues.iter_mut().filter(|queue| queue.ready()) {
                queue.set_event_idx(features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
                if !lies_in_ram(queue, &self.memory) {
                    return Err(Violation("a queue lies outside RAM"));
                }
            }
            self.doorbell.wake();
        }
        Ok(())
    }

    fn offered_features(&self) -> u64 {
        self.description.features | COMMON_FEATURES
    }

    fn stop(&self, locked: &mut Locked, Violation(how): Violation) {
        if locked.log.allows() {
            log::warn!(
                "{} is stopped until the guest resets it: {how}",
                self.name()
            );
        }
        locked.state.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        locked.device.reset();
        self.interrupt(VIRTIO_MMIO_INT_CONFIG);
    }

    fn interrupt(&self, cause: u32) {
        self.interrupt_status.fetch_or(cause, Ordering::SeqCst);
        self.line.pulse();
    }

    /// Serves the device until the machine ends. The last turn takes what the guest sent last.
    pub fn serve(&self, ending: &Ending) {
        let host_events = self
            .description
            .host_events
            .as_ref()
            .map_or(self.doorbell.as_fd(), |events| events.as_fd());
        let sources = [self.doorbell.as_fd(), host_events, ending.as_fd()]
            .map(|source| (source, PollFlags::IN));
        let mut deadline: Option<Instant> = None;
        loop {
            match wait(
                sources,
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
            ) {
                Ok([rang, _, is_last]) => {
                    if rang {
                        self.doorbell.clear();
                    }
                    deadline = self.take_turn();
                    if is_last {
                        return lock(&self.locked).device.finish();
                    }
                }
                Err(error) => return ending.end(Err(error)),
            }
        }
    }

    /// Returns the device's next deadline.
    pub(super) fn take_turn(&self) -> Option<Instant> {
        let mut locked = lock(&self.locked);
        let Locked { state, device, .. } = &mut *locked;
        let live = if state.has(VIRTIO_CONFIG_S_DRIVER_OK) && !state.has(STOPPED) {
            state.queues.len()
        } else {
            0
        };
        let mut rings: Vec<_> = state.queues[..live]
            .iter_mut()
            .map(|queue| Ring::new(queue, self.memory.regions()))
            .collect();
        let result = device.process(&mut rings, state.accepted_features);
        if rings
            .iter_mut()
            .fold(false, |so_far, ring| so_far | ring.wants_interrupt())
        {
            self.interrupt(VIRTIO_MMIO_INT_VRING);
        }
        if rings.iter().any(Ring::wants_another_turn) {
            self.doorbell.wake();
        }
        if let Err(violation) = result {
            self.stop(&mut locked, violation);
        }
        locked.device.deadline()
    }
}

/// `virtio-queue` logs each bad value, so they are caught here, where the log has a budget.
fn set_queue_register(queue: &mut Queue, offset: u32, value: u32) -> Result<(), Violation> {
    let aligned = |to: u32| {
        if value.is_multiple_of(to) {
            Ok(Some(value))
        } else {
            Err(Violation("a queue is not aligned"))
        }
    };
    match offset {
        VIRTIO_MMIO_QUEUE_NUM => {
            let size = u16::try_from(value).unwrap_or(0);
            queue
                .try_set_size(size)
                .map_err(|_| Violation("a queue's size is not a power of two up to 256"))?;
        }
        VIRTIO_MMIO_QUEUE_READY => queue.set_ready(value == 1),
        VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(aligned(16)?, None),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(aligned(2)?, None),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(aligned(4)?, None),
        VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
        _ => {}
    }
    Ok(())
}

fn lies_in_ram(queue: &Queue, memory: &Memory) -> bool {
    use vm_memory::{GuestAddress, GuestMemoryBackend};

    let size = usize::from(queue.size());
    let parts = [
        (queue.desc_table(), 16 * size),
        (queue.avail_ring(), 6 + 2 * size),
        (queue.used_ring(), 6 + 8 * size),
    ];
    parts.into_iter().all(|(start, length)| {
        memory
            .regions()
            .get_slice(GuestAddress(start), length)
            .is_ok()
    })
}
