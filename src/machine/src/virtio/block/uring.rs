//! A file on io_uring, which has many requests at a time.
//!
//! Seccomp does not see what a ring does. So each ring is restricted, for good, before it takes its
//! first request, and a confined monitor cannot make another.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use io_uring::opcode::{Fsync, Readv, Writev};
use io_uring::register::Restriction;
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, squeue};
use jumpjack_error::{Context, ErrorKind, Result};
use rustix::event::PollFlags;

use super::device::MAX_IN_FLIGHT;
use super::storage::{Completion, Engine, Operation, Tag};
use crate::lock;

const REGISTER_ENABLE_RINGS: u8 = 12;
/// How soon a submission is tried again if the kernel had no memory for it.
const BACK_OFF: Duration = Duration::from_millis(1);

/// An io_uring that can read, write and sync files that are open, and nothing else.
#[derive(Clone)]
pub struct IoRing(Arc<Shared>);

struct Shared {
    descriptor: i32,
    /// One drive at a time has the ring, so nobody waits for this.
    ring: Mutex<IoUring>,
}

impl IoRing {
    /// Fails on a host that has io_uring turned off.
    pub fn new() -> Result<Self> {
        let create = || {
            let entries = MAX_IN_FLIGHT.try_into().expect("it is small");
            let ring: IoUring = IoUring::builder().setup_r_disabled().build(entries)?;
            let mut allowed =
                Vec::from([Readv::CODE, Writev::CODE, Fsync::CODE].map(Restriction::sqe_op));
            // Linux 7 restricts registrations only if some kind is named, and this one fails from now on.
            allowed.push(Restriction::register_op(REGISTER_ENABLE_RINGS));
            ring.submitter().register_restrictions(&mut allowed)?;
            ring.submitter().register_enable_rings().map(|()| ring)
        };
        let ring = (create().context(|| "cannot create an io_uring").with_kind(ErrorKind::Unsupported))
            .help("use \"io_engine\": \"Sync\", or check kernel.io_uring_disabled and the limit on locked memory")?;
        Ok(Self(Arc::new(Shared {
            descriptor: ring.as_raw_fd(),
            ring: ring.into(),
        })))
    }

    /// Whether no drive has it.
    pub(crate) fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl AsFd for IoRing {
    /// Readable while there are completions.
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring keeps its descriptor open for as long as `self` is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.0.descriptor) }
    }
}

pub(super) struct UringEngine {
    ring: IoRing,
    file: Arc<File>,
    /// By their tags.
    in_flight: Vec<Option<InFlight>>,
    /// Those that have ended without the kernel.
    refused: Vec<Completion>,
    is_backed_up: bool,
    /// Linux reports lost writes to one sync only, so syncs go one at a time, and none succeeds after that.
    has_lost_writes: bool,
    syncing: Option<Tag>,
    waiting_syncs: Vec<Tag>,
}

struct InFlight {
    operation: Operation,
    /// The bytes that earlier, short transfers have moved.
    done: usize,
    /// The kernel may read them until the operation is complete.
    vectors: Vec<libc::iovec>,
}

// SAFETY: the vectors point into guest memory, which belongs to no thread.
unsafe impl Send for InFlight {}

impl UringEngine {
    pub fn new(ring: IoRing, file: Arc<File>) -> Self {
        Self {
            ring,
            file,
            in_flight: (0..MAX_IN_FLIGHT).map(|_| None).collect(),
            refused: Vec::new(),
            is_backed_up: false,
            has_lost_writes: false,
            syncing: None,
            waiting_syncs: Vec::new(),
        }
    }

    fn push(&self, tag: Tag, entry: squeue::Entry) {
        // SAFETY: the engine keeps the file, the vectors and the guest's memory until the completion,
        // and no reference points into that memory.
        let pushed = unsafe {
            lock(&self.ring.0.ring)
                .submission()
                .push(&entry.user_data(tag as u64))
        };
        pushed.expect("the ring has an entry for each tag");
    }

