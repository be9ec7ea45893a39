//! The part of a drive that is under the device's lock: its queue, and the requests in flight.

use std::io;
use std::sync::{Arc, Weak};

use jumpjack_nbd::Token;
use jumpjack_telemetry::Stopwatch;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use super::request::{
    Action, BlockRequest, MAX_DISCARD_SECTORS, MAX_SEGMENT_SIZE, MAX_SEGMENTS, SECTOR,
};
use super::storage::{Completion, NewEngine, Operation, Storage, Tag};
use crate::limiter::Limiter;
use crate::log_budget::LogBudget;
use crate::snapshot::schema::virtio as schema;
use crate::virtio::ring::{Ring, Violation};
use crate::virtio::{CoreCount, CoreNames, Description, Device, NextTurn};
use crate::{CacheMode, Drive, RateLimit};

pub(crate) const GROUP: &str = "block";
/// A pause waits for the requests in flight, so no more are taken once either limit is reached.
pub(super) const MAX_IN_FLIGHT: usize = 32;
const MAX_BYTES_IN_FLIGHT: usize = 16 << 20;
/// Where the limits on discards begin in the configuration space.
const DISCARD_CONFIG: usize = 36;

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        read_bytes, write_bytes, read_count, write_count, flush_count,
        invalid_reqs_count, execute_fails, update_count, update_fails,
        rate_limiter_throttled_events, rate_limiter_event_count, io_engine_throttled_events,
    }
    timings { read_agg, write_agg }
}

pub(crate) const CORE_NAMES: CoreNames = &[
    (CoreCount::FailedActivations, "activate_fails"),
    (CoreCount::BadConfigAccesses, "cfg_fails"),
    (CoreCount::Stops, "event_fails"),
    (CoreCount::EmptyWakeups, "no_avail_buffer"),
    (CoreCount::Batches(0), "queue_event_count"),
    (CoreCount::Backlog(0), "remaining_reqs_count"),
];

pub(crate) struct Block {
    drive: Drive,
    limiter: Limiter,
    /// By their tags.
    in_flight: Vec<Option<InFlight>>,
    pub(super) handover: Handover,
    pub(super) drain: Drain,
    /// A drain ends when the main thread drops this, which it can do without the device's lock.
    pub(super) drainer: Weak<()>,
    counters: Arc<Counters>,
    log: LogBudget,
}

/// What passes between the device and its worker.
#[derive(Default)]
pub(super) struct Handover {
    pub may_take_requests: bool,
    pub completions: Vec<Completion>,
    pub submissions: Vec<(Tag, Operation)>,
    /// For new storage. Nothing is in flight on the former one.
    pub new_engine: Option<NewEngine>,
    /// Before the submissions.
    pub renews_lease: bool,
}

/// The main thread's wish to have the storage idle and flushed. No request is taken until it is `Off`.
pub(super) enum Drain {
    Off,
    Wanted,
    Flushing,
    Done(io::Result<()>),
}

struct InFlight {
    issuer: Issuer,
    kind: Kind,
    length: usize,
    stopwatch: Stopwatch,
}

#[derive(Clone, Copy, PartialEq)]
enum Issuer {
    /// With the head of its chain, and the address of its status byte.
    Driver(u16, u64),
    /// A driver that has since been reset, and gets no answer.
    FormerDriver,
    Drain,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Read,
    Write,
    /// A driver that has declined the flush feature counts on every write being durable.
    WriteThenFlush,
    Flush,
    /// A drain's second flush, under a new lease, whose version names what the first has left.
    Renewal,
    Discard,
}

impl Block {
    pub fn new(drive: Drive) -> Self {
        let mut block = Self {
            limiter: Limiter::new(drive.limit),
            drive,
            in_flight: Vec::new(),
            handover: Handover::default(),
            drain: Drain::Off,
            drainer: Weak::new(),
            counters: Arc::default(),
            log: LogBudget::default(),
        };
        block.start_engine();
        block
    }

    pub fn is_remote(&self) -> bool {
        self.drive.storage.socket().is_some()
    }

    /// That of a volume's contents, as of the last drain or connection.
    pub fn version(&self) -> Option<Token> {
        (self.drive.storage.lease.as_deref()).map(|it| crate::lock(it).version)
    }

    pub fn has_ring(&self) -> bool {
        self.drive.ring.is_some()
    }

    pub fn update_limit(&mut self, limit: RateLimit) {
        self.limiter.update(limit);
    }

    /// The drive must be drained.
    pub(super) fn set_storage(&mut self, storage: Storage) {
        self.drive.storage = storage;
        self.counters.update_count.bump();
        self.start_engine();
    }

