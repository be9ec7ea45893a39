//! The virtio-mem device, through which the guest plugs and unplugs blocks of hot-pluggable memory.

#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use jumpjack_base::{MIB, PhysAddr};
use jumpjack_error::{Error, Result};
use jumpjack_telemetry::Stopwatch;
use kvm_ioctls::VmFd;
use virtio_bindings::virtio_ids::VIRTIO_ID_MEM;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::ring::Ring;
use super::{CoreCount, CoreNames, Description, Device, NextTurn, Violation};
use crate::log_budget::LogBudget;
use crate::memory::Memory;
use crate::snapshot::schema::virtio as schema;
use crate::{MemoryHotplug, to_usize};

pub(crate) const GROUP: &str = "memory_hotplug";
const UNPLUGGED_INACCESSIBLE: u64 = 1 << 1;
// The types of requests.
const PLUG: u16 = 0;
const UNPLUG: u16 = 1;
const UNPLUG_ALL: u16 = 2;
const STATE: u16 = 3;
// The types of responses.
const ACK: u16 = 0;
const NACK: u16 = 1;
const ERROR: u16 = 3;
// What a range of blocks is.
const PLUGGED: u16 = 0;
const UNPLUGGED: u16 = 1;
const MIXED: u16 = 2;

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        plug_count, plug_bytes, plug_fails, unplug_count, unplug_bytes, unplug_fails, unplug_discard_fails,
        unplug_all_count, unplug_all_fails, state_count, state_fails,
    }
    timings { plug_agg, unplug_agg, unplug_all_agg, state_agg }
}

pub(crate) const CORE_NAMES: CoreNames = &[
    (CoreCount::FailedActivations, "activate_fails"),
    (CoreCount::Stops, "queue_event_fails"),
    (CoreCount::Batches(0), "queue_event_count"),
];

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct MemRequest {
    kind: u16,
    padding: [u16; 3],
    address: u64,
    blocks: u16,
    more_padding: [u16; 3],
}

pub(crate) struct MemDevice {
    start: PhysAddr,
    shape: MemoryHotplug,
    requested: u64,
    /// A bit for each block. It follows the memory's own table, from `connect` on.
    plugged: Vec<u64>,
    /// Absent only in tests.
    vm: Option<Arc<VmFd>>,
    has_more: bool,
    counters: Arc<Counters>,
    log: LogBudget,
}

impl MemDevice {
    pub fn new(start: PhysAddr, shape: MemoryHotplug) -> Self {
        Self {
            start,
            shape,
            requested: 0,
            plugged: vec![0; to_usize(shape.total / shape.block).div_ceil(64)],
            vm: None,
            has_more: false,
            counters: Arc::default(),
            log: LogBudget::default(),
        }
    }

    pub fn request_mib(&mut self, mib: u32) -> Result<()> {
        let (bytes, MemoryHotplug { total, block, .. }) = (u64::from(mib) * MIB, self.shape);
        if bytes > total || !bytes.is_multiple_of(block) {
            let help = format!("use a multiple of {} up to {}", block / MIB, total / MIB);
            return Err(Error::new(format!("requested_size_mib cannot be {mib}")).help(help));
        }
        self.requested = bytes;
        Ok(())
    }

    /// What the guest has, and what it is asked to have.
    pub fn sizes_mib(&self) -> [u64; 2] {
        [self.plugged_bytes() / MIB, self.requested / MIB]
    }

    fn plugged_bytes(&self) -> u64 {
        self.plugged
            .iter()
            .map(|word| u64::from(word.count_ones()))
            .sum::<u64>()
            * self.shape.block
    }

    fn all_blocks(&self) -> Range<usize> {
        0..to_usize(self.shape.total / self.shape.block)
    }

    fn is_plugged(&self, block: usize) -> bool {
        self.plugged[block / 64] >> (block % 64) & 1 != 0
    }

    /// The blocks that a request names, and what they are.
    fn blocks_of(&self, request: &MemRequest) -> Option<(Range<usize>, u16)> {
        let offset = request.address.checked_sub(self.start.0)?;
        let first = to_usize(offset / self.shape.block);
        let blocks = first..first + usize::from(request.blocks);
        if !offset.is_multiple_of(self.shape.block)
            || blocks.is_empty()
            || blocks.end > self.all_blocks().end
        {
            return None;
        }
        let state = match blocks.clone().filter(|&it| self.is_plugged(it)).count() {
            0 => UNPLUGGED,
            count if count == blocks.len() => PLUGGED,
            _ => MIXED,
        };
        Some((blocks, state))
    }

