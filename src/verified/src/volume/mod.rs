//! A disk or a kernel, read block by block from wherever a right block is.

mod checking;
mod claims;
mod download;
mod mending;
mod repair;
mod unwritten;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub use checking::Damage;
use claims::Claims;
use download::{Downloader, Route};
use hashlink::LruCache;
use jumpjack_base::lock;
use jumpjack_error::{Context, Error, Result};
use jumpjack_image::is_zero;
use mending::Failures;
use repair::Activity;
use unwritten::Unwritten;

use crate::cache::Cached;
use crate::manifest::Contents;
use crate::start_up::{self, StartUp};
use crate::tree::{self, BLOCK, Block, FAN_OUT, OF_ZEROS, Shape, Wanted};
use crate::{Address, Manifest, Part};

/// The checked blocks of the tree that stay in memory: 4 MiB, for 512 MiB of data.
const NODES_KEPT: usize = 1024;
/// How long the same failure is not reported again.
const QUIET_TIME: Duration = Duration::from_secs(30);

/// Takes each block that has been checked, with its position.
type Deliver<'a> = &'a mut (dyn FnMut(u32, &Block) + Send);

/// Every byte that it gives has just been checked, in this process's own memory.
pub struct Volume {
    contents: Contents,
    shape: Shape,
    start_up: StartUp,
    cached: Cached,
    downloader: Downloader,
    nodes: Mutex<LruCache<u32, Box<Block>>>,
    claims: Claims,
    unwritten: Unwritten,
    failures: Failures,
    activity: Activity,
    warn: Box<dyn Fn(&Error) + Send + Sync>,
    reported: Mutex<HashMap<String, Instant>>,
}

impl Volume {
    /// Its data is kept in `local`, else in the cache. `warn` gets the failures that no caller is told of.
    pub fn open(
        address: &Address,
        manifest: &Manifest,
        part: Part,
        local: Option<File>,
        warn: impl Fn(&Error) + Send + Sync + 'static,
    ) -> Result<Self> {
        let contents = (manifest.contents(part)).ok_or_else(|| Error::new("it has no kernel"))?;
        let shape = Shape::of(contents.size);
        let start_up = match part {
            Part::Disk => start_up::decode(&manifest.start_up, &shape)?,
            Part::Kernel => Vec::new(),
        };
        Ok(Self {
            start_up: StartUp::of(start_up, &shape),
            cached: Cached::open(&contents.root_hash, shape.blocks(), local)?,
            downloader: Downloader::new(address.clone(), manifest.version, part),
            nodes: LruCache::new(NODES_KEPT).into(),
            claims: Claims::default(),
            unwritten: Unwritten::default(),
            failures: Failures::default(),
            activity: Activity::default(),
            warn: Box::new(warn),
            reported: Mutex::default(),
            contents,
            shape,
        })
    }

    /// Has it neither open nor add to the database of where blocks are.
    #[must_use]
    pub fn without_finder(self) -> Self {
        self.cached.turn_finder_off();
        self
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.contents.size
    }

