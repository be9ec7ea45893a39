//! The small devices that a PC has at fixed addresses.

mod boot_timer;
pub(crate) mod events;
mod generation;
pub(crate) mod i8042;
pub(crate) mod power;
pub(crate) mod pvpanic;
pub(crate) mod serial;

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

pub(crate) use boot_timer::BootTimer;
use events::{Event, Events};
use i8042::KeyboardController;
use jumpjack_error::Result;
use jumpjack_telemetry::trace::{MARKER_PORT, Trace};
use kvm_ioctls::VmFd;
use power::PowerControl;
use pvpanic::PanicNotifier;
use serial::SerialPort;

use super::diagnosis::BootNeeds;
use crate::bus::{Bus, BusDevice};
use crate::exit::Ending;
use crate::irq::Line;
use crate::memory::Memory;
use crate::snapshot::schema::x86_64 as schema;
use crate::{Console, Metrics, lock};

const PORTS: [(&str, RangeInclusive<u16>); 6] = [
    ("i8042", i8042::DATA_PORT..=i8042::COMMAND_PORT),
    ("markers", MARKER_PORT..=MARKER_PORT),
    ("serial", serial::FIRST_PORT..=serial::LAST_PORT),
    ("pvpanic", pvpanic::PORT..=pvpanic::PORT),
    ("power", power::STATUS_PORT..=power::SLEEP_CONTROL_PORT),
    ("events", events::STATUS_PORT..=events::ENABLE_PORT),
];

pub(crate) struct LegacyDevices {
    pub serial: SerialPort,
    keyboard: Mutex<KeyboardController>,
    power: Mutex<PowerControl>,
    events: Mutex<Events>,
    panic_notifier: Mutex<PanicNotifier>,
    trace: Trace,
    ending: Arc<Ending>,
}

/// What the legacy devices are connected to.
pub(crate) struct Wiring<'a> {
    pub vm: &'a Arc<VmFd>,
    pub memory: &'a Memory,
    pub ending: &'a Arc<Ending>,
    pub console: &'a Console,
    pub trace: &'a Trace,
}

impl LegacyDevices {
    /// Restoring `saved` raises interrupts, so KVM's own state must be in place first.
    pub fn attach(
        bus: &Bus,
        to: &Wiring,
        saved: Option<&schema::LegacyDevices>,
    ) -> Result<Arc<Self>> {
        let line = |pin| Line::Pin(to.vm.clone(), pin);
        generation::begin(to.memory, saved.is_some())?;
        let devices = Arc::new(Self {
            events: Events::new(line(events::IRQ), saved.map(|it| &it.generation)).into(),
            serial: SerialPort::new(line(serial::IRQ), to.console, saved.map(|it| &it.serial))?,
            keyboard: KeyboardController::new(line(i8042::IRQ)).into(),
            power: Mutex::default(),
            panic_notifier: Mutex::default(),
            trace: to.trace.clone(),
            ending: to.ending.clone(),
        });
        if let Some(saved) = saved {
            lock(&devices.keyboard).restore(&saved.keyboard);
            lock(&devices.power).enabled_events = saved.power.enabled_events;
            devices.raise(Event::NewGeneration);
        }
        for (id, ports) in PORTS {
            let (first, last) = ports.into_inner();
            let range = first.into()..u64::from(last) + 1;
            bus.insert(id, range, Arc::new(PortRange(first, devices.clone())))?;
        }
        Ok(devices)
    }

    /// For a guest that boots. One from a snapshot has booted already.
    pub fn explain_panics(&self, memory: &Arc<Memory>, needs: BootNeeds) {
        lock(&self.panic_notifier).boot = Some((memory.clone(), needs));
    }

    pub fn save(&self) -> schema::LegacyDevices {
        let enabled_events = lock(&self.power).enabled_events;
        schema::LegacyDevices {
            serial: self.serial.save(),
            keyboard: lock(&self.keyboard).save(),
            power: schema::Power { enabled_events },
            generation: lock(&self.events).save(),
        }
    }

    pub fn report(&self, metrics: &mut Metrics) {
        metrics.add("uart", self.serial.take_counts());
        metrics.add("i8042", lock(&self.keyboard).counters.take());
    }

    pub fn raise(&self, event: Event) {
        lock(&self.events).raise(event);
    }

    pub fn press_ctrl_alt_del(&self) -> Result<()> {
        lock(&self.keyboard).press_ctrl_alt_del()
    }
}

/// The devices, from one first port on.
struct PortRange(u16, Arc<LegacyDevices>);

impl PortRange {
    fn port(&self, offset: u64) -> u16 {
        self.0 + u16::try_from(offset).expect("it is among the ports")
    }
}

impl BusDevice for PortRange {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let (port, devices) = (self.port(offset), &self.1);
        match (port, data) {
            (serial::FIRST_PORT..=serial::LAST_PORT, data) => {
                data.fill_with(|| devices.serial.read(port))
            }
            (i8042::DATA_PORT | i8042::COMMAND_PORT, [byte]) => {
                *byte = lock(&devices.keyboard).read(port)
            }
            (i8042::DATA_PORT..=i8042::COMMAND_PORT, _) => {
                lock(&devices.keyboard).counters.missed_read_count.bump()
            }
            (power::STATUS_PORT..=power::CONTROL_PORT, data @ [_, _]) => {
                data.copy_from_slice(&lock(&devices.power).read(port).to_le_bytes())
            }
            (events::STATUS_PORT | events::ENABLE_PORT, [byte]) => {
                *byte = lock(&devices.events).read(port)
            }
            (pvpanic::PORT, [byte]) => *byte = pvpanic::EVENTS,
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let (port, devices, mut exit) = (self.port(offset), &self.1, None);
        match (port, data) {
            // A string instruction brings several bytes at once.
            (serial::FIRST_PORT..=serial::LAST_PORT, data) => data
                .iter()
                .for_each(|&byte| devices.serial.write(port, byte)),
            (i8042::DATA_PORT | i8042::COMMAND_PORT, &[byte]) => {
                exit = lock(&devices.keyboard).write(port, byte)
            }
            (i8042::DATA_PORT..=i8042::COMMAND_PORT, _) => {
                lock(&devices.keyboard).counters.missed_write_count.bump()
            }
            (power::STATUS_PORT..=power::CONTROL_PORT, &[low, high]) => {
                exit = lock(&devices.power).write(port, u16::from_le_bytes([low, high]))
            }
            (power::SLEEP_CONTROL_PORT, &[high]) => {
                exit =
                    lock(&devices.power).write(power::CONTROL_PORT, u16::from_le_bytes([0, high]))
            }
            (events::STATUS_PORT | events::ENABLE_PORT, &[value]) => {
                lock(&devices.events).write(port, value)
            }
            (MARKER_PORT, &[marker]) => devices.trace.marker(marker),
            (pvpanic::PORT, &[events]) => lock(&devices.panic_notifier).write(events),
            _ => {}
        }
        if let Some(exit) = exit {
            devices.ending.end(Ok(exit));
        }
    }
}
