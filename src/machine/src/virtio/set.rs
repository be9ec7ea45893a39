//! Making a machine's virtio devices from its configuration, and putting them on a bus.

use std::any::Any;
use std::sync::Arc;

use jumpjack_error::{Context, Error, Result};
use kvm_ioctls::VmFd;

use super::Device;
use super::balloon::{self, BalloonDevice};
use super::block::{Block, BlockWorker};
use super::entropy::EntropyDevice;
use super::mem::{self, MemDevice};
use super::net::{self, Net};
use super::pmem::{self, PmemDevice, PmemWorker};
use super::transport::Transport;
use super::transport::mmio::MmioTransport;
use super::transport::pci::PciTransport;
use super::vhost::VhostDevice;
use super::vsock::{self, VsockDevice};
use super::worker::{Inline, Worker};
use crate::arch::memory_map::{PAGE, VirtioSlot};
use crate::bus::Bus;
use crate::irq::Line;
use crate::memory::Memory;
use crate::pci::{PciBus, PciSlot};
use crate::snapshot::schema::{State, virtio as schema};
use crate::{Drive, MachineConfig, Root, ThreadKind, kvm};

/// The devices of a machine that has not started.
pub(crate) struct DeviceSet<'a> {
    devices: Vec<Placed<'a>>,
    /// The root file system, and whether it is read-only.
    pub root: Option<(Root, bool)>,
    pub has_pci: bool,
}

/// A device that is not on its bus yet.
pub(crate) struct Placed<'a> {
    pub device: Box<dyn Device>,
    pub place: Place,
    pub saved: Option<&'a schema::Attached>,
}

#[derive(Clone, Copy)]
pub(crate) enum Place {
    Mmio(VirtioSlot),
    Pci(PciSlot),
}

/// What a device is attached to.
pub(crate) struct Board<'a> {
    pub vm: &'a Arc<VmFd>,
    pub memory: &'a Arc<Memory>,
    pub mmio: &'a Bus,
    pub pci: Option<&'a PciBus>,
}

impl<'a> DeviceSet<'a> {
    /// Each device gets the slot that `saved` has under its id, or else the next one.
    pub fn new(config: &MachineConfig, saved: Option<&'a State>) -> Result<Self> {
        let has_pci = saved.map_or(config.pci, |state| state.pci.is_some());
        let (saved, root) = (saved.map(|state| &state.virtio), root_of(config)?);
        let devices = create(config)?;
        let (count, limit) = (
            devices.len(),
            if has_pci {
                PciSlot::COUNT
            } else {
                VirtioSlot::COUNT
            },
        );
        if count > limit.into() {
            let cause = format!("the guest has {count} virtio devices, and the limit is {limit}");
            return Err(Error::new(cause).help("give it fewer drives or interfaces"));
        }
        if let Some(had) = saved.map(Vec::len).filter(|&had| had != count) {
            let cause =
                format!("the snapshot has {had} virtio devices, and the machine has {count}");
            return Err(Error::new(cause));
        }
        let place = |(device, next): (Box<dyn Device>, u8)| {
            let id = device.description().id();
            let lacking = || Error::new(format!("the snapshot has no place for {id}"));
            let saved = saved.map(|all| all.iter().find(|it| it.id == id).ok_or_else(lacking));
            let saved = saved.transpose()?;
            let place = match (saved.map(|it| &it.transport), has_pci) {
                (None, false) => VirtioSlot::new(next).map(Place::Mmio),
                (None, true) => PciSlot::new(next + 1).map(Place::Pci),
                (Some(schema::Transport::Mmio(mmio)), false) => {
                    VirtioSlot::new(mmio.slot).map(Place::Mmio)
                }
                (Some(schema::Transport::Pci(pci)), true) => PciSlot::new(pci.slot).map(Place::Pci),
                _ => None,
            };
            Ok(Placed {
                place: place.ok_or_else(lacking)?,
                device,
                saved,
            })
        };
        let devices = devices
            .into_iter()
            .zip(0..)
            .map(place)
            .collect::<Result<_>>()?;
        Ok(Self {
            devices,
            root,
            has_pci,
        })
    }

    pub fn mmio_slots(&self) -> Vec<VirtioSlot> {
        let slot = |it: &Placed| match it.place {
            Place::Mmio(slot) => Some(slot),
            Place::Pci(_) => None,
        };
        self.devices.iter().filter_map(slot).collect()
    }

    pub fn devices(&self) -> impl Iterator<Item = &dyn Device> {
        self.devices.iter().map(|it| &*it.device)
    }

    pub fn attach(self, board: &Board) -> Result<Vec<Arc<dyn Transport>>> {
        self.devices
            .into_iter()
            .map(|it| it.attach(board))
            .collect()
    }
}

