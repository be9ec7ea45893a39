//! A virtio driver for tests. It talks to a device through its registers and guest memory alone,
//! and can break any rule.
#![cfg_attr(
    not(test),
    expect(dead_code, reason = "the fuzz targets use only a part")
)]

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use super::core::VirtioDevice;
use super::set::thread_for;
use super::transport::Transport;
use super::transport::mmio::MmioTransport;
use super::worker::{Turn, Worker};
use super::{Device, NextTurn};
use crate::arch::memory_map::VirtioSlot;
use crate::bus::BusDevice;
use crate::irq::Line;
use crate::memory::{FreshMemory, Memory};
use crate::snapshot::schema::virtio::Attached;
use crate::{MachineConfig, MemoryMap};

pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
pub const RAM: u64 = 64 << 20;
const SIZE: u16 = 256;
const FIRST_BUFFER: u64 = 1 << 20;

/// A descriptor's address, length, flags and next index.
pub type Descriptor = (u64, u32, u16, u16);

#[derive(Default, Clone)]
struct QueueState {
    next_descriptor: u16,
    offered: u16,
    collected: u16,
}

pub struct Driver {
    pub transport: Arc<MmioTransport>,
    pub worker: Box<dyn Worker>,
    pub has_ended: bool,
    pub memory: Arc<Memory>,
    queues: Vec<QueueState>,
    next_buffer: u64,
    pub interrupts: Arc<AtomicUsize>,
}

/// The descriptors, the available ring and the used ring of a queue.
pub fn rings(queue: usize) -> [u64; 3] {
    [0x1000, 0x2000, 0x3000].map(|part| 0x10000 * queue as u64 + part)
}

fn attach(
    device: Box<dyn Device>,
    memory: &Arc<Memory>,
    interrupts: &Arc<AtomicUsize>,
) -> Arc<MmioTransport> {
    let (slot, line) = (
        VirtioSlot::new(0).unwrap(),
        Line::Counted(interrupts.clone()),
    );
    Arc::new(MmioTransport::new(slot, device, memory.clone(), line).unwrap())
}

/// The machine that a driver has, unless its test wants more.
pub fn machine() -> MachineConfig {
    MachineConfig {
        memory: MemoryMap::new(RAM >> 20).unwrap(),
        track_dirty_pages: true,
        ..Default::default()
    }
}

impl Driver {
    /// Brings `device` up with all of its own features but those `declined`.
    pub fn new(device: impl Device + 'static, declined: u32) -> Self {
        Self::of(&machine(), Box::new(device), declined)
    }

    pub fn of(config: &MachineConfig, device: Box<dyn Device>, declined: u32) -> Self {
        let memory = FreshMemory::new(config).unwrap().share();
        let interrupts = Arc::new(AtomicUsize::new(0));
        let queues = vec![QueueState::default(); device.description().queues];
        let mut driver = Self {
            worker: thread_for(&*device, false).1,
            has_ended: false,
            transport: attach(device, &memory, &interrupts),
            memory,
            queues,
            next_buffer: FIRST_BUFFER,
            interrupts,
        };
        driver.configure(declined);
        driver.start();
        driver
    }

    /// Puts `device` in the place of the one that is there, through the bytes of a snapshot.
    pub fn restore_into(&mut self, device: impl Device + 'static) -> jumpjack_error::Result<()> {
        self.restore_into_box(Box::new(device))
    }

    pub fn restore_into_box(&mut self, device: Box<dyn Device>) -> jumpjack_error::Result<()> {
        let saved = serde_json::to_string(&self.save()).unwrap();
        self.worker = thread_for(&*device, false).1;
        self.transport = attach(device, &self.memory, &Arc::default());
        self.transport
            .restore(&serde_json::from_str(&saved).unwrap())
    }

    pub fn device(&self) -> &VirtioDevice {
        self.transport.device()
    }

    pub fn save(&self) -> Attached {
        Attached {
            id: self.device().id(),
            core: self.device().save(),
            transport: self.transport.save(),
        }
    }

    /// Does what the device's thread would do when it is woken.
    pub fn take_turn(&mut self, host_is_ready: bool) -> NextTurn {
        let turn = Turn {
            is_notified: true,
            host_is_ready,
            may_take_requests: !self.has_ended,
            has_ended: self.has_ended,
        };
        self.worker.take_turn(self.transport.device(), turn)
    }

