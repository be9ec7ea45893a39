//! The virtio block device.

mod backend;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Instant;

pub use backend::{BlockBackend, FileBackend};
use serde::Deserialize;
use serde_json::{Value, json};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::buffers::Buffers;
use super::ring::{QUEUE_SIZE, Request, Ring};
use super::{Description, Device, NextTurn, Violation};
use crate::devices::LogBudget;
use crate::limiter::Limiter;
use crate::{Drive, RateLimit};

pub(crate) const GROUP: &str = "block";
const SECTOR: u64 = 512;
/// The header and the status take a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_SIZE: u32 = 256 << 10;
/// A request cannot be cut short, so this bounds how long a guest can hold up a pause.
const MAX_TRANSFER: u64 = QUEUE_SIZE as u64 * MAX_SEGMENT_SIZE as u64;

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        read_bytes, write_bytes, read_count, write_count, flush_count,
        invalid_reqs_count, execute_fails, rate_limiter_throttled_events, update_count,
    }
}

/// Whether a guest can make its writes durable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheMode {
    /// No flush is offered. Writes survive the monitor, but not a crash of the host.
    Unsafe,
    /// A flush returns once the data is on the host's disk.
    Writeback,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    priority: u32,
    sector: u64,
}

enum Failure {
    /// With the status that the driver gets.
    BadRequest(u32),
    Host(io::Error),
}

const WRONG: Failure = Failure::BadRequest(VIRTIO_BLK_S_IOERR);

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Host(error)
    }
}

pub(crate) struct Block {
    drive: Drive,
    limiter: Limiter,
    counters: Arc<Counters>,
    log: LogBudget,
}

impl Block {
    pub fn new(drive: Drive) -> Self {
        warn_of_spare_bytes(&drive);
        Self {
            limiter: Limiter::new(drive.limit),
            drive,
            counters: Arc::default(),
            log: LogBudget::default(),
        }
    }

    /// Swaps the storage between two requests. The old one gets the flush that the guest can no
    /// longer send it.
    pub fn replace_backend(
        &mut self,
        backend: Arc<dyn BlockBackend>,
    ) -> jumpjack_error::Result<()> {
        if backend.is_read_only() != self.drive.backend.is_read_only() {
            return Err(jumpjack_error::Error::new(
                "a drive cannot start or stop being read-only",
            ));
        }
        if let Err(error) = self.flush_if_durable() {
            log::error!(
                "drive {} may have lost writes to its former file: {error}",
                self.drive.id
            );
        }
        self.drive.backend = backend;
        self.counters.update_count.bump();
        warn_of_spare_bytes(&self.drive);
        Ok(())
    }

    pub fn update_limit(&mut self, limit: RateLimit) {
        self.limiter.update(limit);
    }

    pub fn flush_if_durable(&self) -> io::Result<()> {
        match self.drive.cache {
            CacheMode::Writeback if !self.drive.backend.is_read_only() => {
                self.drive.backend.flush()
            }
            _ => Ok(()),
        }
    }

