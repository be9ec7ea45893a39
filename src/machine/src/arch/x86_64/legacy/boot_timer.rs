//! Firecracker's boot timer: the guest writes one byte, and the log says how long the boot took.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jumpjack_base::PhysAddr;
use jumpjack_error::Result;
use rustix::time::{ClockId, clock_gettime};

use crate::arch::memory_map::BOOT_TIMER;
use crate::bus::{Bus, BusDevice};
use crate::lock;
use crate::log_budget::LogBudget;

/// Where it was before Firecracker 1.13, and where the paper's init writes.
const FORMER_ADDRESS: PhysAddr = PhysAddr(0xd000_0000);
const BOOT_COMPLETE: u8 = 123;

pub(crate) struct BootTimer {
    started: Instant,
    cpu_time: Duration,
    log: Mutex<LogBudget>,
}

impl BootTimer {
    pub fn start() -> Self {
        Self {
            started: Instant::now(),
            cpu_time: cpu_time(),
            log: Mutex::default(),
        }
    }

    pub fn attach(self, bus: &Bus) -> Result<()> {
        let timer = Arc::new(self);
        let insert =
            |PhysAddr(address)| bus.insert("boot timer", address..address + 1, timer.clone());
        insert(BOOT_TIMER).and_then(|()| insert(FORMER_ADDRESS))
    }
}

impl BusDevice for BootTimer {
    fn read(&self, _: u64, _: &mut [u8]) {}

    fn write(&self, _: u64, data: &[u8]) {
        if data == [BOOT_COMPLETE] && lock(&self.log).allows() {
            let (wall, cpu) = (
                self.started.elapsed().as_micros(),
                (cpu_time() - self.cpu_time).as_micros(),
            );
            log::info!(
                "Guest-boot-time = {wall:>6} us {} ms, {cpu:>6} CPU us {} CPU ms",
                wall / 1000,
                cpu / 1000
            );
        }
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime)
        .try_into()
        .unwrap_or_default()
}
