//! What a driver can read and set, through any transport. These run on a vCPU's thread.

use std::time::Duration;

use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueT};

use super::{CoreCount, Locked, VirtioDevice, new_queue};
use crate::deadline::poll_until;
use crate::memory::Memory;
use crate::to_u32;
use crate::virtio::ring::Violation;

pub(super) const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// A setting of a queue. An address is written in two halves.
#[derive(Clone, Copy)]
pub(crate) enum QueueField {
    Size,
    Ready,
    DescriptorTableLow,
    DescriptorTableHigh,
    AvailableRingLow,
    AvailableRingHigh,
    UsedRingLow,
    UsedRingHigh,
}

impl VirtioDevice {
    pub fn device_type(&self) -> u32 {
        self.description.kind
    }

    /// The 32 feature bits that `select` chooses.
    pub fn device_features(&self, select: u32) -> u32 {
        half(self.offered_features, select)
    }

    pub fn driver_features(&self, select: u32) -> u32 {
        half(self.lock().driver_features, select)
    }

    pub fn set_driver_features(&self, select: u32, bits: u32) {
        let mut locked = self.lock();
        if select < 2 && !locked.has_status(VIRTIO_CONFIG_S_FEATURES_OK) {
            let others = locked.driver_features & !(0xffff_ffff << (32 * select));
            locked.driver_features = others | u64::from(bits) << (32 * select);
        }
    }

    pub fn status(&self) -> u32 {
        self.lock().status
    }

    /// Status bits are only ever added, until 0 resets the device.
    pub fn set_status(&self, status: u32) {
        if status == 0 {
            return self.reset();
        }
        let mut locked = self.lock();
        let (mut added, features) = (status & !locked.status & 0xff, locked.driver_features);
        if features & !self.offered_features != 0 || features & 1 << VIRTIO_F_VERSION_1 == 0 {
            added &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        locked.status |= added;
        if added & VIRTIO_CONFIG_S_DRIVER_OK != 0
            && let Err(violation) = self.activate(&mut locked)
        {
            self.count(CoreCount::FailedActivations);
            self.stop(&mut locked, violation);
        }
    }

    fn reset(&self) {
        let mut locked = self.lock();
        (
            locked.status,
            locked.driver_features,
            locked.config_generation,
        ) = (0, 0, 0);
        locked.queues.fill_with(new_queue);
        locked.held = Default::default();
        locked.device.reset();
        self.interrupt.reset();
        if !locked.device.is_resetting() {
            return;
        }
        drop(locked);
        self.notify();
        // Linux frees its buffers as soon as this write returns, so the vCPU waits for their last use.
        poll_until(Duration::MAX, || {
            (!self.lock().device.is_resetting()).then_some(())
        });
    }

    pub(super) fn activate(&self, locked: &mut Locked) -> Result<(), Violation> {
        if !locked.has_status(VIRTIO_CONFIG_S_FEATURES_OK) {
            return Err(Violation("it started before features were agreed"));
        }
        let features = locked.driver_features;
        for queue in locked.queues.iter_mut().filter(|queue| queue.ready()) {
            queue.set_event_idx(features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
            if !lies_in_ram(queue, &self.memory) {
                return Err(Violation("a queue lies outside RAM"));
            }
        }
        locked.offered = locked.queues.iter().map(Queue::next_avail).collect();
        locked.device.activate(features);
        self.notify();
        Ok(())
    }

    /// 0 for a queue that the device does not have.
    pub fn queue_max_size(&self, index: u32) -> u16 {
        (self.lock().queues.get(index as usize)).map_or(0, Queue::max_size)
    }

    /// 0 for a queue that the device does not have.
    pub fn queue(&self, index: u32, field: QueueField) -> u32 {
        (self.lock().queues.get(index as usize)).map_or(0, |queue| match field {
            QueueField::Size => queue.size().into(),
            QueueField::Ready => queue.ready().into(),
            QueueField::DescriptorTableLow => half(queue.desc_table(), 0),
            QueueField::DescriptorTableHigh => half(queue.desc_table(), 1),
            QueueField::AvailableRingLow => half(queue.avail_ring(), 0),
            QueueField::AvailableRingHigh => half(queue.avail_ring(), 1),
            QueueField::UsedRingLow => half(queue.used_ring(), 0),
            QueueField::UsedRingHigh => half(queue.used_ring(), 1),
        })
    }

    pub fn set_queue(&self, index: u32, field: QueueField, value: u32) {
        let mut locked = self.lock();
        // Queues were checked when the driver came up, and keep their shape from then on.
        if !locked.has_status(VIRTIO_CONFIG_S_DRIVER_OK)
            && let Some(queue) = locked.queues.get_mut(index as usize)
            && let Err(violation) = set_field(queue, field, value)
        {
            self.count(CoreCount::FailedActivations);
            self.stop(&mut locked, violation);
        }
    }

    pub fn config_generation(&self) -> u32 {
        self.lock().config_generation
    }

    /// Leaves the bytes past the end of the configuration space as they are.
    pub fn read_config(&self, offset: u32, data: &mut [u8]) {
        let config = self.lock().device.config();
        if offset as usize + data.len() > config.len() {
            self.count(CoreCount::BadConfigAccesses);
        }
        for (byte, &value) in data.iter_mut().zip(config.iter().skip(offset as usize)) {
            *byte = value;
        }
    }

    pub fn write_config(&self, offset: u32, value: u32) {
        if !self.lock().device.write_config(offset, value) {
            self.count(CoreCount::BadConfigAccesses);
        }
    }
}

fn half(value: u64, select: u32) -> u32 {
    match select {
        0 | 1 => to_u32(value >> (32 * select) & 0xffff_ffff),
        _ => 0,
    }
}

/// `virtio-queue` logs each bad value, so they are caught here, where the log has a budget.
fn set_field(queue: &mut Queue, field: QueueField, value: u32) -> Result<(), Violation> {
    let aligned = |to: u32| match value.is_multiple_of(to) {
        true => Ok(Some(value)),
        false => Err(Violation("a queue is not aligned")),
    };
    match field {
        QueueField::Size => queue
            .try_set_size(value.try_into().unwrap_or(0))
            .map_err(|_| Violation("a queue's size is not a power of two up to 256"))?,
        QueueField::Ready => queue.set_ready(value == 1),
        QueueField::DescriptorTableLow => queue.set_desc_table_address(aligned(16)?, None),
        QueueField::DescriptorTableHigh => queue.set_desc_table_address(None, Some(value)),
        QueueField::AvailableRingLow => queue.set_avail_ring_address(aligned(2)?, None),
        QueueField::AvailableRingHigh => queue.set_avail_ring_address(None, Some(value)),
        QueueField::UsedRingLow => queue.set_used_ring_address(aligned(4)?, None),
        QueueField::UsedRingHigh => queue.set_used_ring_address(None, Some(value)),
    }
    Ok(())
}

fn lies_in_ram(queue: &Queue, memory: &Memory) -> bool {
    let size = usize::from(queue.size());
    let parts = [
        (queue.desc_table(), 16 * size),
        (queue.avail_ring(), 6 + 2 * size),
        (queue.used_ring(), 6 + 8 * size),
    ];
    let is_ram = |(start, length)| memory.slice(start, length).is_some();
    parts.into_iter().all(is_ram)
}
