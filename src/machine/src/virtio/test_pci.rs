//! A PCI bus for tests, with an entropy device in slot 1. It is reached as a guest reaches it.

use std::sync::{Arc, Mutex};

use vm_memory::{Bytes, GuestAddress};

use super::entropy::EntropyDevice;
use super::test_driver::{WRITABLE, machine, rings};
use super::transport::Transport;
use super::transport::pci::PciTransport;
use crate::bus::Buses;
use crate::memory::{FreshMemory, Memory};
use crate::pci::{PciBus, PciSlot, Upstream};
use crate::snapshot::schema::virtio::Attached;
use crate::{Entropy, Wakeup, lock};

pub const BAR: u64 = 0xc010_4000;
pub const MSIX_CAPABILITY: u32 = 0x98;
pub const MSIX_ENABLE: u32 = 1 << 31;

/// What KVM would have been told.
#[derive(Default)]
pub struct Recorder {
    pub messages: Mutex<Vec<(u64, u32)>>,
    pub doorbells: Mutex<Vec<u64>>,
}

impl Upstream for Recorder {
    fn send_message(&self, address: u64, data: u32) {
        lock(&self.messages).push((address, data));
    }

    fn set_doorbell(&self, address: u64, _: &Wakeup, is_on: bool) {
        let mut doorbells = lock(&self.doorbells);
        assert_eq!(doorbells.contains(&address), !is_on);
        doorbells.retain(|&it| it != address);
        doorbells.extend(is_on.then_some(address));
        assert!(doorbells.len() <= 1, "a device has one doorbell");
    }
}

pub struct TestBus {
    pub buses: Buses,
    pub pci: Arc<PciBus>,
    pub transport: Arc<PciTransport>,
    pub kvm: Arc<Recorder>,
    memory: Arc<Memory>,
}

impl TestBus {
    pub fn new() -> Self {
        Self::on(FreshMemory::new(&machine()).unwrap().share())
    }

    fn on(memory: Arc<Memory>) -> Self {
        let (buses, kvm, slot) = (
            Buses::default(),
            Arc::new(Recorder::default()),
            PciSlot::new(1).unwrap(),
        );
        let (pci, device) = (
            PciBus::attach(&buses, None).unwrap(),
            EntropyDevice::new(Entropy::default()),
        );
        let transport = Arc::new(
            PciTransport::new(slot, Box::new(device), memory.clone(), kvm.clone()).unwrap(),
        );
        pci.insert(slot, transport.clone()).unwrap();
        Self {
            buses,
            pci,
            transport,
            kvm,
            memory,
        }
    }

    pub fn save(&self) -> Attached {
        Attached {
            id: self.transport.device().id(),
            core: self.transport.device().save(),
            transport: self.transport.save(),
        }
    }

    /// The same device on a new bus, through the bytes of a snapshot.
    pub fn moved(&self) -> Self {
        let (saved, clone) = (
            serde_json::to_string(&self.save()).unwrap(),
            Self::on(self.memory.clone()),
        );
        let restored = clone
            .transport
            .restore(&serde_json::from_str(&saved).unwrap());
        restored.expect("no guest can make its own snapshot unloadable");
        clone
    }

    fn select(&self, slot: u32, offset: u32) {
        (self.buses.ports).write(0xcf8, &(1 << 31 | slot << 11 | offset).to_le_bytes());
    }

    pub fn config(&self, slot: u32, offset: u32) -> u32 {
        let mut value = [0; 4];
        self.select(slot, offset);
        self.buses.ports.read(0xcfc, &mut value);
        u32::from_le_bytes(value)
    }

    pub fn set_config(&self, offset: u32, value: u32) {
        self.select(1, offset);
        self.buses.ports.write(0xcfc, &value.to_le_bytes());
    }

    pub fn get(&self, address: u64, width: usize) -> u64 {
        let mut value = [0; 8];
        self.buses.mmio.read(address, &mut value[..width]);
        u64::from_le_bytes(value)
    }

    pub fn set(&self, address: u64, width: usize, value: u64) {
        self.buses
            .mmio
            .write(address, &value.to_le_bytes()[..width]);
    }

    /// Brings the device up, with vector 1 for its queue, which sends 0x41 to 0xfee00000.
    pub fn start(&self) {
        self.set_config(0x10, BAR.try_into().unwrap());
        self.set_config(0x04, 6);
        self.set_config(MSIX_CAPABILITY, MSIX_ENABLE);
        let [table, available, used] = rings(0);
        for ring in [available, used] {
            self.memory
                .ram()
                .write_obj(0_u32, GuestAddress(ring))
                .unwrap();
        }
        let features = [(0x14, 1, 0), (0x08, 4, 1), (0x0c, 4, 1), (0x14, 1, 11)];
        let queue = [
            (0x1a, 2, 1),
            (0x20, 8, table),
            (0x28, 8, available),
            (0x30, 8, used),
            (0x1c, 2, 1),
        ];
        let message = [(0x2010, 8, 0xfee0_0000), (0x2018, 8, 0x41), (0x14, 1, 15)];
        for (offset, width, value) in features.into_iter().chain(queue).chain(message) {
            self.set(BAR + offset, width, value);
        }
    }

    /// Has the device serve one request, and gives the messages since the last time.
    pub fn request(&self) -> Vec<(u64, u32)> {
        let ([table, available, _], ram) = (rings(0).map(GuestAddress), self.memory.ram());
        ram.write_obj([1 << 20, 16 | u64::from(WRITABLE) << 32], table)
            .unwrap();
        ram.write_obj(
            ram.read_obj::<u32>(available)
                .unwrap()
                .wrapping_add(1 << 16),
            available,
        )
        .unwrap();
        self.transport.device().take_turn(false);
        self.messages()
    }

    pub fn messages(&self) -> Vec<(u64, u32)> {
        std::mem::take(&mut lock(&self.kvm.messages))
    }
}
