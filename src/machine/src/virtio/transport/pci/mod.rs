//! The virtio PCI transport, without its legacy interface: one BAR, and MSI-X.

mod interrupt;
mod registers;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use interrupt::PciInterrupt;
use jumpjack_error::{Error, Result};
use registers::*;
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_NET};
use zerocopy::IntoBytes;

use super::Transport;
use crate::arch::memory_map::PCI_WINDOW;
use crate::bus::BusDevice;
use crate::memory::Memory;
use crate::pci::config_space::{ConfigSpace, Identity};
use crate::pci::{PciFunction, PciSlot, Upstream};
use crate::snapshot::schema::virtio as schema;
use crate::virtio::Device;
use crate::virtio::core::VirtioDevice;
use crate::{lock, to_u32};

const VENDOR: u16 = 0x1af4;
/// The device type is added to it.
const FIRST_DEVICE_ID: u32 = 0x1040;
const VENDOR_CAPABILITY: u8 = 0x09;
// The values of `cfg_type`.
const COMMON_CFG: u8 = 1;
const NOTIFY_CFG: u8 = 2;
const ISR_CFG: u8 = 3;
const DEVICE_CFG: u8 = 4;
const PCI_CFG: u8 = 5;
// Offsets in a capability.
const CAP_BAR: usize = 4;
const CAP_OFFSET: usize = 8;
const CAP_LENGTH: usize = 12;
const CAP_DATA: usize = 16;

pub(crate) struct PciTransport {
    slot: PciSlot,
    device: VirtioDevice,
    interrupt: Arc<PciInterrupt>,
    upstream: Arc<dyn Upstream>,
    /// Nothing, once the device has left the bus.
    space: Mutex<Option<ConfigSpace>>,
    /// Where the BAR answers, or 0. It changes under the lock of `space`.
    base: AtomicU32,
    /// The offsets of the capability for access through configuration space, and of MSI-X's.
    capabilities: [usize; 2],
    /// Of the device's features, of the driver's, and of a queue.
    selects: [AtomicU32; 3],
}

impl PciTransport {
    pub fn new(
        slot: PciSlot,
        device: Box<dyn Device>,
        memory: Arc<Memory>,
        upstream: Arc<dyn Upstream>,
    ) -> Result<Self> {
        let description = device.description();
        let mut space = ConfigSpace::new(Identity {
            vendor: VENDOR,
            device: (FIRST_DEVICE_ID + description.kind)
                .try_into()
                .expect("types are small"),
            class: match description.kind {
                VIRTIO_ID_NET => 0x0200,
                VIRTIO_ID_BLOCK => 0x0180,
                _ => 0xff00,
            },
        });
        let bar = to_u32(PCI_WINDOW.start.0) + u32::from(slot.number()) * BAR_SIZE;
        space.add_bar(bar, BAR_SIZE);
        add_structure(&mut space, COMMON_CFG, &[COMMON, COMMON_SIZE]);
        add_structure(&mut space, ISR_CFG, &[ISR, 1]);
        add_structure(&mut space, DEVICE_CFG, &[DEVICE, DEVICE_SIZE]);
        let multiplier = 0;
        add_structure(&mut space, NOTIFY_CFG, &[NOTIFY, 4, multiplier]);
        let access = add_structure(&mut space, PCI_CFG, &[0; 3]);
        space.allow(access + CAP_BAR, &[0xff]);
        space.allow(access + CAP_OFFSET, &[0xff; 12]);
        let interrupt = Arc::new(PciInterrupt::new(description.queues, upstream.clone()));
        let msix = (interrupt.lock().msix).describe(&mut space, MSIX_TABLE, MSIX_PENDING);
        Ok(Self {
            slot,
            device: VirtioDevice::new(device, memory, interrupt.clone())?,
            interrupt,
            upstream,
            space: Mutex::new(Some(space)),
            base: 0.into(),
            capabilities: [access, msix],
            selects: Default::default(),
        })
    }

