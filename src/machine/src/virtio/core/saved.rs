//! The core's part of a snapshot. It is checked as a driver's settings are.

use jumpjack_error::{Error, Result};
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_FEATURES_OK;
use virtio_queue::{Queue, QueueState};

use super::VirtioDevice;
use crate::snapshot::schema::virtio as schema;
use crate::virtio::ring::{QUEUE_SIZE, Violation};

impl VirtioDevice {
    pub fn save(&self) -> schema::Core {
        let locked = self.lock();
        schema::Core {
            status: locked.status,
            driver_features: locked.driver_features,
            config_generation: locked.config_generation,
            queues: locked.queues.iter().map(save_queue).collect(),
            device: locked.device.save(),
        }
    }

    pub fn restore(&self, saved: &schema::Core) -> Result<()> {
        let mut locked = self.lock();
        let are_agreed = saved.status & VIRTIO_CONFIG_S_FEATURES_OK != 0;
        if saved.queues.len() != self.description.queues
            || locked.device.restore(&saved.device).is_none()
        {
            return Err(Error::new("the snapshot has another device in its place"));
        }
        if let schema::Device::Volume(then) = &saved.device
            && !matches!(locked.device.save(), schema::Device::Volume(now) if now.version == then.version)
        {
            return Err(Error::new(
                "its volume has moved on since the snapshot, or is another one",
            )
            .help("boot a new guest on it; this one would undo what was written since"));
        }
        if are_agreed && saved.driver_features & !self.offered_features != 0 {
            return Err(
                Error::new("the guest uses features that the host's side of it lacks").help(
                    "give it what it had at the snapshot; a socket has none of a TAP's offloads",
                ),
            );
        }
        (locked.status, locked.driver_features) = (saved.status, saved.driver_features);
        locked.config_generation = saved.config_generation;
        locked.queues = (saved.queues.iter().map(restore_queue)).collect::<Result<_>>()?;
        // Activating gives the device a turn, for a notification that came just before the snapshot.
        if locked.is_live() {
            let patient = locked.device.patient_queues();
            locked.held.owe(patient);
            (self.activate(&mut locked)).map_err(|Violation(how)| Error::new(how))?;
        }
        Ok(())
    }
}

fn save_queue(queue: &Queue) -> schema::Queue {
    let queue = queue.state();
    schema::Queue {
        size: queue.size,
        ready: queue.ready,
        addresses: [queue.desc_table, queue.avail_ring, queue.used_ring],
        next_available: queue.next_avail,
        next_used: queue.next_used,
    }
}

fn restore_queue(saved: &schema::Queue) -> Result<Queue> {
    let [desc_table, avail_ring, used_ring] = saved.addresses;
    let state = QueueState {
        max_size: QUEUE_SIZE,
        size: saved.size,
        ready: saved.ready,
        next_avail: saved.next_available,
        next_used: saved.next_used,
        event_idx_enabled: false,
        desc_table,
        avail_ring,
        used_ring,
    };
    state.try_into().map_err(Error::new)
}
