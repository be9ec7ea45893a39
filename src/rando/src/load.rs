//! Writing a kernel into guest memory.
//!
//! Page faults cost far more than relocation does. So the kernel is read straight into huge pages,
//! on several threads, and each piece is patched while it is still in the cache.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Mutex;
use std::thread;

use jumpjack_base::{spare_cores, spawn_beside};

use crate::address::SLOT_SIZE;
use crate::buffer::{Scratch, fault_in};
use crate::bytes::index;
use crate::error::{Error, ErrorKind, Result};
use crate::file::{KernelFile, Source};
use crate::kernel::{Kernel, Relocations};
use crate::layout::Layout;
use crate::pieces::{self, PIECE, Piece};
use crate::shuffle::{Part, Patched, Plan, Rebuilt, Shuffle};
use crate::table::Misfits;
use crate::watch::{Step, Watcher, timed};
use crate::{PhysAddr, PhysRange};

/// One thread fills a whole huge page, so that no two wait for the same fault.
const PAGE: usize = index(SLOT_SIZE);
/// More threads than this only queue for memory bandwidth.
const MAX_THREADS: usize = 4;
/// Linux has two or three such runs. Each may cost the monitor several mappings.
const MAX_PADDED: usize = 8;

/// A monitor's guest memory, before any vCPU runs.
///
/// With `vm-memory`, implement it on a type that owns the `GuestMemoryMmap`, so that `&mut self`
/// proves that nothing else uses the bytes. Byte slices implement it as RAM from address 0.
///
/// ```
/// use jumpjack_rando::{GuestRam, PhysAddr, PhysRange};
///
/// /// RAM that begins above a device hole.
/// struct HighRam {
///     start: PhysAddr,
///     bytes: Vec<u8>,
/// }
///
/// impl GuestRam for HighRam {
///     fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
///         let from = usize::try_from(range.start.0.checked_sub(self.start.0)?).ok()?;
///         let length = usize::try_from(range.end - range.start).ok()?;
///         self.bytes.get_mut(from..from + length)
///     }
/// }
/// ```
pub trait GuestRam {
    /// The bytes of `range`, which must all be zero still; `None` unless it is RAM in one piece.
    fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]>;

    /// Announces a range that is about to be written. Backing it with huge pages makes loading
    /// several times faster.
    fn will_fill(&mut self, _range: PhysRange) {}

    /// Makes `range`, which is whole pages, hold `byte` without taking memory for each page. A guest
    /// hardly ever touches such padding. If this says no, the loader writes the bytes itself.
    fn pad(&mut self, _range: PhysRange, _byte: u8) -> bool {
        false
    }
}

impl GuestRam for [u8] {
    fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
        self.get_mut(index(range.start.0)..index(range.end.0))
    }
}

/// Consecutive pieces that one thread writes.
struct Job {
    pieces: Range<usize>,
    /// Nothing, if they are copied in place.
    rebuilt: Option<Rebuilt>,
}

struct Loader<'a> {
    kernel: &'a Kernel,
    layout: &'a Layout,
    shuffle: Option<Shuffle<'a>>,
    /// The offsets that hold their padding already.
    padded: Vec<Range<usize>>,
    watcher: Option<Watcher<'a>>,
}

impl Kernel {
    /// Writes the kernel into `memory` as `layout` says, and returns its entry point.
    ///
    /// A relocation table from another build is detected here: its sites do not hold addresses.
    pub fn load(&self, layout: &Layout, memory: &mut (impl GuestRam + ?Sized)) -> Result<PhysAddr> {
        self.load_on_threads(layout, memory, 1 + spare_cores(), None)
    }

    /// As [`Kernel::load`], on at most `threads` threads, the calling one included. It tells `watcher`
    /// where the time goes.
    pub fn load_on_threads(
        &self,
        layout: &Layout,
        memory: &mut (impl GuestRam + ?Sized),
        threads: usize,
        watcher: Option<Watcher>,
    ) -> Result<PhysAddr> {
        let shuffle = match (&self.plan, &layout.order) {
            (Some(plan), Some(order)) => Some(Shuffle::new(plan, order)?),
            (None, None) => None,
            _ => return Err(ErrorKind::ForeignLayout.into()),
        };
        let base = layout.range().start;
        if layout.range().end - base != self.footprint() {
            return Err(ErrorKind::ForeignLayout.into());
        }
        let padded = self.announce(base, memory);
        let image = memory
            .bytes_mut(base..base + self.image.size as u64)
            .ok_or(ErrorKind::ForeignLayout)?;
        let misfits = Loader {
            kernel: self,
            layout,
            shuffle,
            padded,
            watcher,
        }
        .write(image, threads.min(MAX_THREADS))
        .map_err(|error| self.file.blame(error))?;
        if let Some(table) = &self.unproven_table {
            misfits
                .judge(self.slid_sites())
                .map_err(|error| error.about(table))?;
        }
        Ok(base + self.image.entry as u64)
    }