    /// Brings KVM and MSI-X in line with the configuration space.
    fn apply(&self, space: Option<&ConfigSpace>) {
        let base = space.and_then(ConfigSpace::bar).unwrap_or(0);
        let former = self.base.swap(base, Relaxed);
        if base != former && !self.device.is_kicked_in_line() {
            for (base, is_on) in [(former, false), (base, true)]
                .into_iter()
                .filter(|it| it.0 != 0)
            {
                (self.upstream).set_doorbell((base + NOTIFY).into(), &self.device.wakeup, is_on);
            }
        }
        let control = space.map_or(0, |it| it.dword(self.capabilities[1]));
        self.interrupt.lock().msix.set_control(control);
    }

    /// If `offset` is the data of the PCI_CFG capability: the offset and the length in the BAR that it stands for.
    fn window(&self, space: &ConfigSpace, offset: usize) -> Option<(u64, usize)> {
        let at = self.capabilities[0];
        let [bar, start, length] = [CAP_BAR, CAP_OFFSET, CAP_LENGTH].map(|it| space.dword(at + it));
        let is_sound = bar == 0
            && matches!(length, 1 | 2 | 4)
            && start < BAR_SIZE
            && start.is_multiple_of(length);
        (offset == at + CAP_DATA && is_sound).then_some((start.into(), length as usize))
    }
}

/// `fields` begin with the structure's offset and length in BAR 0.
fn add_structure(space: &mut ConfigSpace, kind: u8, fields: &[u32]) -> usize {
    let length = u8::try_from(CAP_OFFSET + size_of_val(fields)).expect("it is short");
    space.add_capability(
        VENDOR_CAPABILITY,
        &[&[length, kind, 0, 0, 0, 0], fields.as_bytes()].concat(),
    )
}

impl PciFunction for PciTransport {
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        let window = lock(&self.space).as_ref().and_then(|space| {
            space.read(offset, data);
            self.window(space, offset)
        });
        if let Some((start, length)) = window.filter(|it| it.1 <= data.len()) {
            data.fill(0);
            self.read(start, &mut data[..length]);
        }
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        let window = lock(&self.space).as_mut().and_then(|space| {
            space.write(offset, data);
            self.apply(Some(space));
            self.window(space, offset)
        });
        // Without the lock, since a reset may wait.
        if let Some((start, length)) = window.filter(|it| it.1 <= data.len()) {
            self.write(start, &data[..length]);
        }
    }

    fn decode(&self, address: u64) -> Option<u64> {
        let base = self.base.load(Relaxed);
        (address.checked_sub(base.into())).filter(|&offset| base != 0 && offset < BAR_SIZE.into())
    }

    fn power_off(&self) {
        let mut space = lock(&self.space);
        *space = None;
        self.apply(None);
    }
}

impl Transport for PciTransport {
    fn device(&self) -> &VirtioDevice {
        &self.device
    }

    fn pci_slot(&self) -> Option<PciSlot> {
        Some(self.slot)
    }

    fn save(&self) -> schema::Transport {
        let config_space = lock(&self.space).as_ref().map(ConfigSpace::save);
        let interrupt = self.interrupt.lock();
        schema::Transport::Pci(schema::Pci {
            slot: self.slot.number(),
            config_space: config_space.unwrap_or_default(),
            msix: interrupt.msix.save(),
            vectors: interrupt.vectors.clone(),
            selects: self.selects.each_ref().map(|it| it.load(Relaxed)),
            interrupt_status: interrupt.status,
        })
    }

    fn restore(&self, saved: &schema::Attached) -> Result<()> {
        let other = || Error::new("the snapshot has another PCI device in its place");
        let schema::Transport::Pci(pci) = &saved.transport else {
            return Err(other());
        };
        let mut interrupt = self.interrupt.lock();
        interrupt.msix.restore(&pci.msix).ok_or_else(other)?;
        (pci.vectors.iter().enumerate())
            .for_each(|(source, &vector)| interrupt.assign(source, vector));
        interrupt.status = pci.interrupt_status;
        drop(interrupt);
        (self.selects.iter().zip(pci.selects))
            .for_each(|(select, value)| select.store(value, Relaxed));
        if let Some(space) = &mut *lock(&self.space) {
            // As the guest would write it, so that the fixed fields stay ours.
            space.write(0, &pci.config_space);
            self.apply(Some(space));
        }
        self.device.restore(&saved.core)
    }
}
