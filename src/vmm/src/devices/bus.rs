//! Leading a vCPU's port and memory accesses to their device. Unclaimed reads give 0.

use std::fs::File;
use std::sync::{Arc, Mutex};

use jumpjack_error::Result;
use jumpjack_rando::PhysAddr;
use kvm_ioctls::VmFd;

use super::i8042::{self, KeyboardController};
use super::interrupt::Line;
use super::power::{self, PowerControl};
use super::pvpanic::{self, PanicNotifier};
use super::serial::{self, SerialPort};
use super::virtio::mmio::Transport;
use super::{BootTimer, VirtioDevices};
use crate::exit::Ending;
use crate::memory::Memory;
use crate::memory_map::{PAGE, VIRTIO_DEVICES};
use crate::{lock, to_u32, to_usize};

pub(crate) struct Bus {
    serial: SerialPort,
    keyboard: Mutex<KeyboardController>,
    power: Mutex<PowerControl>,
    panic_notifier: Mutex<PanicNotifier>,
    boot_timer: Option<Mutex<BootTimer>>,
    virtio: Vec<Arc<Transport>>,
    ending: Arc<Ending>,
}

impl Bus {
    pub fn new(
        vm: Arc<VmFd>,
        memory: &Arc<Memory>,
        ending: &Arc<Ending>,
        console: File,
        virtio: VirtioDevices,
        boot_timer: Option<BootTimer>,
    ) -> Result<Self> {
        let attach = |placed: super::slots::Placed| {
            Arc::new(Transport::new(
                placed.device,
                memory.clone(),
                placed.doorbell,
                Line::to_pin(&vm, placed.slot.irq),
            ))
        };
        Ok(Self {
            serial: SerialPort::new(Line::to_pin(&vm, serial::IRQ), console, ending.clone())?,
            keyboard: Mutex::new(KeyboardController::new(Line::to_pin(&vm, i8042::IRQ))),
            power: Mutex::default(),
            panic_notifier: Mutex::default(),
            boot_timer: boot_timer.map(Mutex::new),
            virtio: virtio.placed.into_iter().map(attach).collect(),
            ending: ending.clone(),
        })
    }

    pub fn serial(&self) -> &SerialPort {
        &self.serial
    }

    pub fn virtio(&self) -> &[Arc<Transport>] {
        &self.virtio
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(0);
        match (port, data) {
            (serial::FIRST_PORT..=serial::LAST_PORT, data) => {
                data.fill_with(|| self.serial.read(port))
            }
            (i8042::DATA_PORT | i8042::COMMAND_PORT, [byte]) => {
                *byte = lock(&self.keyboard).read(port)
            }
            (power::STATUS_PORT..=power::CONTROL_PORT, data @ [_, _]) => {
                data.copy_from_slice(&lock(&self.power).read(port).to_le_bytes())
            }
            (pvpanic::PORT, [byte]) => *byte = pvpanic::EVENTS,
            _ => {}
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        let mut exit = None;
        match (port, data) {
            // A string instruction brings several bytes at once.
            (serial::FIRST_PORT..=serial::LAST_PORT, data) => {
                data.iter().for_each(|&byte| self.serial.write(port, byte))
            }
            (i8042::DATA_PORT | i8042::COMMAND_PORT, &[byte]) => {
                exit = lock(&self.keyboard).write(port, byte)
            }
            (power::STATUS_PORT..=power::CONTROL_PORT, &[low, high]) => {
                exit = lock(&self.power).write(port, u16::from_le_bytes([low, high]))
            }
            (pvpanic::PORT, &[events]) => lock(&self.panic_notifier).write(events),
            _ => {}
        }
        if let Some(exit) = exit {
            self.ending.end(Ok(exit));
        }
    }

    pub fn read_memory(&self, address: PhysAddr, data: &mut [u8]) {
        data.fill(0);
        if let Some((device, offset)) = self.virtio_at(address) {
            device.read(offset, data);
        }
    }

    pub fn write_memory(&self, address: PhysAddr, data: &[u8]) {
        if let Some((device, offset)) = self.virtio_at(address) {
            device.write(offset, data);
        } else if let Some(timer) = &self.boot_timer {
            lock(timer).write(address, data);
        }
    }

    fn virtio_at(&self, address: PhysAddr) -> Option<(&Transport, u32)> {
        let offset = address.0.checked_sub(VIRTIO_DEVICES.0)?;
        Some((
            self.virtio.get(to_usize(offset / PAGE))?,
            to_u32(offset % PAGE),
        ))
    }
}
