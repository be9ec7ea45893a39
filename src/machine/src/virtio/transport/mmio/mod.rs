//! The virtio MMIO transport, version 2: a page of registers and an interrupt line for each device.

mod interrupt;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use interrupt::MmioInterrupt;
use jumpjack_error::{Error, Result};
use virtio_bindings::virtio_mmio::*;

use super::Transport;
use crate::arch::memory_map::VirtioSlot;
use crate::bus::BusDevice;
use crate::irq::Line;
use crate::kvm::IoEvent;
use crate::memory::Memory;
use crate::snapshot::schema::virtio as schema;
use crate::virtio::Device;
use crate::virtio::core::{CoreCount, QueueField, VirtioDevice};
use crate::{Wakeup, to_u32};

pub(crate) struct MmioTransport {
    slot: VirtioSlot,
    device: VirtioDevice,
    interrupt: Arc<MmioInterrupt>,
    device_features_select: AtomicU32,
    driver_features_select: AtomicU32,
    queue_select: AtomicU32,
}

impl MmioTransport {
    pub fn new(
        slot: VirtioSlot,
        device: Box<dyn Device>,
        memory: Arc<Memory>,
        line: Line,
    ) -> Result<Self> {
        let interrupt = Arc::new(MmioInterrupt::new(line, Wakeup::new()?));
        Ok(Self {
            slot,
            device: VirtioDevice::new(device, memory, interrupt.clone())?,
            interrupt,
            device_features_select: 0.into(),
            driver_features_select: 0.into(),
            queue_select: 0.into(),
        })
    }

    /// The writes that KVM is to turn into wake-ups.
    pub fn io_events(&self) -> impl Iterator<Item = IoEvent<'_>> {
        let event = |register: u32, value, wakeup| IoEvent {
            address: self.slot.address() + register.into(),
            value,
            wakeup,
        };
        // One event for all queues matches any value, which spares KVM decoding the instruction.
        let notify = event(VIRTIO_MMIO_QUEUE_NOTIFY, None, &self.device.wakeup);
        let acknowledge = event(
            VIRTIO_MMIO_INTERRUPT_ACK,
            Some(VIRTIO_MMIO_INT_VRING),
            &self.interrupt.acknowledged,
        );
        (!self.device.is_kicked_in_line())
            .then_some(notify)
            .into_iter()
            .chain([acknowledge])
    }

    fn select(&self, device_features: u32, driver_features: u32, queue: u32) {
        self.device_features_select.store(device_features, Relaxed);
        self.driver_features_select.store(driver_features, Relaxed);
        self.queue_select.store(queue, Relaxed);
    }

    fn register(&self, offset: u32) -> u32 {
        let (device, queue) = (&self.device, self.queue_select.load(Relaxed));
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => device.device_type(),
            VIRTIO_MMIO_DEVICE_FEATURES => {
                device.device_features(self.device_features_select.load(Relaxed))
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => device.queue_max_size(queue).into(),
            VIRTIO_MMIO_QUEUE_READY => device.queue(queue, QueueField::Ready),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt.status(),
            VIRTIO_MMIO_STATUS => device.status(),
            VIRTIO_MMIO_CONFIG_GENERATION => device.config_generation(),
            // All ones: there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn set_register(&self, offset: u32, value: u32) {
        let device = &self.device;
        let set_queue = |field| device.set_queue(self.queue_select.load(Relaxed), field, value);
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => self.device_features_select.store(value, Relaxed),
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => self.driver_features_select.store(value, Relaxed),
            VIRTIO_MMIO_DRIVER_FEATURES => {
                device.set_driver_features(self.driver_features_select.load(Relaxed), value)
            }
            VIRTIO_MMIO_QUEUE_SEL => self.queue_select.store(value, Relaxed),
            VIRTIO_MMIO_QUEUE_NUM => set_queue(QueueField::Size),
            VIRTIO_MMIO_QUEUE_READY => set_queue(QueueField::Ready),
            VIRTIO_MMIO_QUEUE_DESC_LOW => set_queue(QueueField::DescriptorTableLow),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => set_queue(QueueField::DescriptorTableHigh),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_queue(QueueField::AvailableRingLow),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_queue(QueueField::AvailableRingHigh),
            VIRTIO_MMIO_QUEUE_USED_LOW => set_queue(QueueField::UsedRingLow),
            VIRTIO_MMIO_QUEUE_USED_HIGH => set_queue(QueueField::UsedRingHigh),
            VIRTIO_MMIO_QUEUE_NOTIFY => device.kick(),
            VIRTIO_MMIO_INTERRUPT_ACK => _ = self.interrupt.update(|status| status & !value),
            VIRTIO_MMIO_STATUS => {
                if value == 0 {
                    self.select(0, 0, 0);
                }
                device.set_status(value);
            }
            VIRTIO_MMIO_CONFIG.. => device.write_config(offset - VIRTIO_MMIO_CONFIG, value),
            _ => {}
        }
    }
}

impl BusDevice for MmioTransport {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let offset = to_u32(offset);
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            self.device.read_config(offset, data);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.register(offset).to_le_bytes());
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let Ok(bytes) = data.try_into() {
            self.set_register(to_u32(offset), u32::from_le_bytes(bytes));
        } else if offset >= u64::from(VIRTIO_MMIO_CONFIG) {
            self.device.count(CoreCount::BadConfigAccesses);
        }
    }
}

impl Transport for MmioTransport {
    fn device(&self) -> &VirtioDevice {
        &self.device
    }

    fn save(&self) -> schema::Transport {
        schema::Transport::Mmio(schema::Mmio {
            slot: self.slot.number(),
            device_features_select: self.device_features_select.load(Relaxed),
            driver_features_select: self.driver_features_select.load(Relaxed),
            queue_select: self.queue_select.load(Relaxed),
            interrupt_status: self.interrupt.status(),
        })
    }

    fn restore(&self, saved: &schema::Attached) -> Result<()> {
        let schema::Transport::Mmio(mmio) = &saved.transport else {
            return Err(Error::new("the snapshot has a PCI device in its place"));
        };
        self.select(
            mmio.device_features_select,
            mmio.driver_features_select,
            mmio.queue_select,
        );
        self.interrupt.update(|_| mmio.interrupt_status);
        self.device.restore(&saved.core)
    }
}