    /// Submits what is left of a read or a write.
    fn transfer(&mut self, tag: Tag, operation: Operation, done: usize) {
        let (Operation::Read { offset, buffers } | Operation::Write { offset, buffers }) =
            &operation
        else {
            return self
                .refused
                .push((tag, Err(io::ErrorKind::Unsupported.into())));
        };
        let mut rest = buffers.borrow();
        rest.skip(done);
        if rest.is_empty() {
            return self.refused.push((tag, Ok(())));
        }
        let (file, vectors, at) = (
            Fd(self.file.as_raw_fd()),
            // On the heap, so that they stay where the kernel is told.
            rest.vectors().into_vec(),
            offset + done as u64,
        );
        drop(rest);
        let count = vectors.len().try_into().expect("there are few");
        self.push(
            tag,
            match operation {
                Operation::Read { .. } => {
                    Readv::new(file, vectors.as_ptr(), count).offset(at).build()
                }
                _ => Writev::new(file, vectors.as_ptr(), count)
                    .offset(at)
                    .build(),
            },
        );
        self.in_flight[tag] = Some(InFlight {
            operation,
            done,
            vectors,
        });
    }

    fn sync_next(&mut self) {
        if self.has_lost_writes {
            let fail = |tag| (tag, Err(io::Error::other("an earlier flush failed")));
            self.refused.extend(self.waiting_syncs.drain(..).map(fail));
        } else if self.syncing.is_none() && !self.waiting_syncs.is_empty() {
            let tag = *self.syncing.insert(self.waiting_syncs.remove(0));
            self.push(
                tag,
                Fsync::new(Fd(self.file.as_raw_fd()))
                    .flags(FsyncFlags::DATASYNC)
                    .build(),
            );
        }
    }

    fn finish(&mut self, tag: Tag, result: i32, completions: &mut Vec<Completion>) {
        let result = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        let Some(InFlight {
            operation,
            done,
            vectors,
        }) = self.in_flight[tag].take()
        else {
            (self.syncing, self.has_lost_writes) = (None, result.is_err());
            completions.push((tag, result.map(drop)));
            return self.sync_next();
        };
        match result {
            Ok(0) => completions.push((tag, Err(io::ErrorKind::UnexpectedEof.into()))),
            Ok(length) if length == vectors.iter().map(|it| it.iov_len).sum::<usize>() => {
                completions.push((tag, Ok(())))
            }
            Ok(length) => self.transfer(tag, operation, done + length),
            Err(error) => completions.push((tag, Err(error))),
        }
    }
}

impl Engine for UringEngine {
    fn submit(&mut self, tag: Tag, operation: Operation) {
        if matches!(operation, Operation::Flush) {
            self.waiting_syncs.push(tag);
            self.sync_next();
        } else {
            self.transfer(tag, operation, 0);
        }
    }

    fn complete(&mut self, completions: &mut Vec<Completion>) {
        let mut ring = lock(&self.ring.0.ring);
        // What the kernel does not take stays in the submission queue.
        self.is_backed_up = !ring.submission().is_empty() && ring.submit().is_err();
        let results: Vec<_> = ring
            .completion()
            .map(|it| (it.user_data(), it.result()))
            .collect();
        drop(ring);
        for (tag, result) in results {
            self.finish(crate::to_usize(tag), result, completions);
        }
        completions.append(&mut self.refused);
    }

    fn deadline(&self) -> Option<Instant> {
        let has_work = !self.refused.is_empty() || !lock(&self.ring.0.ring).submission().is_empty();
        has_work.then(|| Instant::now() + BACK_OFF * u32::from(self.is_backed_up))
    }

    fn events(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        Some((self.ring.as_fd(), PollFlags::IN))
    }
}

#[cfg(test)]
mod tests {
    use io_uring::opcode::Nop;

    use super::*;

    #[test]
    fn a_ring_refuses_every_other_operation_and_cannot_be_widened() {
        let ring = IoRing::new().unwrap();
        let mut ring = lock(&ring.0.ring);
        // SAFETY: the operation refers to nothing.
        unsafe { ring.submission().push(&Nop::new().build()) }.unwrap();
        ring.submit_and_wait(1).unwrap();
        assert_eq!(ring.completion().next().unwrap().result(), -libc::EACCES);
        let widened =
            (ring.submitter()).register_restrictions(&mut [Restriction::sqe_op(Nop::CODE)]);
        assert_eq!(widened.unwrap_err().raw_os_error(), Some(libc::EACCES));
    }
}
