//! Fetching blocks from the store, in as few requests as their places allow.

use std::io::{self, Read};
use std::sync::Mutex;
use std::thread;

use flate2::Decompress;
use hashlink::LruCache;
use jumpjack_base::lock;
use jumpjack_error::Result;

use super::Volume;
use crate::index::{self, Place, RECORD};
use crate::store::broken_off;
use crate::tree::{self, BLOCK, Block, FAN_OUT, Wanted};
use crate::{Address, Part, Store, invalid, start_up};

/// Requests at once, for one read.
const LANES: usize = 8;
/// A gap that is smaller than a request's headers is read, and thrown away.
const MAX_GAP: u64 = 512;
/// A boot waits for all of its kernel, so there a gap need only cost less than a round trip.
const MAX_KERNEL_GAP: u64 = 64 << 10;
/// The records of the index that are fetched together.
const PAGE: u32 = 8;
const PAGES_KEPT: usize = 256;

/// Which of the store's files a block comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Plain,
    /// That of the start-up set.
    StartUp,
}

type Accept<'a> = &'a mut (dyn FnMut(&Wanted, &Block) + Send);

pub struct Downloader {
    store: Store,
    /// The path of its files in the image's folder, without the extension.
    stem: String,
    max_gap: u64,
    pages: Mutex<LruCache<u32, Vec<[u8; RECORD]>>>,
}

impl Downloader {
    pub fn new(address: Address, version: u64, part: Part) -> Self {
        Self {
            store: Store::at(address),
            stem: format!("{version}/{}", part.name()),
            max_gap: if part == Part::Kernel {
                MAX_KERNEL_GAP
            } else {
                MAX_GAP
            },
            pages: LruCache::new(PAGES_KEPT).into(),
        }
    }

    fn file(&self, extension: &str) -> String {
        format!("{}.{extension}", self.stem)
    }

    /// Those of ascending data blocks, in a volume of `blocks`.
    fn places(&self, wanted: &[Wanted], blocks: u32) -> Result<Vec<Place>> {
        let page_of = |it: &Wanted| it.position / FAN_OUT / PAGE;
        let mut places = Vec::new();
        for run in wanted.chunk_by(|a, b| page_of(b) - page_of(a) <= 1) {
            let (first, last) = (page_of(&run[0]), page_of(&run[run.len() - 1]));
            let known: Option<Vec<_>> = (first..=last)
                .map(|it| lock(&self.pages).get(&it).cloned())
                .collect();
            let records = match known {
                Some(pages) => pages.concat(),
                None => {
                    let offset = |page: u32| {
                        u64::from(blocks.div_ceil(FAN_OUT).min(page * PAGE)) * RECORD as u64
                    };
                    let bytes = self
                        .store
                        .read(&self.file("index"), offset(first)..offset(last + 1))?;
                    let records = bytes.as_chunks().0;
                    let pages = records.chunks(PAGE as usize).map(Vec::from);
                    lock(&self.pages).extend((first..).zip(pages));
                    records.into()
                }
            };
            for leaf in run.chunk_by(|a, b| a.position / FAN_OUT == b.position / FAN_OUT) {
                let all = index::parse_record(
                    &records[(leaf[0].position / FAN_OUT - first * PAGE) as usize],
                )?;
                places.extend(leaf.iter().map(|it| all[(it.position % FAN_OUT) as usize]));
            }
        }
        Ok(places)
    }

    /// It goes on after a wrong block, but starts no request after a failed one.
    fn fetch(&self, file: &str, pieces: &[(Wanted, Place)], accept: Accept) -> Result<()> {
        let is_near = |a: &(_, Place), b: &(_, Place)| {
            (a.1.end()..=a.1.end() + self.max_gap).contains(&b.1.offset)
        };
        let runs = pieces.chunk_by(is_near);
        let lanes = runs.clone().take(LANES).count();
        let (runs, accept, outcome) = (Mutex::new(runs), Mutex::new(accept), Mutex::new(Ok(())));
        let next = || lock(&runs).next();
        let work = || {
            while let Some(run) = next() {
                let fetched = self.fetch_run(file, run, |wanted, block| {
                    match tree::hash(block) == wanted.hash {
                        true => lock(&accept)(wanted, block),
                        false => {
                            *lock(&outcome) =
                                Err(invalid(format!("the store's {file} has a wrong block")))
                        }
                    }
                });
                if fetched.is_err() {
                    *lock(&outcome) = fetched;
                    lock(&runs).by_ref().for_each(drop);
                }
            }
        };
        thread::scope(|scope| {
            // With fewer lanes it is only slower.
            (1..lanes).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        lock(&outcome).clone()
    }

    fn fetch_run(
        &self,
        file: &str,
        run: &[(Wanted, Place)],
        take: impl Fn(&Wanted, &Block),
    ) -> Result<()> {
        let (mut at, end) = (run[0].1.offset, run[run.len() - 1].1.end());
        if at == end {
            return Err(invalid("the store's index is damaged"));
        }
        let (mut source, mut decompressor) =
            (self.store.get(file, at..end)?, Decompress::new(false));
        let mut buffer = [0; BLOCK];
        for (wanted, place) in run {
            let stored = &mut buffer[..place.length];
            io::copy(
                &mut source.by_ref().take(place.offset - at),
                &mut io::sink(),
            )
            .and_then(|_| source.read_exact(stored))
            .map_err(broken_off)?;
            take(wanted, &index::unpack(stored, &mut decompressor));
            at = place.end();
        }
        Ok(())
    }
}

impl Volume {
    /// Gives `accept` each of the ascending `wanted` that comes and is right, and fails unless all do.
    pub(super) fn download(&self, wanted: &[Wanted], route: Route, accept: Accept) -> Result<()> {
        let (downloader, set, blocks) = (&self.downloader, &self.start_up, self.shape.blocks());
        let positions = wanted.iter().map(|it| it.position);
        let download = || {
            let (extension, places) = match (route, wanted[0].position < blocks) {
                (Route::Plain, true) => ("blocks", downloader.places(wanted, blocks)?),
                (Route::Plain, false) => (
                    "tree",
                    positions
                        .map(|it| Place::whole(self.shape.offset_in_file(it)))
                        .collect(),
                ),
                (Route::StartUp, true) => {
                    let file = downloader.file(start_up::EXTENSION);
                    let all = set.places(&downloader.store.read(&file, set.lengths())?)?;
                    let number = |it| set.blocks.binary_search(&it).expect("it is in the set");
                    (
                        start_up::EXTENSION,
                        positions.map(|it| all[number(it)]).collect(),
                    )
                }
                (Route::StartUp, false) => {
                    let place = |it| set.place_of_node(it).expect("it is above the set");
                    (start_up::EXTENSION, positions.map(place).collect())
                }
            };
            let mut pieces: Vec<_> = wanted.iter().copied().zip(places).collect();
            // A repeated block whose first copy this host has lost is left to the read that needs it.
            pieces.retain(|it| route == Route::Plain || it.1.length > 0);
            downloader.fetch(&downloader.file(extension), &pieces, accept)
        };
        // The fault may have been in the index.
        download().inspect_err(|_| lock(&downloader.pages).clear())
    }
}