    /// Asks for huge pages where the kernel fills more than a sliver of one. In the others, `memory`
    /// may provide the padding. Returns the offsets at which it has.
    fn announce(&self, base: PhysAddr, memory: &mut (impl GuestRam + ?Sized)) -> Vec<Range<usize>> {
        let place = |offsets: &Range<usize>| base + offsets.start as u64..base + offsets.end as u64;
        let rebuilt: Vec<_> = self.plan.iter().flat_map(Plan::rebuilt_ranges).collect();
        let fill = |piece: &Piece| {
            let is_rebuilt = rebuilt
                .iter()
                .any(|(it, _)| it.contains(&piece.offsets.start));
            piece.fill.filter(|_| !is_rebuilt)
        };
        let (mut filled, mut padded) = (Vec::<Range<usize>>::new(), Vec::new());
        for pieces in self.pieces.chunk_by(|one, next| page(one) == page(next)) {
            let read = pieces.iter().filter(|piece| fill(piece).is_none());
            let mut written: usize = read.map(|piece| piece.offsets.len()).sum();
            let joins = |one: &Piece, next: &Piece| {
                (fill(one), one.offsets.end) == (fill(next), next.offsets.start)
            };
            for run in pieces.chunk_by(joins) {
                let offsets = run[0].offsets.start..run[run.len() - 1].offsets.end;
                match fill(&run[0]) {
                    None | Some(0) => {}
                    Some(byte)
                        if written < PIECE
                            && padded.len() < MAX_PADDED
                            && memory.pad(place(&offsets), byte) =>
                    {
                        padded.push(offsets)
                    }
                    Some(_) => written += offsets.len(),
                }
            }
            let start = page(&pieces[0]) * PAGE;
            match filled.last_mut() {
                _ if written < PIECE => {}
                Some(run) if run.end == start => run.end += PAGE,
                _ => filled.push(start..start + PAGE),
            }
        }
        filled
            .iter()
            .for_each(|offsets| memory.will_fill(place(offsets)));
        padded
    }
}

/// The huge page that `piece` ends in. At most the first bytes of a site lie before that.
fn page(piece: &Piece) -> usize {
    (piece.offsets.end - 1) / PAGE
}

impl Loader<'_> {
    fn write(&self, image: &mut [u8], threads: usize) -> Result<Misfits> {
        let misfits = self.run(self.jobs(), image, threads)?;
        if let Some(shuffle) = &self.shuffle {
            timed(self.watcher, Step::Tables, || shuffle.finish(image))?;
        }
        Ok(misfits)
    }

    /// In ascending order.
    fn jobs(&self) -> Vec<Job> {
        let (all, mut jobs, mut done) = (&self.kernel.pieces, Vec::new(), 0);
        let rebuilt = self.kernel.plan.iter().flat_map(Plan::rebuilt_ranges);
        let rebuilt = rebuilt.map(|(offsets, what)| Job {
            pieces: pieces::making_up(all, &offsets).expect("opening the kernel saw to that"),
            rebuilt: Some(what),
        });
        for next in rebuilt.map(Some).chain([None]) {
            let end = next.as_ref().map_or(all.len(), |job| job.pieces.start);
            for copied in all[done..end].chunk_by(|one, next| page(one) == page(next)) {
                let (pieces, rebuilt) = (done..done + copied.len(), None);
                done = pieces.end;
                jobs.push(Job { pieces, rebuilt });
            }
            done = next.as_ref().map_or(done, |job| job.pieces.end);
            jobs.extend(next);
        }
        jobs
    }

    fn run(&self, jobs: Vec<Job>, mut image: &mut [u8], threads: usize) -> Result<Misfits> {
        let (all, count, mut done) = (&self.kernel.pieces, jobs.len(), 0);
        let cut_out = jobs.into_iter().map(|job| {
            let (start, end) = (
                all[job.pieces.start].offsets.start,
                all[job.pieces.end - 1].offsets.end,
            );
            let window = image
                .split_off_mut(..end - done)
                .expect("the pieces lie in the image");
            (
                &mut window[start - std::mem::replace(&mut done, end)..],
                start,
                job,
            )
        });
        // The longest first, so that the threads end together.
        let mut queue: Vec<_> = cut_out.collect();
        queue.sort_by_cached_key(|(_, _, job)| {
            let written = all[job.pieces.clone()]
                .iter()
                .filter(|it| it.fill != Some(0));
            Reverse((
                job.rebuilt.is_some(),
                written.map(|it| it.offsets.len()).sum::<usize>(),
            ))
        });
        // A lone thread takes the text last: the working memory of the tables is then large enough.
        queue.rotate_left(usize::from(threads == 1 && self.shuffle.is_some()));
        let queue = Mutex::new(queue.into_iter());
        let work = || {
            let (mut reader, mut scratch) = (Reader::new(self), Scratch::default());
            loop {
                let next = queue.lock().expect("no job runs under the lock").next();
                let Some((window, start, job)) = next else {
                    return Ok::<_, Error>(reader.misfits);
                };
                reader.pieces = job.pieces;
                match job.rebuilt.zip(self.shuffle.as_ref()) {
                    Some((what, shuffle)) => {
                        let part = Part {
                            window,
                            start,
                            old: &mut reader,
                            watcher: self.watcher,
                            scratch: &mut scratch,
                        };
                        shuffle.rebuild(what, part)?
                    }
                    None => reader.copy(window, start)?,
                }
            }
        };
        thread::scope(|scope| {
            // Where no thread can be had, the caller does all the work.
            let helpers = (1..threads.min(count)).filter_map(|_| spawn_beside(scope, work).ok());
            let helpers: Vec<_> = helpers.collect();
            let mut misfits = work()?;
            for helper in helpers {
                misfits += helper
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            Ok(misfits)
        })
    }
}

