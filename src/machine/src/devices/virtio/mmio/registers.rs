//! The registers through which a driver sets a device up.

use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueT};

use super::{Locked, State, Transport, new_queue};
use crate::devices::virtio::Violation;
use crate::memory::Memory;
use crate::to_u32;

const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

impl Transport {
    /// `data` comes in zeroed.
    pub fn read(&self, offset: u32, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = self.lock().device.config();
            data.iter_mut()
                .zip(config.iter().skip(offset as usize))
                .for_each(|(byte, &value)| *byte = value);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.register(offset).to_le_bytes());
        }
    }

    fn register(&self, offset: u32) -> u32 {
        if offset == VIRTIO_MMIO_INTERRUPT_STATUS {
            return self.causes.get();
        }
        let Locked { state, queues, .. } = &*self.lock();
        let queue = queues.get(state.selected_queue as usize);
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
            VIRTIO_MMIO_CONFIG_GENERATION => state.config_generation,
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
                self.causes.change(|bits| bits & !value);
            }
            _ => {
                let mut locked = self.lock();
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
                *state = State::default();
                locked.queues.fill_with(new_queue);
                locked.device.reset();
                self.causes.change(|_| 0);
            }
            VIRTIO_MMIO_STATUS => return self.advance(locked, value),
            VIRTIO_MMIO_CONFIG.. => locked
                .device
                .write_config(offset - VIRTIO_MMIO_CONFIG, value),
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
                return locked
                    .queues
                    .get_mut(state.selected_queue as usize)
                    .map_or(Ok(()), |queue| set_queue_register(queue, offset, value));
            }
        }
        Ok(())
    }

    /// Status bits are only ever added, until a reset.
    fn advance(&self, locked: &mut Locked, status: u32) -> Result<(), Violation> {
        let state = &mut locked.state;
        let mut added = status & !state.status & 0xff;
        let features = state.accepted_features;
        if features & !self.offered_features() != 0 || features & 1 << VIRTIO_F_VERSION_1 == 0 {
            added &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        state.status |= added;
        if added & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            self.activate(locked)?;
        }
        Ok(())
    }

    pub(super) fn activate(
        &self,
        Locked {
            state,
            queues,
            device,
            ..
        }: &mut Locked,
    ) -> Result<(), Violation> {
        if !state.has(VIRTIO_CONFIG_S_FEATURES_OK) {
            return Err(Violation("it started before features were agreed"));
        }
        for queue in queues.iter_mut().filter(|queue| queue.ready()) {
            queue.set_event_idx(state.accepted_features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
            if !lies_in_ram(queue, &self.memory) {
                return Err(Violation("a queue lies outside RAM"));
            }
        }
        device.activate(state.accepted_features);
        self.doorbell.wake();
        Ok(())
    }

    pub(super) fn offered_features(&self) -> u64 {
        self.description.features | COMMON_FEATURES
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
