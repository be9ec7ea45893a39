//! Checking a driver's request, and turning it into an operation on the storage.

use virtio_bindings::virtio_blk::*;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::storage::Operation;
use crate::virtio::buffers::Buffers;
use crate::virtio::ring::{QUEUE_SIZE, Request, Ring, Violation};
use crate::{CacheMode, Drive};

pub(super) const SECTOR: u64 = 512;
/// The header and the status take a descriptor each.
pub(super) const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
pub(super) const MAX_SEGMENT_SIZE: u32 = 256 << 10;
/// A request cannot be cut short, so this bounds how long a guest can hold up a pause.
const MAX_TRANSFER: u64 = QUEUE_SIZE as u64 * MAX_SEGMENT_SIZE as u64;
/// 1 GiB.
pub(super) const MAX_DISCARD_SECTORS: u32 = 1 << 21;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    priority: u32,
    sector: u64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct DiscardRange {
    sector: u64,
    sectors: u32,
    flags: u32,
}

pub(super) struct BlockRequest<'a> {
    header: Header,
    from_driver: Buffers<'a>,
    to_driver: Buffers<'a>,
    pub head: u16,
    /// The guest's address of the status byte.
    pub status: u64,
}

pub(super) enum Action {
    Submit(Operation),
    /// It is done, and the driver has been given this many bytes.
    Answer(usize),
    /// It is wrong, and gets this status.
    Refuse(u32),
}

impl<'a> BlockRequest<'a> {
    pub fn parse(request: Request<'a>, ring: &Ring) -> Result<Self, Violation> {
        let Request {
            head,
            mut from_driver,
            to_driver: mut last,
        } = request;
        let mut header = Header::new_zeroed();
        (from_driver.copy_to(header.as_mut_bytes())).ok_or(Violation("a request has no header"))?;
        let to_driver = (last.len().checked_sub(1)).and_then(|room| last.take(room));
        let status = last.guest_ranges(ring.memory()).next();
        let (to_driver, (status, _)) =
            (to_driver.zip(status)).ok_or(Violation("a request has no status byte"))?;
        Ok(Self {
            header,
            from_driver,
            to_driver,
            head,
            status,
        })
    }

    /// The bytes of its data.
    pub fn len(&self) -> usize {
        self.from_driver.len() + self.to_driver.len()
    }

    pub fn action(self, drive: &Drive, ring: &Ring) -> Action {
        (self.check(drive, ring)).unwrap_or(Action::Refuse(VIRTIO_BLK_S_IOERR))
    }

    fn check(mut self, drive: &Drive, ring: &Ring) -> Option<Action> {
        let (storage, length) = (&drive.storage, self.len() as u64);
        let inside = |sector: u64, length: u64| {
            let offset = sector.checked_mul(SECTOR)?;
            (offset.checked_add(length)? <= storage.size).then_some(offset)
        };
        let transfer = |data: &Buffers| {
            let is_sound = data.len() as u64 == length
                && length <= MAX_TRANSFER
                && length.is_multiple_of(SECTOR);
            let offset = inside(self.header.sector, length).filter(|_| is_sound)?;
            Some((offset, data.to_owned(ring.memory())))
        };
        Some(Action::Submit(match self.header.kind {
            VIRTIO_BLK_T_IN => {
                let (offset, buffers) = transfer(&self.to_driver)?;
                Operation::Read { offset, buffers }
            }
            VIRTIO_BLK_T_OUT if storage.is_read_only => return None,
            VIRTIO_BLK_T_OUT => {
                let (offset, buffers) = transfer(&self.from_driver)?;
                Operation::Write { offset, buffers }
            }
            VIRTIO_BLK_T_FLUSH if drive.cache == CacheMode::Writeback => Operation::Flush,
            VIRTIO_BLK_T_DISCARD if storage.can_discard => {
                let mut range = DiscardRange::new_zeroed();
                self.from_driver.copy_to(range.as_mut_bytes())?;
                if range.flags != 0 || !self.from_driver.is_empty() {
                    return Some(Action::Refuse(VIRTIO_BLK_S_UNSUPP));
                }
                let length = (range.sectors <= MAX_DISCARD_SECTORS)
                    .then(|| range.sectors << SECTOR.ilog2())?;
                let offset = inside(range.sector, length.into())?;
                Operation::Discard { offset, length }
            }
            VIRTIO_BLK_T_GET_ID => {
                let mut id = drive.id.as_bytes().to_vec();
                id.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
                return self
                    .to_driver
                    .copy_from(&id)
                    .map(|()| Action::Answer(id.len()));
            }
            _ => return Some(Action::Refuse(VIRTIO_BLK_S_UNSUPP)),
        }))
    }
}
