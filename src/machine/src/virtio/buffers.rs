//! Pieces of guest memory, used as one stream of bytes.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use smallvec::SmallVec;
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};

use crate::memory::Memory;

/// What the kernel takes in one vectored call.
pub(super) const MAX_PIECES: usize = 1024;

/// The guest's buffers for one request. Every transfer uses up the bytes that it covers.
///
/// The guest can change these bytes at any time, so they are only ever copied, never borrowed.
#[derive(Debug, Default)]
pub(crate) struct Buffers<'a> {
    /// Most requests have so few, and then allocate nothing.
    pieces: SmallVec<[VolatileSlice<'a>; 2]>,
    /// How many of them are used up.
    used: usize,
    length: usize,
}

impl<'a> Buffers<'a> {
    /// The buffers at what [`Buffers::guest_ranges`] has given.
    pub(super) fn at<'r>(
        memory: &'a Memory,
        ranges: impl ExactSizeIterator<Item = &'r (u64, usize)>,
    ) -> Self {
        let mut buffers = Self::default();
        buffers.pieces.reserve(ranges.len());
        for &(start, length) in ranges {
            let piece = memory.ram().get_slice(GuestAddress(start), length);
            buffers.push(piece.expect("it was checked"));
        }
        buffers
    }

    fn rest(&self) -> &[VolatileSlice<'a>] {
        &self.pieces[self.used..]
    }

    /// Splits off the first piece, or its first `most` bytes.
    fn next_piece(&mut self, most: usize) -> Option<VolatileSlice<'a>> {
        let piece = self.pieces.get_mut(self.used)?;
        let (taken, rest) = piece.split_at(piece.len().min(most)).ok()?;
        *piece = rest;
        self.used += usize::from(rest.is_empty());
        self.length -= taken.len();
        Some(taken)
    }

    pub(super) fn push(&mut self, piece: VolatileSlice<'a>) {
        self.length += piece.len();
        self.pieces.push(piece);
    }

    /// Adds the same memory as `other`, which keeps it too.
    pub(super) fn extend<'b: 'a>(&mut self, other: &Buffers<'b>) {
        other.rest().iter().for_each(|&piece| self.push(piece));
    }

    /// The guest's address and the length of each piece.
    pub(super) fn guest_ranges(&self, memory: &Memory) -> impl Iterator<Item = (u64, usize)> {
        let range = |piece: &VolatileSlice| {
            Some((
                memory.guest_address(piece.ptr_guard().as_ptr().addr())?,
                piece.len(),
            ))
        };
        self.rest().iter().filter_map(range)
    }

    /// The same bytes, for a request that outlasts its turn.
    pub(super) fn to_owned(&self, memory: &Arc<Memory>) -> OwnedBuffers {
        OwnedBuffers {
            ranges: self.guest_ranges(memory).collect(),
            memory: memory.clone(),
        }
    }

    /// Drops the first `length` bytes, or all if there are not so many.
    pub(super) fn skip(&mut self, mut length: usize) {
        while length > 0
            && let Some(piece) = self.next_piece(length)
        {
            length -= piece.len();
        }
    }

    /// The bytes that are left.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether no bytes are left.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Splits off the first `length` bytes, if there are so many.
    pub fn take(&mut self, length: usize) -> Option<Self> {
        let mut front = Self::default();
        self.length.checked_sub(length)?;
        while front.length < length {
            front.push(self.next_piece(length - front.length)?);
        }
        Some(front)
    }

    /// Fills `bytes` from the guest, if it has so many.
    pub fn copy_to(&mut self, bytes: &mut [u8]) -> Option<()> {
        self.copy(bytes.len(), |piece, done| {
            _ = piece.copy_to(&mut bytes[done..])
        })
    }

    /// A copy of the first bytes, which are not used up. Those past the end are 0.
    pub(super) fn peek<const N: usize>(&self) -> [u8; N] {
        let (mut bytes, mut done) = ([0; N], 0);
        for piece in self.rest() {
            done += piece.copy_to(&mut bytes[done..]);
            if done == N {
                break;
            }
        }
        bytes
    }

    /// Gives `bytes` to the guest, if it has room for them all.
    pub fn copy_from(&mut self, bytes: &[u8]) -> Option<()> {
        self.copy(bytes.len(), |piece, done| piece.copy_from(&bytes[done..]))
    }

    /// `copy_piece` is told how many bytes came before, and moves as many as both sides have.
    fn copy(
        &mut self,
        length: usize,
        mut copy_piece: impl FnMut(&VolatileSlice, usize),
    ) -> Option<()> {
        self.length.checked_sub(length)?;
        let mut done = 0;
        for piece in self.rest() {
            if done >= length {
                break;
            }
            copy_piece(piece, done);
            done += piece.len();
        }
        self.skip(length);
        Some(())
    }

    /// Reads from `file` into the guest once, at `position` or else at the file's own.
    pub fn read_from(&mut self, file: BorrowedFd, position: Option<u64>) -> io::Result<usize> {
        self.transfer(libc::preadv2, file, position)
    }

    /// Reads one message from `socket`, and uses up nothing. Gives no length if it was cut short.
    pub(super) fn read_message(&self, socket: BorrowedFd) -> io::Result<Option<usize>> {
        // Only a message that is too long reaches the spare byte.
        let (mut spare, mut padded) = ([0], Buffers::default());
        padded.pieces.reserve(self.rest().len() + 1);
        (self.rest().iter().take(MAX_PIECES - 1)).for_each(|&piece| padded.push(piece));
        padded.push(spare.as_mut_slice().into());
        let length = padded.read_from(socket, None)?;
        Ok((!padded.is_empty()).then_some(length))
    }

    /// Writes from the guest to `file` once, at `position` or else at the file's own.
    pub fn write_to(&mut self, file: BorrowedFd, position: Option<u64>) -> io::Result<usize> {
        self.transfer(libc::pwritev2, file, position)
    }

    /// For the kernel. They are valid for as long as the guest's memory is mapped.
    pub(super) fn vectors(&self) -> SmallVec<[libc::iovec; 4]> {
        let describe = |piece: &VolatileSlice| libc::iovec {
            iov_base: piece.ptr_guard_mut().as_ptr().cast(),
            iov_len: piece.len(),
        };
        self.rest().iter().take(MAX_PIECES).map(describe).collect()
    }

    fn transfer(
        &mut self,
        call: VectoredCall,
        file: BorrowedFd,
        position: Option<u64>,
    ) -> io::Result<usize> {
        let position = position
            .map_or(Ok(-1), i64::try_from)
            .map_err(io::Error::other)?;
        let vectors = self.vectors();
        let count = i32::try_from(vectors.len()).map_err(io::Error::other)?;
        loop {
            // SAFETY: each vector is a piece of guest memory, which stays mapped for 'a and which no
            // reference points into. The call is preadv2 or pwritev2, which touch nothing else.
            let result = unsafe { call(file.as_raw_fd(), vectors.as_ptr(), count, position, 0) };
            match usize::try_from(result).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                done => return done.inspect(|&length| self.skip(length)),
            }
        }
    }
}

/// Buffers that keep the guest's memory mapped by themselves.
pub(crate) struct OwnedBuffers {
    memory: Arc<Memory>,
    ranges: Vec<(u64, usize)>,
}

impl OwnedBuffers {
    pub fn len(&self) -> usize {
        self.ranges.iter().map(|(_, length)| length).sum()
    }

    pub fn borrow(&self) -> Buffers<'_> {
        Buffers::at(&self.memory, self.ranges.iter())
    }
}

type VectoredCall = unsafe extern "C" fn(i32, *const libc::iovec, i32, i64, i32) -> isize;
