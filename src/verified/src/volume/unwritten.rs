//! Blocks that have been checked and given out, and are yet to be written back.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use jumpjack_base::lock;
use jumpjack_error::{Context, Error, Result};

use crate::cache::Cached;
use crate::tree::{Block, Hash, Wanted};

/// More blocks than this are written before their reader has its answer.
const MAX_WAITING: usize = 512;

#[derive(Default)]
pub struct Unwritten {
    queue: Mutex<Queue>,
    /// Held while blocks are written.
    losses: Mutex<Losses>,
}

#[derive(Default)]
struct Queue {
    places: Vec<Wanted>,
    /// Those that are being written too.
    blocks: HashMap<Hash, Arc<Block>>,
}

/// The writes that have failed.
#[derive(Default)]
struct Losses {
    /// Those that leave the copy incomplete, and the last of them.
    count: u64,
    last: Option<Error>,
    /// Any that no caller has been told of.
    unreported: Option<Error>,
}

impl Unwritten {
    pub fn get(&self, hash: &Hash) -> Option<Block> {
        lock(&self.queue).blocks.get(hash).map(|it| **it)
    }

    /// `places` all have this block.
    pub fn add(&self, places: &[Wanted], block: &Block, cached: &Cached) {
        let mut queue = lock(&self.queue);
        queue.places.extend(places);
        queue.blocks.insert(places[0].hash, Arc::new(*block));
        if queue.places.len() > MAX_WAITING {
            drop(queue);
            self.write(cached, &mut lock(&self.losses));
        }
    }

    /// For [`Unwritten::flush`].
    pub fn mark(&self) -> u64 {
        lock(&self.losses).count
    }

    /// Writes all. It fails if any thread's write has failed since `mark`, or else since the last report.
    pub fn flush(&self, cached: &Cached, mark: Option<u64>) -> Result<()> {
        let mut losses = lock(&self.losses);
        self.write(cached, &mut losses);
        let failure = match mark {
            Some(mark) => losses.last.clone().filter(|_| losses.count > mark),
            None => losses.unreported.take(),
        };
        (failure.map_or(Ok(()), Err)).context(|| "fetched blocks are not kept")
    }

    fn write(&self, cached: &Cached, losses: &mut Losses) {
        let (mut batch, blocks) = match &mut *lock(&self.queue) {
            queue if queue.places.is_empty() => return,
            queue => (std::mem::take(&mut queue.places), queue.blocks.clone()),
        };
        batch.sort_unstable_by_key(|it| it.position);
        let is_local = |it: &Wanted| cached.local_for(it.position).is_some();
        for part in batch.chunk_by(|a, b| is_local(a) == is_local(b)) {
            let written = cached
                .reserve(part.iter().map(|it| it.position))
                .and_then(|()| {
                    // First, so that a kill leaves no block that others cannot find.
                    cached.announce(part.iter().copied());
                    part.iter()
                        .try_for_each(|it| cached.write(it.position, &blocks[&it.hash]))
                });
            let Err(error) = written else { continue };
            // A local copy is whole without its tree, which is all that the cache has of it.
            if is_local(&part[0]) || cached.local().is_none() {
                (losses.count, losses.last) = (losses.count + 1, Some(error.clone()));
            }
            losses.unreported = Some(error);
        }
        let mut queue = lock(&self.queue);
        let waiting: HashSet<_> = queue.places.iter().map(|it| it.hash).collect();
        queue.blocks.retain(|hash, _| waiting.contains(hash));
    }
}
