//! The ways in which a guest reaches a virtio device.

pub(crate) mod mmio;

use super::core::VirtioDevice;
use crate::snapshot::schema::virtio as schema;

/// What the machine needs of a transport, once it is on its bus.
pub(crate) trait Transport: Send + Sync {
    fn device(&self) -> &VirtioDevice;

    fn save(&self) -> schema::Transport;
}