/// One thread's way through the pieces of a job.
struct Reader<'a> {
    loader: &'a Loader<'a>,
    /// Those that are yet to be read.
    pieces: Range<usize>,
    sites: Scratch,
    misfits: Misfits,
}

impl<'a> Reader<'a> {
    fn new(loader: &'a Loader) -> Self {
        Self {
            loader,
            pieces: 0..0,
            sites: Scratch::default(),
            misfits: Misfits::default(),
        }
    }

    /// Reads every piece to its place in `window`, which is still zero and begins at offset `start`.
    fn copy(&mut self, window: &mut [u8], start: usize) -> Result<()> {
        while let Some(offsets) = self.next_piece() {
            self.read_one(
                &mut window[offsets.start - start..offsets.end - start],
                true,
            )?;
        }
        Ok(())
    }

    fn read_one(&mut self, bytes: &mut [u8], are_zero: bool) -> Result<()> {
        let (
            Loader {
                kernel,
                layout,
                padded,
                ..
            },
            watcher,
        ) = (self.loader, self.loader.watcher);
        let number = self
            .pieces
            .next()
            .expect("no more is read than the job has");
        let piece = &kernel.pieces[number];
        timed(watcher, Step::Copy, || {
            match piece.fill {
                Some(0) if are_zero => {}
                Some(_) if padded.iter().any(|it| it.contains(&piece.offsets.start)) => {}
                Some(byte) => bytes.fill(byte),
                None => {
                    fault_in(&mut bytes[piece.offsets.len() - 1..]);
                    kernel.file.fill(bytes, piece.file_position)?;
                }
            }
            Ok::<_, Error>(())
        })?;
        let Some(relocations) = &kernel.relocations else {
            return Ok(());
        };
        timed(watcher, Step::Relocate, || {
            let (plan, start) = (kernel.plan.as_ref(), piece.offsets.start);
            let sites = match relocations {
                Relocations::Listed(table) => table.sites_with(plan).within(&piece.offsets),
                Relocations::Indexed(index) => {
                    index.sites(&kernel.file, number, plan.is_some(), &mut self.sites)?
                }
            };
            if kernel.unproven_table.is_some() {
                self.misfits += Misfits::among(sites, &kernel.image, bytes, start);
            }
            let moves = layout.order.as_ref().map_or(&[][..], |order| &order.moves);
            let patched = sites.patch(bytes, start, layout.slide(), moves);
            patched.ok_or_else(|| match &kernel.unproven_table {
                Some(table) => {
                    Error::from(ErrorKind::ForeignTable("its sites overlap".into())).about(table)
                }
                None => ErrorKind::BadSection("it lists places outside their pieces").into(),
            })
        })
    }
}

impl Patched for Reader<'_> {
    fn next_piece(&self) -> Option<Range<usize>> {
        let pieces = &self.loader.kernel.pieces[self.pieces.clone()];
        pieces.first().map(|piece| piece.offsets.clone())
    }

    fn read(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        while let Some(piece) = self
            .next_piece()
            .and_then(|it| bytes.split_off_mut(..it.len()))
        {
            self.read_one(piece, false)?;
        }
        Ok(())
    }
}
