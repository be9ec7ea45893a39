//! Counting the memory that events and responses take.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

/// For all events that are being read, queued or run, and all responses that are not yet read.
pub const LIMIT: usize = 512 << 20;
/// For one function's unread responses, so that its clients leave room for the others.
pub const UNREAD_LIMIT: usize = LIMIT / 2;

#[derive(Clone, Default)]
pub struct Budget(Arc<AtomicUsize>);

/// It is given back on drop.
pub struct Reservation {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn used(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// For bytes that are in memory already, and so cannot be refused.
    pub fn take(&self, bytes: usize) -> Reservation {
        self.0.fetch_add(bytes, Relaxed);
        let budget = self.clone();
        Reservation { budget, bytes }
    }
}

impl Reservation {
    /// Says whether there was room.
    pub fn grow(&mut self, bytes: usize) -> bool {
        let add = |used: usize| Some(used + bytes).filter(|&sum| sum <= LIMIT);
        let has_grown = self.budget.0.fetch_update(Relaxed, Relaxed, add).is_ok();
        self.bytes += if has_grown { bytes } else { 0 };
        has_grown
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
    }
}

/// The same bytes, which count in each of `budgets` until the last of them has been sent or dropped.
pub fn counted(bytes: Bytes, budgets: [&Budget; 2]) -> Bytes {
    struct Counted {
        bytes: Bytes,
        _reservations: [Reservation; 2],
    }
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    let _reservations = budgets.map(|budget| budget.take(bytes.len()));
    Bytes::from_owner(Counted {
        bytes,
        _reservations,
    })
}
