//! Firecracker's boot timer: the guest writes one byte, and the log says how long the boot took.

use std::time::{Duration, Instant};

use jumpjack_base::PhysAddr;
use rustix::time::{ClockId, clock_gettime};

use super::LogBudget;
use crate::memory_map::BOOT_TIMER;

/// Where it was before Firecracker 1.13, and where the paper's init writes.
const FORMER_ADDRESS: PhysAddr = PhysAddr(0xd000_0000);
const BOOT_COMPLETE: u8 = 123;

pub(crate) struct BootTimer {
    started: Instant,
    cpu_time: Duration,
    log: LogBudget,
}

impl BootTimer {
    pub fn start() -> Self {
        Self {
            started: Instant::now(),
            cpu_time: cpu_time(),
            log: LogBudget::default(),
        }
    }

    pub fn write(&mut self, address: PhysAddr, data: &[u8]) {
        if matches!(address, BOOT_TIMER | FORMER_ADDRESS)
            && data == [BOOT_COMPLETE]
            && self.log.allows()
        {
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