    fn start_engine(&mut self) {
        self.handover.new_engine = Some(super::engine_for(&self.drive));
        let (spare, id) = (self.drive.storage.size % SECTOR, &self.drive.id);
        if spare != 0 {
            log::warn!(
                "the guest will not see the last {spare} bytes of drive {id}, which are not a whole sector"
            );
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_flight.iter().all(Option::is_none)
    }

    fn honours_flushes(&self) -> bool {
        self.drive.cache == CacheMode::Writeback && !self.drive.storage.is_read_only
    }

    fn submit(&mut self, request: InFlight, operation: Operation) {
        let tag = self
            .in_flight
            .iter()
            .position(Option::is_none)
            .unwrap_or_else(|| {
                self.in_flight.push(None);
                self.in_flight.len() - 1
            });
        self.in_flight[tag] = Some(request);
        self.handover.submissions.push((tag, operation));
    }

    fn has_room(&self) -> bool {
        let requests = || self.in_flight.iter().flatten();
        requests().count() < MAX_IN_FLIGHT
            && requests().map(|it| it.length).sum::<usize>() < MAX_BYTES_IN_FLIGHT
    }

    fn take_requests(&mut self, ring: &mut Ring, features: u64) -> Result<(), Violation> {
        while self.has_room()
            && let Some(request) = ring.next()?
        {
            let request = BlockRequest::parse(request, ring)?;
            let (head, status, length) = (request.head, request.status, request.len());
            let throttled = &self.counters.rate_limiter_throttled_events;
            let released = &self.counters.rate_limiter_event_count;
            if !self.limiter.admit_counting(length, throttled, released) {
                ring.put_back();
                break;
            }
            match request.action(&self.drive, ring) {
                Action::Submit(Operation::Flush) if !self.honours_flushes() => {
                    self.counters.flush_count.bump();
                    answer(ring, head, status, Ok(0))?;
                }
                Action::Submit(operation) => {
                    let is_write_through =
                        self.honours_flushes() && features & 1 << VIRTIO_BLK_F_FLUSH == 0;
                    let kind = match operation {
                        Operation::Read { .. } => Kind::Read,
                        Operation::Write { .. } if is_write_through => Kind::WriteThenFlush,
                        Operation::Write { .. } => Kind::Write,
                        Operation::Flush => Kind::Flush,
                        Operation::Discard { .. } => Kind::Discard,
                    };
                    let issuer = Issuer::Driver(head, status);
                    self.submit(
                        InFlight {
                            issuer,
                            kind,
                            length,
                            stopwatch: Stopwatch::start(),
                        },
                        operation,
                    );
                }
                Action::Answer(written) => answer(ring, head, status, Ok(written))?,
                Action::Refuse(code) => {
                    self.counters.invalid_reqs_count.bump();
                    answer(ring, head, status, Err(code))?;
                }
            }
        }
        if ring.waiting() > 0 && !self.has_room() {
            self.counters.io_engine_throttled_events.bump();
        }
        Ok(())
    }

    fn complete(
        &mut self,
        (tag, result): Completion,
        ring: Option<&mut Ring>,
    ) -> Result<(), Violation> {
        let request = self.in_flight[tag]
            .take()
            .expect("an operation is completed once");
        let InFlight {
            issuer,
            kind,
            length,
            stopwatch,
        } = request;
        if issuer == Issuer::Drain {
            // The main thread may have given up on it.
            if !matches!(self.drain, Drain::Flushing) {
                return Ok(());
            }
            // If the first flush has failed, so does the second, and it knows whether the lease has lapsed.
            if kind == Kind::Flush && self.version().is_some() {
                let kind = Kind::Renewal;
                self.handover.renews_lease = true;
                self.submit(InFlight { kind, ..request }, Operation::Flush);
            } else {
                self.drain = Drain::Done(result);
            }
            return Ok(());
        }
        if kind == Kind::WriteThenFlush && result.is_ok() {
            self.submit(
                InFlight {
                    kind: Kind::Write,
                    ..request
                },
                Operation::Flush,
            );
            return Ok(());
        }
        let outcome = match result {
            Ok(()) => Ok(self.count(kind, length, stopwatch)),
            Err(error) => {
                self.counters.execute_fails.bump();
                if self.log.allows() {
                    let id = &self.drive.id;
                    log::error!("drive {id} failed, and the guest gets an I/O error: {error}");
                }
                Err(VIRTIO_BLK_S_IOERR)
            }
        };
        match (issuer, ring) {
            (Issuer::Driver(head, status), Some(ring)) => answer(ring, head, status, outcome),
            _ => Ok(()),
        }
    }

    /// Counts a success, and returns how many bytes it has given the driver.
    fn count(&self, kind: Kind, length: usize, stopwatch: Stopwatch) -> usize {
        match kind {
            Kind::Read => {
                self.counters.read_count.bump();
                self.counters.read_bytes.add(length);
                self.counters.read_agg.record(stopwatch);
                return length;
            }
            Kind::Write | Kind::WriteThenFlush => {
                self.counters.write_count.bump();
                self.counters.write_bytes.add(length);
                self.counters.write_agg.record(stopwatch);
            }
            Kind::Flush => self.counters.flush_count.bump(),
            Kind::Renewal | Kind::Discard => {}
        }
        0
    }

    fn advance_drain(&mut self) {
        if self.drainer.strong_count() == 0 {
            self.drain = Drain::Off;
        }
        if !matches!(self.drain, Drain::Wanted) || !self.is_idle() {
            return;
        }
        // A clone cannot send writes again that a server has lost, so those are flushed in any mode.
        let writes_to_server = self.is_remote() && !self.drive.storage.is_read_only;
        if self.honours_flushes() || writes_to_server || self.version().is_some() {
            let (issuer, kind) = (Issuer::Drain, Kind::Flush);
            self.submit(
                InFlight {
                    issuer,
                    kind,
                    length: 0,
                    stopwatch: Stopwatch::default(),
                },
                Operation::Flush,
            );
            self.drain = Drain::Flushing;
        } else {
            self.drain = Drain::Done(Ok(()));
        }
    }
}

/// `outcome` is the bytes of data that the driver was given, or the status of a failure.
fn answer(
    ring: &mut Ring,
    head: u16,
    status: u64,
    outcome: Result<usize, u32>,
) -> Result<(), Violation> {
    let code = outcome.err().unwrap_or(VIRTIO_BLK_S_OK).to_le_bytes()[0];
    (ring.memory().ram().write_obj(code, GuestAddress(status))).expect("it was checked");
    ring.answer(head, outcome.unwrap_or(0) + 1)
}

impl Device for Block {
    fn description(&self) -> Description {
        let (storage, counters) = (&self.drive.storage, self.counters.clone());
        Description {
            group: GROUP,
            name: Some(self.drive.id.clone()),
            kind: VIRTIO_ID_BLOCK,
            features: 1 << VIRTIO_BLK_F_SIZE_MAX
                | 1 << VIRTIO_BLK_F_SEG_MAX
                | u64::from(storage.is_read_only) << VIRTIO_BLK_F_RO
                | u64::from(storage.can_discard) << VIRTIO_BLK_F_DISCARD
                | u64::from(self.drive.cache == CacheMode::Writeback) << VIRTIO_BLK_F_FLUSH,
            queues: 1,
            host_events: None,
            take_counts: Box::new(move || counters.take()),
            core_names: CORE_NAMES,
        }
    }