    /// Returns how many bytes the driver was given, or nothing if the request must wait.
    fn serve(&mut self, mut request: Request, features: u64) -> Result<Option<usize>, Violation> {
        let mut header = Header::new_zeroed();
        request
            .from_driver
            .copy_to(header.as_mut_bytes())
            .ok_or(Violation("a request has no header"))?;
        let room = request.to_driver.len().checked_sub(1);
        let mut data = room
            .and_then(|room| request.to_driver.take(room))
            .ok_or(Violation("a request has no status byte"))?;
        if !self.limiter.admit(request.from_driver.len() + data.len()) {
            self.counters.rate_limiter_throttled_events.bump();
            return Ok(None);
        }
        let room = data.len();
        let status = match self.execute(&header, &mut request.from_driver, &mut data, features) {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Failure::BadRequest(status)) => {
                self.counters.invalid_reqs_count.bump();
                status
            }
            Err(Failure::Host(error)) => {
                self.counters.execute_fails.bump();
                if self.log.allows() {
                    log::error!(
                        "drive {} failed, and the guest gets an I/O error: {error}",
                        self.drive.id
                    );
                }
                VIRTIO_BLK_S_IOERR
            }
        };
        request.to_driver.copy_from(&status.to_le_bytes()[..1]);
        Ok(Some(room - data.len() + 1))
    }

    fn execute(
        &mut self,
        header: &Header,
        from_driver: &mut Buffers,
        to_driver: &mut Buffers,
        features: u64,
    ) -> Result<(), Failure> {
        let (backend, counters) = (&self.drive.backend, &self.counters);
        let length = from_driver.len() + to_driver.len();
        match header.kind {
            VIRTIO_BLK_T_IN if from_driver.is_empty() => {
                backend.read(position(header, to_driver, backend.size())?, to_driver)?;
                counters.read_count.bump();
                counters.read_bytes.add(length);
            }
            VIRTIO_BLK_T_OUT if to_driver.is_empty() && !backend.is_read_only() => {
                backend.write(position(header, from_driver, backend.size())?, from_driver)?;
                // A driver that declined the flush counts on every write being durable.
                if features & 1 << VIRTIO_BLK_F_FLUSH == 0 {
                    self.flush_if_durable()?;
                }
                counters.write_count.bump();
                counters.write_bytes.add(length);
            }
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => return Err(WRONG),
            VIRTIO_BLK_T_FLUSH if self.drive.cache == CacheMode::Writeback => {
                self.flush_if_durable()?;
                counters.flush_count.bump();
            }
            VIRTIO_BLK_T_GET_ID => {
                let mut id = self.drive.id.as_bytes().to_vec();
                id.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
                to_driver.copy_from(&id).ok_or(WRONG)?;
            }
            _ => return Err(Failure::BadRequest(VIRTIO_BLK_S_UNSUPP)),
        }
        Ok(())
    }
}

/// Where a transfer begins, if it is whole sectors, not too many, and inside the drive.
fn position(header: &Header, data: &Buffers, size: u64) -> Result<u64, Failure> {
    let length = data.len() as u64;
    let fits = |start: &u64| {
        length <= MAX_TRANSFER
            && length.is_multiple_of(SECTOR)
            && start.checked_add(length).is_some_and(|end| end <= size)
    };
    header.sector.checked_mul(SECTOR).filter(fits).ok_or(WRONG)
}

fn warn_of_spare_bytes(drive: &Drive) {
    let (spare, id) = (drive.backend.size() % SECTOR, &drive.id);
    if spare != 0 {
        log::warn!(
            "the guest will not see the last {spare} bytes of drive {id}, which are not a whole sector"
        );
    }
}

impl Device for Block {
    fn description(&self) -> Description {
        let read_only = u64::from(self.drive.backend.is_read_only()) << VIRTIO_BLK_F_RO;
        let flush = u64::from(self.drive.cache == CacheMode::Writeback) << VIRTIO_BLK_F_FLUSH;
        let counters = self.counters.clone();
        Description {
            group: GROUP,
            id: Some(self.drive.id.clone()),
            kind: VIRTIO_ID_BLOCK,
            features: 1 << VIRTIO_BLK_F_SIZE_MAX | 1 << VIRTIO_BLK_F_SEG_MAX | read_only | flush,
            queues: 1,
            host_events: None,
            take_counts: Box::new(move || counters.take()),
        }
    }

    fn config(&self) -> Vec<u8> {
        [
            (self.drive.backend.size() / SECTOR).as_bytes(),
            [MAX_SEGMENT_SIZE, MAX_SEGMENTS].as_bytes(),
        ]
        .concat()
    }

    fn process(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Violation> {
        let [ring] = rings else { return Ok(()) };
        let began = Instant::now();
        while let Some(request) = ring.next()? {
            let head = request.head;
            let Some(written) = self.serve(request, features)? else {
                ring.put_back();
                break;
            };
            ring.answer(head, written)?;
            ring.give_way_if_late(began);
        }
        Ok(())
    }

    fn next_turn(&mut self) -> NextTurn {
        NextTurn::at(self.limiter.retry())
    }

    fn save(&self) -> Value {
        json!(self.limiter.save())
    }

    fn restore(&mut self, saved: &Value) -> serde_json::Result<()> {
        Deserialize::deserialize(saved).map(|spent| self.limiter.restore(spent))
    }
}
