//! The virtio-pmem device. The guest reads and writes its file as memory, and only flushes are requests.

mod file;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Instant;

pub use file::PmemFile;
use jumpjack_base::PhysAddr;
use jumpjack_error::{Error, Result};
use kvm_ioctls::VmFd;
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;
use zerocopy::IntoBytes;

use super::buffers::OwnedBuffers;
use super::core::VirtioDevice;
use super::ring::Ring;
use super::worker::{Turn, Worker};
use super::{CoreCount, CoreNames, Description, Device, NextTurn, Violation};
use crate::limiter::Limiter;
use crate::log_budget::LogBudget;
use crate::memory::Memory;
use crate::snapshot::schema::virtio as schema;
use crate::{Pmem, RateLimit, to_usize};

pub(crate) const GROUP: &str = "pmem";
const FLUSH: u32 = 0;
const FAILED: i32 = -1;

jumpjack_telemetry::counters! {
    pub(crate) struct Counters { rate_limiter_throttled_events, rate_limiter_event_count }
}

pub(crate) const CORE_NAMES: CoreNames = &[
    (CoreCount::FailedActivations, "activate_fails"),
    (CoreCount::BadConfigAccesses, "cfg_fails"),
    (CoreCount::Stops, "event_fails"),
    (CoreCount::Batches(0), "queue_event_count"),
];

pub(crate) struct PmemDevice {
    id: String,
    file: Arc<PmemFile>,
    /// Its address and its size, once it has them.
    place: Option<(PhysAddr, u64)>,
    limiter: Limiter,
    /// The head and the status of each request that the next sync answers.
    waiting: Vec<(u16, OwnedBuffers)>,
    /// From the worker to the next turn.
    synced: Option<io::Result<()>>,
    counters: Arc<Counters>,
    log: LogBudget,
}

impl PmemDevice {
    pub fn new(pmem: Pmem) -> Self {
        Self {
            id: pmem.id,
            file: pmem.file,
            place: None,
            limiter: Limiter::new(pmem.limit),
            waiting: Vec::new(),
            synced: None,
            counters: Arc::default(),
            log: LogBudget::default(),
        }
    }

    pub fn update_limit(&mut self, limit: RateLimit) {
        self.limiter.update(limit);
    }

    pub fn file(&self) -> Arc<PmemFile> {
        self.file.clone()
    }

    /// One sync serves all the flushes that are waiting, and the limiter charges for that one.
    fn take_requests(&mut self, ring: &mut Ring) -> Result<(), Violation> {
        while let Some(mut request) = ring.next()? {
            let mut kind = 0_u32;
            (request.from_driver.copy_to(kind.as_mut_bytes()))
                .ok_or(Violation("a request has no type"))?;
            let status = request.to_driver.take(size_of_val(&FAILED));
            let mut status = status.ok_or(Violation("a request has no room for its status"))?;
            let Counters {
                rate_limiter_throttled_events: throttled,
                rate_limiter_event_count: released,
            } = &*self.counters;
            if kind != FLUSH {
                status.copy_from(FAILED.as_bytes());
                ring.answer(request.head, size_of_val(&FAILED))?;
            } else if !self.waiting.is_empty()
                || self
                    .limiter
                    .admit_counting(to_usize(self.file.size()), throttled, released)
            {
                self.waiting
                    .push((request.head, status.to_owned(ring.memory())));
            } else {
                ring.put_back();
                break;
            }
        }
        Ok(())
    }

    fn answer(&mut self, ring: &mut Ring, synced: io::Result<()>) -> Result<(), Violation> {
        if let Err(error) = &synced
            && self.log.allows()
        {
            log::error!(
                "pmem {} failed to flush, and the guest gets an I/O error: {error}",
                self.id
            );
        }
        let code = synced.map_or(FAILED, |()| 0);
        for (head, status) in std::mem::take(&mut self.waiting) {
            status.borrow().copy_from(code.as_bytes());
            ring.answer(head, size_of_val(&code))?;
        }
        Ok(())
    }
}

impl Device for PmemDevice {
    fn description(&self) -> Description {
        let counters = self.counters.clone();
        Description {
            group: GROUP,
            name: Some(self.id.clone()),
            kind: VIRTIO_ID_PMEM,
            features: 0,
            queues: 1,
            host_events: None,
            take_counts: Box::new(move || counters.take()),
            core_names: CORE_NAMES,
        }
    }

    fn connect(&mut self, vm: &Arc<VmFd>, memory: &Memory) -> Result<()> {
        let size = self.file.size();
        if let Some((_, had)) = self.place.filter(|it| it.1 != size) {
            let cause = format!(
                "its file has {} MiB, and had {} MiB at the snapshot",
                size >> 20,
                had >> 20
            );
            return Err(Error::new(cause).help("give it a copy that was made at the snapshot"));
        }
        let start = memory.open_window(vm, self.place.map(|it| it.0), &self.file.view()?)?;
        self.place = Some((start, size));
        Ok(())
    }

    fn disconnect(&mut self, vm: &VmFd, memory: &Memory) -> Result<()> {
        (self.place).map_or(Ok(()), |(start, _)| memory.close_window(vm, start))?;
        self.place = None;
        Ok(())
    }

    fn config(&self) -> Vec<u8> {
        (self.place)
            .map_or([0; 2], |(start, size)| [start.0, size])
            .as_bytes()
            .to_vec()
    }

    fn process(&mut self, rings: &mut [Ring], _features: u64) -> Result<(), Violation> {
        match (rings, self.synced.take()) {
            ([ring], Some(synced)) => self.answer(ring, synced),
            ([ring], None) => self.take_requests(ring),
            _ => {
                self.reset();
                Ok(())
            }
        }
    }

    fn next_turn(&mut self) -> NextTurn {
        NextTurn::at(self.limiter.retry())
    }

    fn reset(&mut self) {
        self.waiting.clear();
    }

    fn save(&self) -> schema::Device {
        let (start, size) = self.place.unwrap_or((PhysAddr(0), 0));
        schema::Device::Pmem(schema::Pmem {
            start: start.0,
            size,
            limiter: self.limiter.save(),
        })
    }

    fn restore(&mut self, saved: &schema::Device) -> Option<()> {
        let schema::Device::Pmem(saved) = saved else {
            return None;
        };
        self.place = Some((PhysAddr(saved.start), saved.size));
        self.limiter.restore(&saved.limiter);
        Some(())
    }
}

/// Syncs between two turns of the device, so that nothing else waits for the disk.
pub(super) struct PmemWorker;

impl Worker for PmemWorker {
    fn take_turn(&mut self, device: &VirtioDevice, turn: Turn) -> NextTurn {
        if !turn.may_take_requests {
            return NextTurn::default();
        }
        let next = device.take_turn(false);
        let Some(file) =
            device.with(|it: &mut PmemDevice| (!it.waiting.is_empty()).then(|| it.file()))
        else {
            return next;
        };
        let synced = file.sync();
        device.with(|it: &mut PmemDevice| it.synced = Some(synced));
        device.take_turn(false);
        // That turn only answered, and more requests may have come during the sync.
        NextTurn::at(Some(Instant::now()))
    }
}