impl Placed<'_> {
    /// The guest can reach the device only if all of this succeeds.
    pub fn attach(self, board: &Board) -> Result<Arc<dyn Transport>> {
        let (id, memory) = (self.device.description().id(), board.memory.clone());
        let make_ready = |transport: &dyn Transport| {
            if let Some(saved) = self.saved {
                (transport.restore(saved)).context(|| format!("cannot restore {id}"))?;
            }
            transport.device().connect(board.vm).context(|| id.clone())
        };
        match self.place {
            Place::Mmio(slot) => {
                let (start, line) = (slot.address().0, Line::Pin(board.vm.clone(), slot.irq()));
                let transport = Arc::new(MmioTransport::new(slot, self.device, memory, line)?);
                make_ready(&*transport)?;
                kvm::add_io_events(board.vm, transport.io_events())?;
                board
                    .mmio
                    .insert(&id, start..start + PAGE, transport.clone())?;
                Ok(transport)
            }
            Place::Pci(slot) => {
                let transport = Arc::new(PciTransport::new(
                    slot,
                    self.device,
                    memory,
                    board.vm.clone(),
                )?);
                make_ready(&*transport)?;
                board
                    .pci
                    .expect("a slot is on a bus")
                    .insert(slot, transport.clone())?;
                Ok(transport)
            }
        }
    }
}

fn root_of(config: &MachineConfig) -> Result<Option<(Root, bool)>> {
    let drives = (config.drives.iter())
        .filter_map(|it| Some((&it.id, it.root.clone()?, it.storage.is_read_only())));
    let pmem = config.pmem.iter().enumerate().filter(|(_, it)| it.is_root);
    let mut roots = drives.chain(pmem.map(|(number, it)| {
        (
            &it.id,
            Root(format!("/dev/pmem{number}")),
            it.file.is_read_only,
        )
    }));
    match (roots.next(), roots.next()) {
        (Some((first, ..)), Some((second, ..))) => Err(Error::new(format!(
            "both \"{first}\" and \"{second}\" are the root drive"
        ))
        .help("set is_root_device on one drive only")),
        (first, _) => Ok(first.map(|(_, root, is_read_only)| (root, is_read_only))),
    }
}

/// In the order in which a booted guest finds them.
fn create(config: &MachineConfig) -> Result<Vec<Box<dyn Device>>> {
    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    if let Some(balloon) = config.balloon {
        let balloon = BalloonDevice::new(balloon, config.memory, config.huge_pages)?;
        devices.push(Box::new(balloon));
    }
    let mut drives = config.drives.clone();
    drives.sort_by_key(|drive| drive.root.is_none());
    devices.extend(drives.into_iter().map(drive_device));
    for interface in &config.interfaces {
        devices.push(Box::new(Net::new(interface.clone())));
    }
    for pmem in &config.pmem {
        devices.push(Box::new(PmemDevice::new(pmem.clone())));
    }
    if let Some(vsock) = &config.vsock {
        devices.push(Box::new(VsockDevice::new(vsock.clone())?));
    }
    if let Some(entropy) = config.entropy {
        devices.push(Box::new(EntropyDevice::new(entropy)));
    }
    if let Some((range, shape)) = config.hot_range().zip(config.memory_hotplug) {
        devices.push(Box::new(MemDevice::new(range.start, shape)));
    }
    for folder in &config.shared_folders {
        devices.push(Box::new(VhostDevice::folder(folder)));
    }
    Ok(devices)
}

pub(crate) fn drive_device(drive: Drive) -> Box<dyn Device> {
    match drive.storage.back_end() {
        Some(back_end) => Box::new(VhostDevice::drive(&drive, back_end.clone())),
        None => Box::new(Block::new(drive)),
    }
}

/// The kind of thread that serves `device`, and what that thread owns of it.
pub(crate) fn thread_for(
    device: &dyn Device,
    shares_memory: bool,
) -> (ThreadKind, Box<dyn Worker>) {
    let any: &dyn Any = device;
    if let Some(lender) = any.downcast_ref::<VhostDevice>() {
        return (ThreadKind::Vhost, Box::new(lender.worker()));
    }
    if let Some(drive) = any.downcast_ref::<Block>() {
        let kind = match (drive.is_remote(), drive.has_ring()) {
            (true, _) => ThreadKind::Nbd,
            (_, true) => ThreadKind::Uring,
            _ => ThreadKind::Block,
        };
        return (kind, Box::new(BlockWorker::default()));
    }
    let kind = match device.description().group {
        pmem::GROUP => return (ThreadKind::Pmem, Box::new(PmemWorker)),
        balloon::GROUP => ThreadKind::Balloon { shares_memory },
        mem::GROUP => ThreadKind::Memory { shares_memory },
        net::GROUP => ThreadKind::Net,
        vsock::GROUP => ThreadKind::Vsock,
        _ => ThreadKind::Entropy,
    };
    (kind, Box::new(Inline))
}
