//! One conventional PCI bus, reached through configuration mechanism 1, with slots that ACPI can
//! announce and eject.

pub(crate) mod config_space;
pub(crate) mod msix;
mod slots;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use config_space::{ConfigSpace, Identity};
use jumpjack_error::{Error, Result};
use kvm_bindings::kvm_msi;
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use slots::HotPlug;
pub(crate) use slots::{HOT_PLUG_PORT, HOT_PLUG_PORTS, PciSlot};

use crate::bus::{BusDevice, Buses};
use crate::snapshot::schema::pci as schema;
use crate::{Wakeup, lock, to_usize};

/// CONFIG_ADDRESS, and after it CONFIG_DATA.
pub(crate) const CONFIG_PORT: u16 = 0xcf8;
const CONFIG_DATA: u64 = 4;
const ENABLE: u32 = 1 << 31;
/// Linux trusts the ports only if it finds a host bridge through them. These are Red Hat's ids for a generic one.
const HOST_BRIDGE: Identity = Identity {
    vendor: 0x1b36,
    device: 0x0008,
    class: 0x0600,
};

/// A device in a slot. As a [`BusDevice`], it is the registers behind its BAR.
pub(crate) trait PciFunction: BusDevice {
    /// The access lies within one aligned dword.
    fn read_config(&self, offset: usize, data: &mut [u8]);

    fn write_config(&self, offset: usize, data: &[u8]);

    /// The offset of `address` in its BAR, if it answers there.
    fn decode(&self, address: u64) -> Option<u64>;

    /// It has left the bus, and takes back what it has given KVM.
    fn power_off(&self);
}

/// What a function needs of the VM.
pub(crate) trait Upstream: Send + Sync {
    fn send_message(&self, address: u64, data: u32);

    /// Has writes to `address` wake `wakeup` without an exit, or no longer.
    fn set_doorbell(&self, address: u64, wakeup: &Wakeup, is_on: bool);
}

impl Upstream for VmFd {
    fn send_message(&self, address: u64, data: u32) {
        let [address_lo, address_hi] = zerocopy::transmute!(address);
        // KVM refuses only a message that leads to no vCPU, which is the guest's own doing.
        let _ = self.signal_msi(kvm_msi {
            address_lo,
            address_hi,
            data,
            ..Default::default()
        });
    }

    fn set_doorbell(&self, address: u64, wakeup: &Wakeup, is_on: bool) {
        let (event, address) = (wakeup.event(), IoEventAddress::Mmio(address));
        // This fails if the guest has put two BARs in one place. The writes then exit, and work.
        let _ = match is_on {
            true => self.register_ioevent(event, &address, NoDatamatch),
            false => self.unregister_ioevent(event, &address, NoDatamatch),
        };
    }
}

#[derive(Default)]
pub(crate) struct PciBus {
    config_address: AtomicU32,
    functions: RwLock<[Option<Arc<dyn PciFunction>>; 32]>,
    hot_plug: Mutex<HotPlug>,
}

impl PciBus {
    pub fn attach(buses: &Buses, saved: Option<&schema::Bus>) -> Result<Arc<Self>> {
        let bus = Arc::new(saved.map_or_else(Self::default, |saved| Self {
            config_address: saved.config_address.into(),
            functions: RwLock::default(),
            hot_plug: HotPlug::restore(saved).into(),
        }));
        let ports = |first: u16, count: u8| u64::from(first)..u64::from(first) + u64::from(count);
        let config = Arc::new(ConfigPorts(bus.clone()));
        buses.ports.insert("pci", ports(CONFIG_PORT, 8), config)?;
        let hot_plug = Arc::new(HotPlugPorts(bus.clone()));
        (buses.ports).insert("pci", ports(HOT_PLUG_PORT, HOT_PLUG_PORTS), hot_plug)?;
        buses.mmio.set_subtractive(bus.clone());
        Ok(bus)
    }

    pub fn save(&self) -> schema::Bus {
        lock(&self.hot_plug).save(self.config_address.load(Relaxed))
    }