    fn change(&mut self, memory: &Memory, blocks: Range<usize>, plug: bool) -> u16 {
        let result = memory.set_plugged(self.vm.as_deref(), blocks.clone(), plug);
        if plug && result.is_err() {
            // The driver takes a refusal to mean that nothing has changed.
            let _ = memory.set_plugged(self.vm.as_deref(), blocks.clone(), false);
        }
        for block in blocks {
            self.plugged[block / 64] &= !(1 << (block % 64));
            self.plugged[block / 64] |= u64::from(memory.block_is_plugged(block)) << (block % 64);
        }
        let Err(error) = result else { return ACK };
        self.counters.unplug_discard_fails.add((!plug).into());
        if self.log.allows() {
            log::error!("the guest's memory cannot be changed as it asks: {error}");
        }
        ERROR
    }

    /// Returns the response's type, and the state that it reports.
    fn serve(&mut self, request: &MemRequest, memory: &Memory) -> Result<[u16; 2], Violation> {
        let (counters, stopwatch) = (self.counters.clone(), Stopwatch::start());
        let (count, fails, timing) = match request.kind {
            PLUG => (
                &counters.plug_count,
                &counters.plug_fails,
                &counters.plug_agg,
            ),
            UNPLUG => (
                &counters.unplug_count,
                &counters.unplug_fails,
                &counters.unplug_agg,
            ),
            UNPLUG_ALL => (
                &counters.unplug_all_count,
                &counters.unplug_all_fails,
                &counters.unplug_all_agg,
            ),
            STATE => (
                &counters.state_count,
                &counters.state_fails,
                &counters.state_agg,
            ),
            _ => return Err(Violation("a request has an unknown type")),
        };
        let (before, blocks) = (self.plugged_bytes(), self.blocks_of(request));
        let state = blocks.as_ref().map_or(0, |it| it.1);
        let response = match (request.kind, blocks) {
            (PLUG, Some((blocks, UNPLUGGED)))
                if before + blocks.len() as u64 * self.shape.block > self.requested =>
            {
                NACK
            }
            (PLUG, Some((blocks, UNPLUGGED))) => self.change(memory, blocks, true),
            (UNPLUG, Some((blocks, PLUGGED))) => self.change(memory, blocks, false),
            (UNPLUG_ALL, _) => self.change(memory, self.all_blocks(), false),
            (STATE, Some(_)) => ACK,
            _ => ERROR,
        };
        let after = self.plugged_bytes();
        counters
            .plug_bytes
            .add(to_usize(after.saturating_sub(before)));
        counters
            .unplug_bytes
            .add(to_usize(before.saturating_sub(after)));
        count.bump();
        fails.add((response != ACK).into());
        timing.record(stopwatch);
        Ok([response, state])
    }
}

impl Device for MemDevice {
    fn description(&self) -> Description {
        let counters = self.counters.clone();
        Description {
            group: GROUP,
            name: None,
            kind: VIRTIO_ID_MEM,
            features: UNPLUGGED_INACCESSIBLE,
            queues: 1,
            host_events: None,
            take_counts: Box::new(move || counters.take()),
            core_names: CORE_NAMES,
        }
    }

    fn connect(&mut self, vm: &Arc<VmFd>, memory: &Memory) -> Result<()> {
        self.vm = Some(vm.clone());
        (self.all_blocks().filter(|&it| self.is_plugged(it)))
            .try_for_each(|block| memory.set_plugged(Some(vm), block..block + 1, true))
    }

    fn config(&self) -> Vec<u8> {
        let (MemoryHotplug { total, block, .. }, node) = (self.shape, 0);
        [
            block,
            node,
            self.start.0,
            total,
            total,
            self.plugged_bytes(),
            self.requested,
        ]
        .as_bytes()
        .to_vec()
    }

    /// One request can take long, so a turn has no more.
    fn process(&mut self, rings: &mut [Ring], _features: u64) -> Result<(), Violation> {
        let [ring] = rings else { return Ok(()) };
        let Some(mut chain) = ring.next()? else {
            return Ok(());
        };
        let (mut request, mut response) = (MemRequest::new_zeroed(), [0_u16; 5]);
        (chain.from_driver.copy_to(request.as_mut_bytes()))
            .ok_or(Violation("a request is too short"))?;
        if chain.to_driver.len() < size_of_val(&response) {
            return Err(Violation("a request has no room for its response"));
        }
        [response[0], response[4]] = self.serve(&request, ring.memory())?;
        chain.to_driver.copy_from(response.as_bytes());
        self.has_more = true;
        ring.answer(chain.head, size_of_val(&response))
    }

    fn next_turn(&mut self) -> NextTurn {
        NextTurn::at(std::mem::take(&mut self.has_more).then(Instant::now))
    }

    fn save(&self) -> schema::Device {
        schema::Device::Memory(schema::Memory {
            requested_bytes: self.requested,
            plugged: self.plugged.clone(),
        })
    }

    fn restore(&mut self, saved: &schema::Device) -> Option<()> {
        let schema::Device::Memory(saved) = saved else {
            return None;
        };
        (saved.plugged.len() == self.plugged.len() && saved.requested_bytes <= self.shape.total)
            .then_some(())?;
        (self.requested, self.plugged) = (saved.requested_bytes, saved.plugged.clone());
        Some(())
    }
}
