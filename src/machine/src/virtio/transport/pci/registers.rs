//! What is behind the BAR: virtio's structures, and the MSI-X table.

use std::sync::atomic::Ordering::Relaxed;

use super::PciTransport;
use super::interrupt::NO_VECTOR;
use crate::bus::BusDevice;
use crate::to_u32;
use crate::virtio::core::QueueField;

pub(super) const COMMON: u32 = 0;
pub(super) const COMMON_SIZE: u32 = 0x38;
pub(super) const ISR: u32 = 0x100;
pub(super) const DEVICE: u32 = 0x200;
pub(super) const DEVICE_SIZE: u32 = 0x100;
/// All queues have this one address.
pub(super) const NOTIFY: u32 = 0x1000;
pub(super) const MSIX_TABLE: u32 = 0x2000;
pub(super) const MSIX_PENDING: u32 = 0x3000;
pub(super) const BAR_SIZE: u32 = 0x4000;

// The fields of `virtio_pci_common_cfg`.
const DEVICE_FEATURE_SELECT: u32 = 0x00;
const DEVICE_FEATURE: u32 = 0x04;
const DRIVER_FEATURE_SELECT: u32 = 0x08;
const DRIVER_FEATURE: u32 = 0x0c;
const CONFIG_MSIX_VECTOR: u32 = 0x10;
const NUM_QUEUES: u32 = 0x12;
const DEVICE_STATUS: u32 = 0x14;
const CONFIG_GENERATION: u32 = 0x15;
const QUEUE_SELECT: u32 = 0x16;
const QUEUE_SIZE: u32 = 0x18;
const QUEUE_MSIX_VECTOR: u32 = 0x1a;
const QUEUE_ENABLE: u32 = 0x1c;
const QUEUE_ADDRESSES: u32 = 0x20;
const ADDRESS_HALVES: [QueueField; 6] = [
    QueueField::DescriptorTableLow,
    QueueField::DescriptorTableHigh,
    QueueField::AvailableRingLow,
    QueueField::AvailableRingHigh,
    QueueField::UsedRingLow,
    QueueField::UsedRingHigh,
];

impl PciTransport {
    /// A field is read and written at its own width alone, as the specification demands.
    fn register(&self, offset: u32, width: usize) -> u32 {
        let device = &self.device;
        let [offered, accepted, index] = self.selects.each_ref().map(|it| it.load(Relaxed));
        let vector = |source| {
            self.interrupt
                .lock()
                .vectors
                .get(source)
                .map_or(NO_VECTOR, |it: &u16| *it)
        };
        match (offset, width) {
            (DEVICE_FEATURE_SELECT, 4) => offered,
            (DEVICE_FEATURE, 4) => device.device_features(offered),
            (DRIVER_FEATURE_SELECT, 4) => accepted,
            (DRIVER_FEATURE, 4) => device.driver_features(accepted),
            (CONFIG_MSIX_VECTOR, 2) => vector(0).into(),
            (NUM_QUEUES, 2) => to_u32(device.description.queues as u64),
            (DEVICE_STATUS, 1) => device.status(),
            (CONFIG_GENERATION, 1) => device.config_generation(),
            (QUEUE_SELECT, 2) => index,
            (QUEUE_SIZE, 2) => device.queue(index, QueueField::Size),
            (QUEUE_MSIX_VECTOR, 2) => vector(1 + index as usize).into(),
            (QUEUE_ENABLE, 2) => device.queue(index, QueueField::Ready),
            (QUEUE_ADDRESSES..COMMON_SIZE, 4) => device.queue(index, address_half(offset)),
            (ISR, 1) => std::mem::take(&mut self.interrupt.lock().status).into(),
            (MSIX_TABLE..MSIX_PENDING, 4) => self.interrupt.lock().msix.read(table_index(offset)),
            (MSIX_PENDING, 4) => self.interrupt.lock().msix.pending(),
            _ => 0,
        }
    }

    fn set_register(&self, offset: u32, width: usize, value: u32) {
        let (device, [offered, accepted, index]) = (&self.device, &self.selects);
        let queue = index.load(Relaxed);
        let assign = |source| {
            self.interrupt
                .lock()
                .assign(source, value.try_into().unwrap_or(NO_VECTOR))
        };
        match (offset, width) {
            (NOTIFY, _) => device.kick(),
            (DEVICE_FEATURE_SELECT, 4) => offered.store(value, Relaxed),
            (DRIVER_FEATURE_SELECT, 4) => accepted.store(value, Relaxed),
            (DRIVER_FEATURE, 4) => device.set_driver_features(accepted.load(Relaxed), value),
            (CONFIG_MSIX_VECTOR, 2) => assign(0),
            (DEVICE_STATUS, 1) => {
                if value == 0 {
                    self.selects.iter().for_each(|it| it.store(0, Relaxed));
                }
                device.set_status(value);
            }
            (QUEUE_SELECT, 2) => index.store(value, Relaxed),
            (QUEUE_SIZE, 2) => device.set_queue(queue, QueueField::Size, value),
            (QUEUE_MSIX_VECTOR, 2) => assign(1 + queue as usize),
            (QUEUE_ENABLE, 2) => device.set_queue(queue, QueueField::Ready, value),
            (QUEUE_ADDRESSES..COMMON_SIZE, 4) => {
                device.set_queue(queue, address_half(offset), value)
            }
            (DEVICE..NOTIFY, 4) => device.write_config(offset - DEVICE, value),
            (MSIX_TABLE..MSIX_PENDING, 4) => {
                self.interrupt.lock().msix.write(table_index(offset), value)
            }
            _ => {}
        }
    }
}

fn address_half(offset: u32) -> QueueField {
    ADDRESS_HALVES[(offset - QUEUE_ADDRESSES) as usize / 4]
}

fn table_index(offset: u32) -> usize {
    (offset - MSIX_TABLE) as usize / 4
}

/// An access of eight bytes counts as two of four.
impl BusDevice for PciTransport {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let offset = to_u32(offset);
        if (DEVICE..NOTIFY).contains(&offset) {
            return self.device.read_config(offset - DEVICE, data);
        }
        for (part, offset) in data.chunks_mut(4).zip((offset..).step_by(4)) {
            part.copy_from_slice(&self.register(offset, part.len()).to_le_bytes()[..part.len()]);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        for (part, offset) in data.chunks(4).zip((to_u32(offset)..).step_by(4)) {
            let mut value = [0; 4];
            value[..part.len()].copy_from_slice(part);
            self.set_register(offset, part.len(), u32::from_le_bytes(value));
        }
    }
}