    pub fn free_slot(&self) -> Option<PciSlot> {
        PciSlot::all().find(|slot| self.function(slot.number()).is_none())
    }

    pub fn insert(&self, slot: PciSlot, function: Arc<dyn PciFunction>) -> Result<()> {
        let mut functions = self
            .functions
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let place = &mut functions[usize::from(slot.number())];
        if place.is_some() {
            return Err(Error::new("two devices have the same PCI slot"));
        }
        *place = Some(function);
        Ok(())
    }

    pub fn remove(&self, slot: PciSlot) {
        let mut functions = self
            .functions
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let function = functions[usize::from(slot.number())].take();
        drop(functions);
        function.inspect(|it| it.power_off());
        lock(&self.hot_plug).note_removal(slot);
    }

    /// What the guest is to be told of the slots, and what it has answered.
    pub fn hot_plug(&self) -> std::sync::MutexGuard<'_, HotPlug> {
        lock(&self.hot_plug)
    }

    fn function(&self, slot: u8) -> Option<Arc<dyn PciFunction>> {
        self.functions
            .read()
            .unwrap_or_else(PoisonError::into_inner)[usize::from(slot)]
        .clone()
    }

    /// The slot and the offset that an access to CONFIG_DATA is for, if that is function 0 of bus 0.
    fn addressed(&self, port: u64, length: usize) -> Option<(u8, usize)> {
        let address = self.config_address.load(Relaxed);
        let [register, function, bus, _] = address.to_le_bytes();
        let (byte, slot) = (to_usize(port.checked_sub(CONFIG_DATA)?), function >> 3);
        let is_here = address & ENABLE != 0 && bus == 0 && function & 7 == 0;
        (is_here && byte + length <= 4 && !lock(&self.hot_plug).hides(slot))
            .then_some((slot, usize::from(register & !3) + byte))
    }

    /// If the guest has made BARs overlap, the lowest slot answers.
    fn decode(&self, address: u64) -> Option<(Arc<dyn PciFunction>, u64)> {
        let functions = self
            .functions
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        (functions.iter().flatten()).find_map(|it| it.decode(address).map(|at| (it.clone(), at)))
    }
}

/// The memory addresses that nothing else has.
impl BusDevice for PciBus {
    fn read(&self, address: u64, data: &mut [u8]) {
        if let Some((function, offset)) = self.decode(address) {
            function.read(offset, data);
        }
    }

    fn write(&self, address: u64, data: &[u8]) {
        if let Some((function, offset)) = self.decode(address) {
            function.write(offset, data);
        }
    }
}

struct ConfigPorts(Arc<PciBus>);

impl BusDevice for ConfigPorts {
    fn read(&self, port: u64, data: &mut [u8]) {
        if port == 0 && data.len() == 4 {
            return data.copy_from_slice(&self.0.config_address.load(Relaxed).to_le_bytes());
        }
        // All ones stand for an empty slot.
        data.fill(0xff);
        match self.0.addressed(port, data.len()) {
            Some((0, offset)) => ConfigSpace::new(HOST_BRIDGE).read(offset, data),
            Some((slot, offset)) => {
                _ = self.0.function(slot).map(|it| it.read_config(offset, data))
            }
            None => {}
        }
    }

    fn write(&self, port: u64, data: &[u8]) {
        if let (0, Ok(bytes)) = (port, data.try_into()) {
            self.0
                .config_address
                .store(u32::from_le_bytes(bytes), Relaxed);
        } else if let Some((slot, offset)) = self.0.addressed(port, data.len())
            && let Some(function) = self.0.function(slot)
        {
            function.write_config(offset, data);
        }
    }
}

struct HotPlugPorts(Arc<PciBus>);

impl BusDevice for HotPlugPorts {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if data.len() == 4 {
            data.copy_from_slice(&self.0.hot_plug().read(offset).to_le_bytes());
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let Ok(bytes) = data.try_into() {
            self.0.hot_plug().write(offset, u32::from_le_bytes(bytes));
        }
    }
}
