//! Adding devices to a running machine with PCI, and taking them away.

use std::sync::Arc;
use std::time::Duration;

use jumpjack_error::{Context, Error, ErrorKind, Result};

use super::drive_locks::Image;
use super::spawner::Spawner;
use super::{Machine, Parts};
use crate::arch::legacy::events::Event;
use crate::deadline::{PATIENCE, poll_until};
use crate::pci::{PciBus, PciSlot};
use crate::virtio::core::VirtioDevice;
use crate::virtio::net::{self, Net};
use crate::virtio::pmem::{self, PmemDevice};
use crate::virtio::set::{Board, Place, Placed, drive_device};
use crate::virtio::{Device, block, vhost};
use crate::{Drive, Interface, IoRing, Pmem, lock};

/// The kinds of device that can come and go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Pluggable {
    Drive,
    Interface,
    Pmem,
}

impl Machine {
    /// Whether devices can be added and removed.
    pub fn can_hot_plug(&self) -> bool {
        self.threads.spawner.is_some()
    }

    /// Whether another process can map its RAM, which a vhost-user drive needs.
    pub fn shares_memory(&self) -> bool {
        self.parts().memory.for_sharing().is_some()
    }

    /// An io_uring for a drive that is about to be plugged in.
    pub fn spare_ring(&self) -> Result<IoRing> {
        self.hot_plug()?.0.spare_ring()
    }

    /// Adds a drive, and tells the guest. Here and below, the id must be new.
    pub fn plug_drive(&mut self, drive: Drive) -> Result<()> {
        self.plug(Some(Image::of_drive(&drive)), drive_device(drive))
    }

    /// Adds a network interface, and tells the guest.
    pub fn plug_interface(&mut self, interface: Interface) -> Result<()> {
        self.plug(None, Box::new(Net::new(interface)))
    }

    /// Adds a pmem device, and tells the guest.
    pub fn plug_pmem(&mut self, pmem: Pmem) -> Result<()> {
        self.plug(Some(Image::of_pmem(&pmem)), Box::new(PmemDevice::new(pmem)))
    }

    fn plug(&mut self, image: Option<Image>, device: Box<dyn Device>) -> Result<()> {
        let (parts, (spawner, pci)) = (self.threads.parts.clone(), self.hot_plug()?);
        let slot = pci.free_slot().ok_or_else(|| {
            Error::new(format!("all {} PCI slots are taken", PciSlot::COUNT))
                .help("unplug a device first")
        })?;
        let (image, thread) = (
            image.map(Image::locked).transpose()?,
            spawner.spawn(&*device)?,
        );
        let placed = Placed {
            device,
            place: Place::Pci(slot),
            saved: None,
        };
        let transport = placed.attach(&Board {
            vm: &parts.vm,
            memory: &parts.memory,
            mmio: &parts.buses.mmio,
            pci: Some(&pci),
        })?;
        lock(&parts.virtio).push(transport);
        self.drive_locks.extend(image);
        self.threads.release(thread);
        pci.hot_plug().announce(slot);
        parts.legacy.raise(Event::PciSlots);
        Ok(())
    }

    /// Removes a device, after a guest that is using it has let go and its writes are flushed. If
    /// either cannot be had, the first call fails, and the next goes on without.
    pub fn unplug(&mut self, kind: Pluggable, name: &str) -> Result<()> {
        let (parts, pci) = (self.threads.parts.clone(), self.hot_plug()?.1);
        let transport = match kind {
            Pluggable::Drive => parts.drive(name),
            Pluggable::Interface => parts.device(net::GROUP, Some(name)),
            Pluggable::Pmem => parts.device(pmem::GROUP, Some(name)),
        }?;
        let (device, slot) = (
            transport.device(),
            transport.pci_slot().expect("all are on the bus"),
        );
        // A thread that was too slow at the last call may have ended since, and would flush no more.
        if !device.is_unplugged() {
            let may_force = self.refused_unplugs.contains(&device.id());
            let mut settle = |result: Result<()>| match result {
                Err(error) if error.kind() == ErrorKind::TimedOut => Err(error),
                Err(error) if may_force => {
                    log::warn!("{} is unplugged by force: {error}", device.id());
                    Ok(())
                }
                Err(error) => {
                    self.refused_unplugs.push(device.id());
                    Err(error.help(
                        "repeat the request to remove it all the same, which may lose writes",
                    ))
                }
                Ok(()) => Ok(()),
            };
            settle(parts.ask_back(&pci, slot, device))?;
            device.revoke()?;
            device.disconnect(&parts.vm)?;
            settle(match device.group() {
                vhost::GROUP => vhost::release(device),
                _ => flush(device),
            })?;
        }
        device.unplug();
        if !self.threads.join_device(&device.id()) {
            return Err(Error::new(
                "it has requests that its storage has not answered, and takes no more",
            )
            .with_kind(ErrorKind::TimedOut)
            .help("check the disk or the server, and try again"));
        }
        self.refused_unplugs.retain(|id| *id != device.id());
        pci.remove(slot);
        parts.legacy.raise(Event::PciSlots);
        device.report(self.unreported.get_or_insert_default());
        lock(&parts.virtio).retain(|it| !Arc::ptr_eq(it, &transport));
        self.drive_locks.remove(kind, name);
        Ok(())
    }

    fn hot_plug(&self) -> Result<(&Spawner, Arc<PciBus>)> {
        (self.threads.spawner.as_ref().zip(self.parts().pci.clone())).ok_or_else(|| {
            Error::new("the guest has no PCI bus, so its devices cannot be changed")
                .help("start the monitor with --enable-pci")
        })
    }
}

impl Parts {
    fn ask_back(&self, pci: &PciBus, slot: PciSlot, device: &VirtioDevice) -> Result<()> {
        let is_ejected = || pci.hot_plug().is_ejected(slot) || self.ending.is_stopping();
        if is_ejected() || !device.has_driver()? || device.is_revoked()? {
            return Ok(());
        }
        pci.hot_plug().ask_back(slot);
        self.legacy.raise(Event::PciSlots);
        let patience = if self.gate.is_closed() {
            Duration::ZERO
        } else {
            PATIENCE
        };
        if poll_until(patience, || is_ejected().then_some(())).is_some() || !device.has_driver()? {
            return Ok(());
        }
        let cause = match patience.as_secs() {
            0 => "the guest is using it, and cannot let go while it is paused".into(),
            seconds => format!("the guest is using it, and has not let go within {seconds} s"),
        };
        Err(Error::new(cause).with_kind(ErrorKind::Busy))
    }
}

/// Makes what the guest has written to a device durable, as far as the monitor has a part in that.
pub(super) fn flush(device: &VirtioDevice) -> Result<()> {
    match device.group() {
        block::GROUP => block::flush(device),
        vhost::GROUP => vhost::check(device),
        pmem::GROUP => Ok(device.control(|it: &mut PmemDevice| it.file())?.sync()?),
        _ => Ok(()),
    }
    .context(|| format!("cannot flush {}", device.id()))
}