    /// Takes turns until no request is in flight, as the device's thread does before a pause or a reset.
    pub fn drain(&mut self) {
        while self.worker.has_requests_in_flight() {
            self.worker
                .take_turn(self.transport.device(), Turn::default());
        }
    }

    /// Resets the device, and does all but the last step of bringing it up.
    pub fn configure(&mut self, declined: u32) {
        self.set(VIRTIO_MMIO_STATUS, 0);
        self.set(
            VIRTIO_MMIO_DRIVER_FEATURES,
            self.get(VIRTIO_MMIO_DEVICE_FEATURES) & 0xff_ffff & !declined,
        );
        self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
        self.set(VIRTIO_MMIO_DRIVER_FEATURES, 1);
        self.set(VIRTIO_MMIO_STATUS, VIRTIO_CONFIG_S_FEATURES_OK);
        self.queues.fill(QueueState::default());
        for queue in 0..self.queue_count() {
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue.try_into().unwrap());
            for (register, address) in [
                VIRTIO_MMIO_QUEUE_DESC_LOW,
                VIRTIO_MMIO_QUEUE_AVAIL_LOW,
                VIRTIO_MMIO_QUEUE_USED_LOW,
            ]
            .into_iter()
            .zip(rings(queue))
            {
                self.write(address, &[0; 4]);
                self.set(register, address.try_into().unwrap());
            }
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    pub fn start(&self) {
        self.set(
            VIRTIO_MMIO_STATUS,
            VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK,
        );
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut value = [0; 4];
        self.transport.read(register.into(), &mut value);
        u32::from_le_bytes(value)
    }

    pub fn set(&self, register: u32, value: u32) {
        self.transport.write(register.into(), &value.to_le_bytes());
    }

    pub fn is_stopped(&self) -> bool {
        self.get(VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET != 0
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.memory
            .ram()
            .write_slice(bytes, GuestAddress(address))
            .unwrap();
    }

    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory
            .ram()
            .read_slice(&mut bytes, GuestAddress(address))
            .unwrap();
        bytes
    }

    /// Offers a chain whose buffers hold `from_driver` and have the sizes in `to_driver`. Returns
    /// the address of the first writable byte; the others follow it.
    pub fn offer(&mut self, queue: usize, from_driver: &[&[u8]], to_driver: &[usize]) -> u64 {
        self.write(self.next_buffer, &from_driver.concat());
        let writable = self.next_buffer + from_driver.concat().len() as u64;
        let sizes = from_driver
            .iter()
            .map(|bytes| (bytes.len(), 0))
            .chain(to_driver.iter().map(|&size| (size, WRITABLE)));
        let (mut chain, first) = (Vec::new(), self.queues[queue].next_descriptor);
        for ((size, flags), number) in sizes.zip(1..) {
            chain.push((
                self.next_buffer,
                size.try_into().unwrap(),
                flags | NEXT,
                (first + number) % SIZE,
            ));
            self.next_buffer += size as u64;
        }
        chain.last_mut().unwrap().2 &= !NEXT;
        self.offer_raw(queue, &chain);
        writable
    }

    /// Offers the first of `chain`, which is put in the next free descriptors.
    pub fn offer_raw(&mut self, queue: usize, chain: &[Descriptor]) {
        let ([descriptors, available, _], mut state) = (rings(queue), self.queues[queue].clone());
        self.write(
            available + 4 + 2 * u64::from(state.offered % SIZE),
            &state.next_descriptor.to_le_bytes(),
        );
        for (address, length, flags, next) in chain {
            let bytes = [
                &address.to_le_bytes()[..],
                &length.to_le_bytes(),
                &flags.to_le_bytes(),
                &next.to_le_bytes(),
            ]
            .concat();
            self.write(descriptors + 16 * u64::from(state.next_descriptor), &bytes);
            state.next_descriptor = (state.next_descriptor + 1) % SIZE;
        }
        state.offered += 1;
        self.write(available + 2, &state.offered.to_le_bytes());
        self.queues[queue] = state;
    }

    /// Gives the device a turn, and returns the length of its next answer on `queue`.
    pub fn collect(&mut self, queue: usize) -> Option<usize> {
        self.take_turn(true);
        let ([_, _, used], collected) = (rings(queue), self.queues[queue].collected);
        if self.read(used + 2, 2) == collected.to_le_bytes() {
            return None;
        }
        self.queues[queue].collected += 1;
        Some(u32::from_le_bytes(
            self.read(used + 8 + 8 * u64::from(collected % SIZE), 4)
                .try_into()
                .unwrap(),
        ) as usize)
    }
}
