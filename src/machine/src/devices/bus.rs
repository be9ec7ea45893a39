//! Leading a vCPU's port and memory accesses to their device. Unclaimed reads give 0.

use std::sync::{Arc, Mutex};

use jumpjack_base::PhysAddr;
use jumpjack_error::{Context, Error, Result};
use jumpjack_telemetry::trace::{MARKER_PORT, Trace};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::generation::{self, Generation};
use super::i8042::{self, KeyboardController};
use super::interrupt::Line;
use super::power::{self, PowerControl};
use super::pvpanic::{self, PanicNotifier};
use super::serial::{self, SerialPort};
use super::slots::Placed;
use super::virtio::mmio::{SavedTransport, Transport};
use super::{BootTimer, VirtioDevices};
use crate::boot::BootNeeds;
use crate::exit::Ending;
use crate::memory::Memory;
use crate::memory_map::{PAGE, VIRTIO_DEVICES};
use crate::{Console, Metrics, lock, to_u32, to_usize};

pub(crate) struct Bus {
    serial: SerialPort,
    keyboard: Mutex<KeyboardController>,
    power: Mutex<PowerControl>,
    generation: Mutex<Generation>,
    panic_notifier: Mutex<PanicNotifier>,
    boot_timer: Option<Mutex<BootTimer>>,
    trace: Trace,
    virtio: Vec<Transport>,
    ending: Arc<Ending>,
}

/// Every device's part of a snapshot.
#[derive(Serialize, Deserialize)]
pub(crate) struct BusState {
    pub serial: serial::State,
    keyboard: i8042::State,
    power: PowerControl,
    generation: generation::State,
    pub virtio: Vec<SavedTransport>,
}

impl Bus {
    /// Restoring `saved` raises interrupts, so KVM's own state must be in place first.
    pub fn new(
        (vm, memory): (&Arc<VmFd>, &Arc<Memory>),
        ending: &Arc<Ending>,
        console: &Console,
        (virtio, boot_timer, trace): (VirtioDevices, Option<BootTimer>, Trace),
        saved: Option<&BusState>,
    ) -> Result<Self> {
        let line = |pin| Line::to_pin(vm, pin);
        let attach = |placed: Placed| {
            Transport::new(
                placed.device,
                memory.clone(),
                (placed.doorbell, placed.causes),
                line(placed.slot.irq),
            )
        };
        let generation = Generation::begin(
            line(generation::IRQ),
            memory,
            saved.map(|saved| saved.generation),
        )?;
        let bus = Self {
            serial: SerialPort::new(line(serial::IRQ), console, saved.map(|saved| &saved.serial))?,
            keyboard: Mutex::new(KeyboardController::new(line(i8042::IRQ))),
            power: Mutex::new(saved.map(|saved| saved.power.clone()).unwrap_or_default()),
            generation: Mutex::new(generation),
            panic_notifier: Mutex::default(),
            boot_timer: boot_timer.map(Mutex::new),
            trace,
            virtio: virtio.placed.into_iter().map(attach).collect(),
            ending: ending.clone(),
        };
        if let Some(saved) = saved {
            lock(&bus.keyboard).state = saved.keyboard.clone();
            bus.restore_virtio(&saved.virtio)?;
        }
        Ok(bus)
    }

    fn restore_virtio(&self, saved: &[SavedTransport]) -> Result<()> {
        if saved.len() != self.virtio.len() {
            let (had, has) = (saved.len(), self.virtio.len());
            return Err(Error::new(format!(
                "the snapshot has {had} virtio devices, and the machine has {has}"
            )));
        }
        self.virtio
            .iter()
            .zip(saved)
            .try_for_each(|(device, saved)| {
                device
                    .restore(saved)
                    .context(|| format!("cannot restore {}", device.name()))
            })
    }

    /// For a guest that boots, as one from a snapshot has done already.
    pub fn explain_panics(&mut self, memory: &Arc<Memory>, needs: BootNeeds) {
        lock(&self.panic_notifier).boot = Some((memory.clone(), needs));
    }

    pub fn save(&self) -> BusState {
        BusState {
            serial: self.serial.save(),
            keyboard: lock(&self.keyboard).state.clone(),
            power: lock(&self.power).clone(),
            generation: lock(&self.generation).state,
            virtio: self.virtio.iter().map(Transport::save).collect(),
        }
    }

    pub fn report(&self, metrics: &mut Metrics) {
        metrics.add("uart", self.serial.take_counts());
        metrics.add("i8042", lock(&self.keyboard).counters.take());
        self.virtio.iter().for_each(|device| device.report(metrics));
    }

    pub fn press_ctrl_alt_del(&self) -> Result<()> {
        lock(&self.keyboard).press_ctrl_alt_del()
    }

    pub fn serial(&self) -> &SerialPort {
        &self.serial
    }

    pub fn virtio(&self) -> &[Transport] {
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
            (generation::STATUS_PORT | generation::ENABLE_PORT, [byte]) => {
                *byte = lock(&self.generation).read(port)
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
            (generation::STATUS_PORT | generation::ENABLE_PORT, &[value]) => {
                lock(&self.generation).write(port, value)
            }
            (MARKER_PORT, &[marker]) => self.trace.marker(marker),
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
