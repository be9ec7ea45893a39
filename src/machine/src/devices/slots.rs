//! Giving each virtio device its page of registers and its interrupt line.

use std::sync::Arc;

use jumpjack_base::PhysAddr;
use jumpjack_error::{Error, Result};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_QUEUE_NOTIFY};

use super::virtio::Device;
use super::virtio::balloon::BalloonDevice;
use super::virtio::block::Block;
use super::virtio::entropy::EntropyDevice;
use super::virtio::mmio::Causes;
use super::virtio::net::Net;
use super::virtio::vsock::VsockDevice;
use super::wakeup::Wakeup;
use crate::memory_map::{PAGE, VIRTIO_DEVICES};
use crate::{Drive, MachineConfig, Root, ThreadKind};

const FIRST_IRQ: u8 = 5;
/// As in Firecracker, which leaves the last two lines to ACPI devices.
const MAX_DEVICES: usize = 17;

#[derive(Debug, Clone, Copy)]
pub(crate) struct VirtioSlot {
    pub address: PhysAddr,
    pub irq: u8,
}

/// A register whose writes KVM turns into a wake-up, with no exit to the monitor.
pub(crate) struct Doorbell {
    pub address: PhysAddr,
    /// If there is one, a write of any other value does exit.
    pub value: Option<u32>,
    pub wakeup: Arc<Wakeup>,
}

pub(super) struct Placed {
    pub slot: VirtioSlot,
    pub doorbell: Arc<Wakeup>,
    pub causes: Causes,
    pub device: Box<dyn Device>,
    thread: ThreadKind,
}

/// The devices of a machine that has not started, in the order that the guest finds them.
pub(crate) struct VirtioDevices {
    pub(super) placed: Vec<Placed>,
    root: Option<(Root, bool)>,
}

impl VirtioDevices {
    /// The order is part of the snapshot format.
    pub fn new(config: &MachineConfig) -> Result<Self> {
        let mut drives = config.drives.clone();
        drives.sort_by_key(|drive| drive.root.is_none());
        if let [first, second @ Drive { root: Some(_), .. }, ..] = &drives[..] {
            return Err(Error::new(format!(
                "both \"{}\" and \"{}\" are the root drive",
                first.id, second.id
            ))
            .help("set is_root_device on one drive only"));
        }
        let root = drives
            .first()
            .and_then(|drive| Some((drive.root.clone()?, drive.backend.is_read_only())));

        let mut devices: Vec<(ThreadKind, Box<dyn Device>)> = Vec::new();
        if let Some(balloon) = config.balloon {
            let balloon = BalloonDevice::new(balloon, config.memory, config.huge_pages)?;
            devices.push((ThreadKind::Balloon, Box::new(balloon)));
        }
        for drive in drives {
            devices.push((ThreadKind::Block, Box::new(Block::new(drive))));
        }
        for interface in &config.interfaces {
            devices.push((ThreadKind::Net, Box::new(Net::new(interface.clone()))));
        }
        if let Some(vsock) = &config.vsock {
            devices.push((
                ThreadKind::Vsock,
                Box::new(VsockDevice::new(vsock.clone())?),
            ));
        }
        if let Some(entropy) = config.entropy {
            devices.push((ThreadKind::Entropy, Box::new(EntropyDevice::new(entropy))));
        }
        if devices.len() > MAX_DEVICES {
            let count = devices.len();
            return Err(Error::new(format!(
                "the guest has {count} virtio devices, and the limit is {MAX_DEVICES}"
            ))
            .help("give it fewer drives or interfaces"));
        }
        let place = |((thread, device), number): (_, u8)| {
            let slot = VirtioSlot {
                address: VIRTIO_DEVICES + u64::from(number) * PAGE,
                irq: FIRST_IRQ + number,
            };
            Ok(Placed {
                slot,
                doorbell: Arc::new(Wakeup::new()?),
                causes: Causes::new()?,
                device,
                thread,
            })
        };
        Ok(Self {
            placed: devices
                .into_iter()
                .zip(0..)
                .map(place)
                .collect::<Result<_>>()?,
            root,
        })
    }

    pub fn slots(&self) -> Vec<VirtioSlot> {
        self.placed.iter().map(|placed| placed.slot).collect()
    }

    /// The name and the kind of each one's thread.
    pub fn threads(&self) -> impl Iterator<Item = (String, ThreadKind)> {
        (self.placed.iter()).map(|placed| (placed.device.description().name(), placed.thread))
    }

    pub fn doorbells(&self) -> Vec<Doorbell> {
        let doorbells = |placed: &Placed| {
            let acknowledged = &placed.causes.usual_is_acknowledged;
            [
                (VIRTIO_MMIO_QUEUE_NOTIFY, None, &placed.doorbell),
                (VIRTIO_MMIO_INTERRUPT_ACK, Some(Causes::USUAL), acknowledged),
            ]
            .map(|(register, value, wakeup)| Doorbell {
                address: placed.slot.address + register.into(),
                value,
                wakeup: wakeup.clone(),
            })
        };
        self.placed.iter().flat_map(doorbells).collect()
    }

    /// The root file system, and whether it is read-only.
    pub fn root(&self) -> Option<(Root, bool)> {
        self.root.clone()
    }
}
