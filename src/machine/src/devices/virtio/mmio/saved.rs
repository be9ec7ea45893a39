//! A virtio device's part of a snapshot. It is checked as a driver's settings are.

use jumpjack_error::{Error, Result};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_FEATURES_OK;
use virtio_queue::{Queue, QueueState};

use super::{State, Transport};
use crate::devices::virtio::Violation;
use crate::devices::virtio::ring::QUEUE_SIZE;

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedTransport {
    pub kind: u32,
    registers: State,
    interrupt_status: u32,
    queues: Vec<SavedQueue>,
    device: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
struct SavedQueue {
    size: u16,
    ready: bool,
    /// Of the descriptors, the available ring and the used ring.
    addresses: [u64; 3],
    next_available: u16,
    next_used: u16,
}

impl SavedQueue {
    fn of(queue: &Queue) -> Self {
        let queue = queue.state();
        Self {
            size: queue.size,
            ready: queue.ready,
            addresses: [queue.desc_table, queue.avail_ring, queue.used_ring],
            next_available: queue.next_avail,
            next_used: queue.next_used,
        }
    }

    fn restore(&self) -> Result<Queue> {
        let [desc_table, avail_ring, used_ring] = self.addresses;
        let state = QueueState {
            max_size: QUEUE_SIZE,
            size: self.size,
            ready: self.ready,
            next_avail: self.next_available,
            next_used: self.next_used,
            event_idx_enabled: false,
            desc_table,
            avail_ring,
            used_ring,
        };
        state.try_into().map_err(Error::new)
    }
}

impl Transport {
    pub fn save(&self) -> SavedTransport {
        let locked = self.lock();
        SavedTransport {
            kind: self.description.kind,
            registers: locked.state.clone(),
            interrupt_status: self.causes.get(),
            queues: locked.queues.iter().map(SavedQueue::of).collect(),
            device: locked.device.save(),
        }
    }

    pub fn restore(&self, saved: &SavedTransport) -> Result<()> {
        let is_agreed = saved.registers.has(VIRTIO_CONFIG_S_FEATURES_OK);
        if (saved.kind, saved.queues.len()) != (self.description.kind, self.description.queues)
            || is_agreed && saved.registers.accepted_features & !self.offered_features() != 0
        {
            return Err(Error::new("the snapshot has another device in its place"));
        }
        let mut locked = self.lock();
        locked.state = saved.registers.clone();
        locked.queues = saved
            .queues
            .iter()
            .map(SavedQueue::restore)
            .collect::<Result<_>>()?;
        locked.device.restore(&saved.device).map_err(Error::new)?;
        self.causes.change(|_| saved.interrupt_status);
        // This also rings the doorbell, which may have rung unheard just before the snapshot.
        if locked.state.is_live() {
            self.activate(&mut locked)
                .map_err(|Violation(how)| Error::new(how))?;
        }
        Ok(())
    }
}