    /// Fills `buffer` from `offset` on. Call [`Volume::write_back`] afterwards.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let end = offset.saturating_add(buffer.len() as u64);
        let first = u32::try_from(offset / BLOCK as u64)
            .ok()
            .filter(|_| end <= self.size());
        let first = first.ok_or_else(|| Error::new("the read goes past the end"))?;
        let skipped = usize::try_from(offset - tree::bytes(first)).map_err(Error::new)?;
        if let (0, (blocks, [])) = (skipped, buffer.as_chunks_mut()) {
            return self.read_blocks(first, blocks);
        }
        let mut blocks = vec![[0; BLOCK]; (skipped + buffer.len()).div_ceil(BLOCK)];
        self.read_blocks(first, &mut blocks)?;
        buffer.copy_from_slice(&blocks.as_flattened()[skipped..][..buffer.len()]);
        Ok(())
    }

    fn read_blocks(&self, first: u32, blocks: &mut [Block]) -> Result<()> {
        let positions: Vec<_> = (first..).take(blocks.len()).collect();
        let bad = self.read_stored(&self.wanted(&positions, Route::Plain)?, blocks);
        let deliver =
            &mut |position: u32, block: &Block| blocks[(position - first) as usize] = *block;
        self.mend(bad, Route::Plain, deliver)
    }

    /// Stores the blocks that reads have had to replace. After a failure they are fetched again when needed.
    pub fn write_back(&self) -> Result<()> {
        self.unwritten.flush(&self.cached, None)
    }

    /// Reads that lack a block wait from now on, until the result has been called. That fetches what this
    /// host lacks of the start-up set, in a few requests.
    pub fn plan_start_up(&self) -> impl FnOnce() + Send {
        let gate = self.claims.close_gate();
        move || {
            let wanted = self.wanted(&self.start_up.blocks, Route::StartUp);
            let fetched = wanted.and_then(|it| self.gather(&it, Route::StartUp, &mut |_, _| ()));
            drop(gate);
            self.report(fetched.context(|| "cannot fetch the start-up set"));
            self.report(self.write_back());
        }
    }

    /// The hashes of ascending `positions` on one level. It fetches what it lacks of the tree.
    fn wanted(&self, positions: &[u32], route: Route) -> Result<Vec<Wanted>> {
        let hash = self.contents.root_hash;
        let mut wanted: Vec<_> = positions
            .iter()
            .map(|&position| Wanted { position, hash })
            .collect();
        let mut fill = |parent: u32, node: &Block| {
            let parent_of = |it: &Wanted| {
                self.shape
                    .parent(it.position)
                    .expect("only the top has none")
            };
            let first = wanted.partition_point(|it| parent_of(it).0 < parent);
            for child in wanted[first..]
                .iter_mut()
                .take_while(|it| parent_of(it).0 == parent)
            {
                child.hash = node.as_chunks().0[parent_of(child).1];
            }
        };
        let mut unknown = self.shape.parents(positions);
        unknown.retain(|&parent| {
            lock(&self.nodes)
                .get(&parent)
                .map(|it| fill(parent, it))
                .is_none()
        });
        if !unknown.is_empty() {
            self.gather(
                &self.wanted(&unknown, route)?,
                route,
                &mut |parent, node| {
                    fill(parent, node);
                    lock(&self.nodes).insert(parent, Box::new(*node));
                },
            )?;
        }
        Ok(wanted)
    }

    /// Delivers every block, or fails.
    fn gather(&self, wanted: &[Wanted], route: Route, deliver: Deliver) -> Result<()> {
        let mut bad = Vec::new();
        self.scan(wanted, |it, block, is_right| match is_right {
            true => deliver(it.position, block),
            false => bad.push(*it),
        });
        self.mend(bad, route, deliver)
    }

    /// Shows what is stored for each block, and whether that is right.
    fn scan(&self, wanted: &[Wanted], mut show: impl FnMut(&Wanted, &Block, bool)) {
        let mut blocks = vec![[0; BLOCK]; wanted.len().min(FAN_OUT as usize)];
        for batch in wanted.chunks(FAN_OUT as usize) {
            let mut bad = self.read_stored(batch, &mut blocks).into_iter().peekable();
            for (it, block) in batch.iter().zip(&blocks) {
                show(
                    it,
                    block,
                    bad.next_if(|bad| bad.position == it.position).is_none(),
                );
            }
        }
    }

    /// Reads the blocks from their own places, and gives those that are wrong. Zeros touch no storage.
    fn read_stored(&self, wanted: &[Wanted], mut blocks: &mut [Block]) -> Vec<Wanted> {
        let (mut bad, of_zeros) = (Vec::new(), *OF_ZEROS);
        let is_run = |a: &Wanted, b: &Wanted| {
            a.position + 1 == b.position && (a.hash == of_zeros) == (b.hash == of_zeros)
        };
        for run in wanted.chunk_by(is_run) {
            let blocks = blocks
                .split_off_mut(..run.len())
                .expect("there is room for each");
            if run[0].hash == of_zeros {
                blocks.as_flattened_mut().fill(0);
                continue;
            }
            self.cached.read(run[0].position, blocks);
            let is_wrong =
                |(it, block): &(&Wanted, &Block)| is_zero(*block) || tree::hash(block) != it.hash;
            bad.extend(run.iter().zip(&*blocks).filter(is_wrong).map(|it| *it.0));
        }
        bad
    }

    /// A guest can repeat a failure at will, so each cause is reported only now and then.
    fn report(&self, result: Result<()>) {
        let Err(error) = result else {
            return;
        };
        let cause = error
            .to_string()
            .replace(|it: char| it.is_ascii_digit(), "");
        let mut reported = lock(&self.reported);
        reported.retain(|_, time| time.elapsed() < QUIET_TIME);
        if reported.len() < 8 && !reported.contains_key(&cause) {
            reported.insert(cause, Instant::now());
            (self.warn)(&error);
        }
    }
}

impl jumpjack_nbd::server::Disk for Volume {
    fn size(&self) -> u64 {
        self.size()
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let _request = self.activity.begin();
        self.read(buffer, offset).map_err(|error| {
            self.report(Err(error.context("a read gets an I/O error")));
            io::ErrorKind::Other.into()
        })
    }

    fn answered(&self) {
        self.report(self.write_back());
    }
}
