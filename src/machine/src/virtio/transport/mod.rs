//! The ways in which a guest reaches a virtio device.

pub(crate) mod mmio;
pub(crate) mod pci;

use jumpjack_error::Result;

use super::core::VirtioDevice;
use crate::pci::PciSlot;
use crate::snapshot::schema::virtio as schema;

/// What the machine needs of a transport, once it is on its bus.
pub(crate) trait Transport: Send + Sync {
    fn device(&self) -> &VirtioDevice;

    fn pci_slot(&self) -> Option<PciSlot> {
        None
    }

    fn save(&self) -> schema::Transport;

    /// Restores the device too.
    fn restore(&self, saved: &schema::Attached) -> Result<()>;
}
