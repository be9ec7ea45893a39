//! The virtio block device.

mod backend;
#[cfg(test)]
mod tests;

use std::io;

pub use backend::{BlockBackend, FileBackend};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::buffers::Buffers;
use super::ring::{QUEUE_SIZE, Request, Ring};
use super::{Description, Device, Violation};
use crate::Drive;
use crate::devices::LogBudget;

const SECTOR: u64 = 512;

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
    Unsupported,
    BadRequest,
    Host(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Host(error)
    }
}

pub(crate) struct Block {
    drive: Drive,
    log: LogBudget,
}

impl Block {
    pub fn new(drive: Drive) -> Self {
        let spare = drive.backend.size() % SECTOR;
        if spare != 0 {
            log::warn!(
                "the guest will not see the last {spare} bytes of drive {}, which are not a whole sector",
                drive.id
            );
        }
        Self {
            drive,
            log: LogBudget::default(),
        }
    }

    /// Returns how many bytes the driver was given.
    fn serve(&mut self, mut request: Request, features: u64) -> Result<usize, Violation> {
        let mut header = Header::new_zeroed();
        request
            .from_driver
            .copy_to(header.as_mut_bytes())
            .ok_or(Violation("a request has no header"))?;
        let room = request.to_driver.len().checked_sub(1);
        let mut data = room
            .and_then(|room| request.to_driver.take(room))
            .ok_or(Violation("a request has no status byte"))?;
        let room = data.len();
        let status = match self.execute(&header, &mut request.from_driver, &mut data, features) {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Failure::Unsupported) => VIRTIO_BLK_S_UNSUPP,
            Err(Failure::BadRequest) => VIRTIO_BLK_S_IOERR,
            Err(Failure::Host(error)) => {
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
        Ok(room - data.len() + 1)
    }

    fn execute(
        &mut self,
        header: &Header,
        from_driver: &mut Buffers,
        to_driver: &mut Buffers,
        features: u64,
    ) -> Result<(), Failure> {
        let (backend, is_durable) = (
            &mut self.drive.backend,
            self.drive.cache == CacheMode::Writeback,
        );
        match header.kind {
            VIRTIO_BLK_T_IN if from_driver.is_empty() => {
                backend.read(position(header, to_driver, backend.size())?, to_driver)?
            }
            VIRTIO_BLK_T_OUT if to_driver.is_empty() && !backend.is_read_only() => {
                backend.write(position(header, from_driver, backend.size())?, from_driver)?;
                // A driver that declined the flush counts on every write being durable.
                if is_durable && features & 1 << VIRTIO_BLK_F_FLUSH == 0 {
                    backend.flush()?;
                }
            }
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => return Err(Failure::BadRequest),
            VIRTIO_BLK_T_FLUSH if is_durable => backend.flush()?,
            VIRTIO_BLK_T_GET_ID => {
                let mut id = self.drive.id.as_bytes().to_vec();
                id.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
                to_driver.copy_from(&id).ok_or(Failure::BadRequest)?;
            }
            _ => return Err(Failure::Unsupported),
        }
        Ok(())
    }
}

/// Where a transfer begins, if it is whole sectors and inside the drive.
fn position(header: &Header, data: &Buffers, size: u64) -> Result<u64, Failure> {
    let length = data.len() as u64;
    let fits = |start: &u64| {
        length.is_multiple_of(SECTOR) && start.checked_add(length).is_some_and(|end| end <= size)
    };
    header
        .sector
        .checked_mul(SECTOR)
        .filter(fits)
        .ok_or(Failure::BadRequest)
}

impl Device for Block {
    fn description(&self) -> Description {
        let read_only = u64::from(self.drive.backend.is_read_only()) << VIRTIO_BLK_F_RO;
        let flush = u64::from(self.drive.cache == CacheMode::Writeback) << VIRTIO_BLK_F_FLUSH;
        Description {
            name: format!("drive {}", self.drive.id.escape_default()),
            kind: VIRTIO_ID_BLOCK,
            features: 1 << VIRTIO_BLK_F_SEG_MAX | read_only | flush,
            queues: 1,
            host_events: None,
        }
    }

    fn config(&self) -> Vec<u8> {
        // The header and the status take a descriptor each.
        let (no_size_limit, segments) = (0, u32::from(QUEUE_SIZE) - 2);
        [
            (self.drive.backend.size() / SECTOR).as_bytes(),
            [no_size_limit, segments].as_bytes(),
        ]
        .concat()
    }

    fn process(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Violation> {
        let [ring] = rings else { return Ok(()) };
        while let Some(request) = ring.next()? {
            let head = request.head;
            ring.answer(head, self.serve(request, features)?)?;
        }
        Ok(())
    }
}
