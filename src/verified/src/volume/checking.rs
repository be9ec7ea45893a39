//! Looking for damage, without mending any data.

use std::collections::HashSet;

use jumpjack_error::{ErrorKind, Result};
use jumpjack_image::is_zero;

use super::Volume;
use super::download::Route;
use crate::tree::{BLOCK, OF_ZEROS, Wanted};

/// What was found in one copy of a volume, in blocks.
#[derive(Default)]
pub struct Damage {
    /// All that were looked at.
    pub blocks: u64,
    /// Those that the cache has not fetched. They are no damage.
    pub absent: u64,
    /// Those that fail their check.
    pub wrong: u64,
}

impl Volume {
    /// Checks the data in the local copy, else in the cache. `advance` is told of the bytes that it has passed.
    pub fn check_copy(&self, advance: impl Fn(usize)) -> Result<Damage> {
        let mut damage = Damage::default();
        self.in_batches(0..self.shape.blocks(), |_, wanted| {
            self.scan(wanted, |_, block, is_right| match is_right {
                true => {}
                false if is_zero(block) && self.cached.local().is_none() => damage.absent += 1,
                false => damage.wrong += 1,
            });
            damage.blocks += wanted.len() as u64;
            damage.wrong += self.dirty_zeros(wanted).len() as u64;
            advance(wanted.len() * BLOCK);
            Ok(())
        })?;
        Ok(damage)
    }

    /// Fetches all that the store has of it, and keeps only the tree.
    pub fn check_store(&self, advance: impl Fn(usize)) -> Result<Damage> {
        let mut damage = Damage::default();
        let mut check = |wanted: &[Wanted], route| {
            let wanted: Vec<_> = wanted
                .iter()
                .filter(|it| it.hash != *OF_ZEROS)
                .copied()
                .collect();
            let mut right = 0;
            let fetched = wanted
                .first()
                .map(|_| self.download(&wanted, route, &mut |_, _| right += 1));
            damage.blocks += wanted.len() as u64;
            damage.wrong += wanted.len() as u64 - right;
            fetched
                .filter(|it| !it.as_ref().is_err_and(|it| it.kind() == ErrorKind::Invalid))
                .unwrap_or(Ok(()))
        };
        for level in self.shape.levels().iter().rev() {
            self.in_batches(level.clone(), |batch, wanted| {
                advance(if batch.start < self.shape.blocks() {
                    wanted.len() * BLOCK
                } else {
                    0
                });
                check(wanted, Route::Plain)
            })?;
            let in_set: Vec<_> = (self.start_up.nodes.iter().copied())
                .filter(|it| level.contains(it))
                .collect();
            check(&self.wanted(&in_set, Route::Plain)?, Route::StartUp)?;
        }
        let (mut in_set, mut seen) = (
            self.wanted(&self.start_up.blocks, Route::Plain)?,
            HashSet::new(),
        );
        in_set.retain(|it| seen.insert(it.hash));
        check(&in_set, Route::StartUp).map(|()| damage)
    }
}
