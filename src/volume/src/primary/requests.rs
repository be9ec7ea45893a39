//! Reads, writes and leases.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use jumpjack_base::lock;
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_nbd::Lease;
use jumpjack_nbd::server::Disk;

use super::{Primary, Shared, State};
use crate::cipher::random;
use crate::format::PAGE;
use crate::pages::{Fault, load_whole};
use crate::status;

impl Primary {
    pub(crate) fn read_at(&self, bytes: &mut [u8], offset: u64) -> Result<()> {
        let (blocks, within) = span(offset, bytes.len());
        if within != (0..blocks.len() * PAGE) {
            let mut whole = vec![0; blocks.len() * PAGE];
            self.read_at(&mut whole, offset - within.start as u64)?;
            bytes.copy_from_slice(&whole[within]);
            return Ok(());
        }
        let shared = &self.shared;
        shared.requests.fetch_add(1, SeqCst);
        let (found, copy, cipher) = shared.with_state(|State { tree, pages, .. }| {
            Ok((
                tree.find(pages, blocks.clone())?,
                pages.copy.clone(),
                pages.cipher.clone(),
            ))
        })?;
        // A page that fails is damaged, or has just been written again.
        match load_whole(&copy, &cipher, &found, bytes) {
            true => Ok(()),
            false => shared.with_state(|state| state.read(blocks.clone(), bytes)),
        }
    }

    /// It leaves anything in `bytes`.
    pub(crate) fn write_at(
        &self,
        bytes: &mut [u8],
        offset: u64,
        lease: Option<&Lease>,
    ) -> Result<()> {
        let shared = &self.shared;
        shared.requests.fetch_add(1, SeqCst);
        let _turn = lock(&shared.turn);
        shared.with_state(|state| {
            state.admit(lease)?;
            if !state.pages.is_ready {
                return Err(Fault::Wait);
            }
            if !std::mem::replace(&mut state.is_dirty, true) {
                state.version = random();
            }
            state.writer = lease.map(|it| it.id).unwrap_or_default();
            state.write(bytes, offset)
        })?;
        shared.board.written(bytes.len());
        Ok(())
    }

    fn reply<T>(&self, result: Result<T>) -> io::Result<T> {
        result.map_err(|error| {
            // The client then tries again, with the next primary.
            if self.shared.is_stopping.load(SeqCst) && self.shared.board.ending().is_none() {
                return io::ErrorKind::NotConnected.into();
            }
            self.shared.board.request_failed(&error);
            let is_full = error.kind() == ErrorKind::Exhausted;
            io::Error::new(
                if is_full {
                    io::ErrorKind::StorageFull
                } else {
                    io::ErrorKind::Other
                },
                error,
            )
        })
    }
}

impl State {
    fn admit(&self, lease: Option<&Lease>) -> Result<()> {
        match lease.is_none_or(|it| it.covers(&self.version, &self.writer)) {
            true => Ok(()),
            false => Err(Error::new(
                "it has moved on: another client has written since this guest last did",
            )
            .with_kind(ErrorKind::Busy)
            .help("stop the guest, and boot a new one")),
        }
    }

    fn read(&mut self, blocks: Range<u32>, bytes: &mut [u8]) -> Result<(), Fault> {
        let found = self.tree.find(&mut self.pages, blocks)?;
        self.pages.load(&found, bytes)
    }

    fn write(&mut self, bytes: &mut [u8], offset: u64) -> Result<(), Fault> {
        let (blocks, within) = span(offset, bytes.len());
        let length = blocks.len() * PAGE;
        if within == (0..length) {
            return self.tree.write(&mut self.pages, blocks.start, bytes);
        }
        let mut whole = vec![0; length];
        if within.start > 0 {
            self.read(blocks.start..blocks.start + 1, &mut whole[..PAGE])?;
        }
        if within.end < length {
            self.read(blocks.end - 1..blocks.end, &mut whole[length - PAGE..])?;
        }
        whole[within].copy_from_slice(bytes);
        self.tree.write(&mut self.pages, blocks.start, &mut whole)
    }
}

/// The blocks that a range touches, and where in them it lies.
fn span(offset: u64, length: usize) -> (Range<u32>, Range<usize>) {
    let number = |block: u64| u32::try_from(block).expect("it is within the volume");
    let (first, end) = (
        offset / PAGE as u64,
        (offset + length as u64).div_ceil(PAGE as u64),
    );
    let start = number(offset % PAGE as u64) as usize;
    (number(first)..number(end), start..start + length)
}

impl Disk for Primary {
    fn size(&self) -> u64 {
        self.shared.volume.size()
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.reply(self.read_at(buffer, offset))
    }

    fn write(&self, data: &mut [u8], offset: u64, lease: Option<&Lease>) -> io::Result<()> {
        self.reply(self.write_at(data, offset, lease))
    }

    fn flush(&self) -> io::Result<()> {
        self.shared.requests.fetch_add(1, SeqCst);
        self.reply(self.shared.flush(&lock(&self.shared.turn)))
    }

    /// One that has failed still grants one, so that its guest gets errors and does not wait.
    fn lease(&self) -> io::Result<Option<Lease>> {
        let Shared {
            board, turn, state, ..
        } = &*self.shared;
        // Its version must name what is flushed. With the turn, no write comes between the two.
        let (mut held, mut seen) = (None, lock(state));
        if seen.is_dirty && board.ending().is_none() {
            drop(seen);
            // Else each of a client's attempts would leave a thread waiting.
            if board.status().state == status::State::Waiting {
                return Err(io::ErrorKind::NotConnected.into());
            }
            self.reply(self.shared.flush(held.insert(lock(turn))))?;
            seen = lock(state);
        }
        let State {
            version, writer, ..
        } = *seen;
        Ok(Some(Lease {
            id: random(),
            version,
            writer,
        }))
    }

    fn check(&self, lease: &Lease) -> io::Result<()> {
        self.reply(self.shared.state().and_then(|it| it.admit(Some(lease))))
    }
}
