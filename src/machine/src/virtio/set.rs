//! Making a machine's virtio devices from its configuration, and putting them on the bus.

use std::sync::Arc;

use jumpjack_error::{Context, Error, Result};
use kvm_ioctls::VmFd;

use super::balloon::{self, BalloonDevice};
use super::block::{self, Block, BlockWorker};
use super::entropy::EntropyDevice;
use super::net::{self, Net};
use super::transport::Transport;
use super::transport::mmio::{MmioPlace, MmioTransport};
use super::vsock::{self, VsockDevice};
use super::worker::{Inline, Worker};
use super::{Description, Device};
use crate::arch::memory_map::{PAGE, VirtioSlot};
use crate::bus::Bus;
use crate::irq::Line;
use crate::kvm::IoEvent;
use crate::memory::Memory;
use crate::snapshot::schema::virtio as schema;
use crate::{Drive, MachineConfig, Root, ThreadKind};

/// The devices of a machine that has not started.
pub(crate) struct DeviceSet<'a> {
    devices: Vec<Placed<'a>>,
    /// The root file system, and whether it is read-only.
    pub root: Option<(Root, bool)>,
}

struct Placed<'a> {
    device: Box<dyn Device>,
    place: MmioPlace,
    saved: Option<&'a schema::Attached>,
}

impl<'a> DeviceSet<'a> {
    /// Each device gets the slot that `saved` has under its id, or else the next one.
    pub fn new(config: &MachineConfig, saved: Option<&'a [schema::Attached]>) -> Result<Self> {
        let mut drives = config.drives.clone();
        drives.sort_by_key(|drive| drive.root.is_none());
        if let [first, second @ Drive { root: Some(_), .. }, ..] = &drives[..] {
            return Err(Error::new(format!(
                "both \"{}\" and \"{}\" are the root drive",
                first.id, second.id
            ))
            .help("set is_root_device on one drive only"));
        }
        let root =
            (drives.first()).and_then(|it| Some((it.root.clone()?, it.storage.is_read_only())));
        let devices = create(config, drives)?;
        let (count, limit) = (devices.len(), VirtioSlot::COUNT);
        if count > limit.into() {
            let cause = format!("the guest has {count} virtio devices, and the limit is {limit}");
            return Err(Error::new(cause).help("give it fewer drives or interfaces"));
        }
        if let Some(had) = saved.map(<[_]>::len).filter(|&had| had != count) {
            let cause =
                format!("the snapshot has {had} virtio devices, and the machine has {count}");
            return Err(Error::new(cause));
        }
        let place = |(device, next): (Box<dyn Device>, u8)| {
            let id = device.description().id();
            let lacking = || Error::new(format!("the snapshot has no place for {id}"));
            let saved = saved.map(|all| all.iter().find(|it| it.id == id).ok_or_else(lacking));
            let saved = saved.transpose()?;
            let number = match saved.map(|it| &it.transport) {
                Some(schema::Transport::Mmio(mmio)) => mmio.slot,
                None => next,
            };
            let place = MmioPlace::new(VirtioSlot::new(number).ok_or_else(lacking)?)?;
            Ok(Placed {
                device,
                place,
                saved,
            })
        };
        let devices = devices
            .into_iter()
            .zip(0..)
            .map(place)
            .collect::<Result<_>>()?;
        Ok(Self { devices, root })
    }

    pub fn slots(&self) -> Vec<VirtioSlot> {
        self.devices.iter().map(|it| it.place.slot).collect()
    }

    pub fn io_events(&self) -> Vec<IoEvent> {
        (self.devices.iter().flat_map(|it| it.place.io_events())).collect()
    }

    /// The name, the kind and the worker of each device's thread, in the order of [`Self::attach`].
    pub fn threads(&self) -> impl Iterator<Item = (String, ThreadKind, Box<dyn Worker>)> {
        self.devices.iter().map(|Placed { device, .. }| {
            let (description, any): (_, &dyn std::any::Any) = (device.description(), &**device);
            let kind = match description.group {
                block::GROUP if any.downcast_ref().is_some_and(Block::is_remote) => ThreadKind::Nbd,
                block::GROUP => ThreadKind::Block,
                balloon::GROUP => ThreadKind::Balloon,
                net::GROUP => ThreadKind::Net,
                vsock::GROUP => ThreadKind::Vsock,
                _ => ThreadKind::Entropy,
            };
            let name = description.id().escape_default().to_string();
            (name, kind, worker_for(&description))
        })
    }

    pub fn attach(
        self,
        bus: &Bus,
        vm: &Arc<VmFd>,
        memory: &Arc<Memory>,
    ) -> Result<Vec<Arc<dyn Transport>>> {
        let attach = |Placed {
                          device,
                          place,
                          saved,
                      }| {
            let (start, line) = (
                place.slot.address().0,
                Line::Pin(vm.clone(), place.slot.irq()),
            );
            let transport = Arc::new(MmioTransport::new(place, device, memory.clone(), line));
            let id = transport.device().id();
            bus.insert(&id, start..start + PAGE, transport.clone())?;
            if let Some(saved) = saved {
                (transport.restore(saved)).context(|| format!("cannot restore {id}"))?;
            }
            Ok(transport as _)
        };
        self.devices.into_iter().map(attach).collect()
    }
}

/// In the order in which a booted guest finds them.
fn create(config: &MachineConfig, drives: Vec<Drive>) -> Result<Vec<Box<dyn Device>>> {
    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    if let Some(balloon) = config.balloon {
        let balloon = BalloonDevice::new(balloon, config.memory, config.huge_pages)?;
        devices.push(Box::new(balloon));
    }
    for drive in drives {
        devices.push(Box::new(Block::new(drive)));
    }
    for interface in &config.interfaces {
        devices.push(Box::new(Net::new(interface.clone())));
    }
    if let Some(vsock) = &config.vsock {
        devices.push(Box::new(VsockDevice::new(vsock.clone())?));
    }
    if let Some(entropy) = config.entropy {
        devices.push(Box::new(EntropyDevice::new(entropy)));
    }
    Ok(devices)
}

pub(super) fn worker_for(device: &Description) -> Box<dyn Worker> {
    match device.group {
        block::GROUP => Box::new(BlockWorker::default()),
        _ => Box::new(Inline),
    }
}