    fn config(&self) -> Vec<u8> {
        let sectors = self.drive.storage.size / SECTOR;
        let mut config = [
            sectors.as_bytes(),
            [MAX_SEGMENT_SIZE, MAX_SEGMENTS].as_bytes(),
        ]
        .concat();
        if self.drive.storage.can_discard {
            let (ranges, alignment) = (1, 1);
            config.resize(DISCARD_CONFIG, 0);
            config.extend([MAX_DISCARD_SECTORS, ranges, alignment].as_bytes());
        }
        config
    }

    fn process(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Violation> {
        let mut result = Ok(());
        for completion in std::mem::take(&mut self.handover.completions) {
            result = result.and(self.complete(completion, rings.first_mut()));
        }
        self.advance_drain();
        match (rings, &self.drain) {
            ([ring], Drain::Off) if self.handover.may_take_requests && result.is_ok() => {
                self.take_requests(ring, features)
            }
            _ => result,
        }
    }

    fn next_turn(&mut self) -> NextTurn {
        NextTurn::at(self.limiter.retry())
    }

    fn reset(&mut self) {
        for request in self.in_flight.iter_mut().flatten() {
            if request.issuer != Issuer::Drain {
                request.issuer = Issuer::FormerDriver;
            }
        }
    }

    fn is_resetting(&self) -> bool {
        (self.in_flight.iter().flatten()).any(|it| it.issuer == Issuer::FormerDriver)
    }

    fn save(&self) -> schema::Device {
        let limiter = self.limiter.save();
        match self.version() {
            Some(version) => schema::Device::Volume(schema::Volume { limiter, version }),
            None => schema::Device::Block(limiter),
        }
    }

    fn restore(&mut self, saved: &schema::Device) -> Option<()> {
        let limiter = match (saved, self.version()) {
            (schema::Device::Block(limiter), None) => limiter,
            (schema::Device::Volume(volume), _) => &volume.limiter,
            _ => return None,
        };
        self.limiter.restore(limiter);
        Some(())
    }
}
