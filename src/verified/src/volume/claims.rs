//! Which blocks are being fetched, so that no two threads fetch the same.

use std::collections::HashSet;
use std::sync::{Condvar, Mutex, PoisonError};

use jumpjack_base::lock;

use crate::tree::{Hash, Wanted};

#[derive(Default)]
struct State {
    claimed: HashSet<Hash>,
    is_gate_closed: bool,
}

#[derive(Default)]
pub struct Claims {
    state: Mutex<State>,
    changed: Condvar,
}

/// Dropping it lets others have its blocks.
pub struct Claim<'a> {
    claims: &'a Claims,
    /// Ordered by hash, and then by position.
    pub blocks: Vec<Wanted>,
    is_gate: bool,
}

impl Claims {
    /// Until the result is dropped, only those who may pass the gate get a claim.
    pub fn close_gate(&self) -> Claim<'_> {
        lock(&self.state).is_gate_closed = true;
        Claim {
            claims: self,
            blocks: Vec::new(),
            is_gate: true,
        }
    }

    /// Waits until some of `wanted` are free, and takes those out.
    pub fn take(&self, wanted: &mut Vec<Wanted>, passes_gate: bool) -> Claim<'_> {
        let must_wait = |state: &mut State| {
            (state.is_gate_closed && !passes_gate)
                || wanted.iter().all(|it| state.claimed.contains(&it.hash))
        };
        let waited = self.changed.wait_while(lock(&self.state), must_wait);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        let mut blocks: Vec<_> = wanted
            .extract_if(.., |it| !state.claimed.contains(&it.hash))
            .collect();
        blocks.sort_unstable_by_key(|it| (it.hash, it.position));
        state.claimed.extend(blocks.iter().map(|it| it.hash));
        Claim {
            claims: self,
            blocks,
            is_gate: false,
        }
    }
}

impl Claim<'_> {
    /// A read that waits for this block need not wait for the rest.
    pub fn release(&self, hash: &Hash) {
        lock(&self.claims.state).claimed.remove(hash);
        self.claims.changed.notify_all();
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.claims.state);
        for block in &self.blocks {
            state.claimed.remove(&block.hash);
        }
        state.is_gate_closed &= !self.is_gate;
        self.claims.changed.notify_all();
    }
}
