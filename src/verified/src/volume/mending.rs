//! Replacing a block that is missing or wrong: it is found or fetched, checked, given out, and then written back.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use jumpjack_base::lock;
use jumpjack_error::{Context, Result};

use super::download::Route;
use super::{Deliver, Volume};
use crate::tree::{self, BLOCK, Block, Hash, Wanted};

/// Before each try after the first.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(400)];

/// What has failed before, so that no read waits long for it again.
#[derive(Default)]
pub struct Failures {
    /// Until a fetch succeeds, each gets one try, and the tree is first sought in the local copy.
    is_store_failing: AtomicBool,
    /// The blocks of the tree that the local copy did not give.
    not_rebuilt: Mutex<HashSet<u32>>,
}

impl Volume {
    /// Delivers every block of `bad`, which are all data or all of the tree, or fails.
    pub(super) fn mend(&self, mut bad: Vec<Wanted>, route: Route, deliver: Deliver) -> Result<()> {
        while !bad.is_empty() {
            let claim = self.claims.take(&mut bad, route == Route::StartUp);
            let mut accept = |hash: &Hash, block: &Block| {
                let from = claim.blocks.partition_point(|it| it.hash < *hash);
                let to = claim.blocks.partition_point(|it| it.hash <= *hash);
                claim.blocks[from..to]
                    .iter()
                    .for_each(|it| deliver(it.position, block));
                self.unwritten
                    .add(&claim.blocks[from..to], block, &self.cached);
                claim.release(hash);
            };
            let mut missing: Vec<_> = claim
                .blocks
                .chunk_by(|a, b| a.hash == b.hash)
                .map(|it| it[0])
                .collect();
            missing.sort_unstable_by_key(|it| it.position);
            let is_failing = self.failures.is_store_failing.load(Relaxed);
            missing.retain(|it| {
                self.find(&it.hash)
                    .or_else(|| is_failing.then(|| self.rebuilt(it)).flatten())
                    .map(|block| accept(&it.hash, &block))
                    .is_none()
            });
            if let Err(error) = self.fetch(&mut missing, route, &mut accept) {
                for wanted in &missing {
                    let cause = || error.clone().context(self.describe(wanted.position));
                    accept(&wanted.hash, &self.rebuilt(wanted).ok_or_else(cause)?);
                }
            }
        }
        Ok(())
    }

    fn describe(&self, position: u32) -> String {
        match position < self.shape.blocks() {
            true => format!("this host lacks block {position}"),
            false => "this host lacks a block of the tree".into(),
        }
    }

    fn find(&self, hash: &Hash) -> Option<Block> {
        self.unwritten.get(hash).or_else(|| self.cached.find(hash))
    }

    /// Leaves in `missing` what did not come.
    fn fetch(
        &self,
        missing: &mut Vec<Wanted>,
        route: Route,
        accept: &mut (dyn FnMut(&Hash, &Block) + Send),
    ) -> Result<()> {
        let is_failing = &self.failures.is_store_failing;
        let mut pauses = PAUSES.iter().filter(|_| !is_failing.load(Relaxed));
        while !missing.is_empty() {
            let mut fetched = HashSet::new();
            let result = self.download(missing, route, &mut |it, block| {
                accept(&it.hash, block);
                fetched.insert(it.position);
            });
            missing.retain(|it| !fetched.contains(&it.position));
            match (result, pauses.next()) {
                (Ok(()), _) => {
                    assert!(missing.is_empty() || route == Route::StartUp);
                    is_failing.store(false, Relaxed);
                    break;
                }
                (Err(error), Some(&pause)) => {
                    self.report(Err(error.context("trying again")));
                    thread::sleep(pause);
                }
                (Err(error), None) => {
                    is_failing.store(true, Relaxed);
                    return Err(error).help("check the store with `jumpjack image verify`");
                }
            }
        }
        Ok(())
    }

    /// A block of the tree as the local copy gives it. So a whole copy needs neither the store nor the cache.
    fn rebuilt(&self, wanted: &Wanted) -> Option<Block> {
        let failed = &self.failures.not_rebuilt;
        self.cached
            .local()
            .filter(|_| !lock(failed).contains(&wanted.position))?;
        let node = self.rebuild(wanted.position)?;
        let is_right = tree::hash(&node) == wanted.hash;
        lock(failed).extend((!is_right).then_some(wanted.position));
        is_right.then_some(node)
    }

    fn rebuild(&self, position: u32) -> Option<Block> {
        let levels = self.shape.levels();
        let [below, own] = levels
            .array_windows()
            .find(|it| it[1].contains(&position))?;
        let children = below.start + (position - own.start) * tree::FAN_OUT..below.end;
        let mut node = [0; BLOCK];
        for (hash, child) in node.as_chunks_mut().0.iter_mut().zip(children) {
            let mut block = [[0; BLOCK]];
            match self.rebuild(child) {
                Some(node) => block = [node],
                None => self.cached.read(child, &mut block),
            }
            *hash = tree::hash(&block[0]);
        }
        Some(node)
    }
}
