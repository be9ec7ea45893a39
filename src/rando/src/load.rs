//! Writing a kernel into guest memory.
//!
//! Page faults cost far more than relocation does. So the kernel is read straight into huge pages,
//! on several threads, and each piece is patched while it is still in the cache.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Mutex;
use std::thread;

use jumpjack_base::spawn_beside;

use crate::address::SLOT_SIZE;
use crate::buffer::{PIECE, fault_in};
use crate::bytes::index;
use crate::error::{Error, ErrorKind, Result};
use crate::file::KernelFile;
use crate::image::copy_extents;
use crate::kernel::Kernel;
use crate::layout::Layout;
use crate::shuffle::{self, Part, Rebuilt, Shuffle};
use crate::table::Misfits;
use crate::watch::{Step, Watcher, timed};
use crate::{PhysAddr, PhysRange};

/// One thread fills a whole huge page, so that no two wait for the same fault.
const PAGE: usize = index(SLOT_SIZE);
/// More threads than this only queue for memory bandwidth.
const MAX_THREADS: usize = 4;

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
}

impl GuestRam for [u8] {
    fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
        self.get_mut(index(range.start.0)..index(range.end.0))
    }
}

/// A part of the image that one thread writes.
#[derive(Clone, Copy)]
enum Job {
    Copy,
    Rebuild(Rebuilt),
}

struct Loader<'a> {
    kernel: &'a Kernel,
    layout: &'a Layout,
    shuffle: Option<Shuffle<'a>>,
    watcher: Option<Watcher<'a>>,
}

impl Kernel {
    /// Writes the kernel into `memory` as `layout` says, and returns its entry point.
    ///
    /// A relocation table from another build is detected here: its sites do not hold addresses.
    pub fn load(&self, layout: &Layout, memory: &mut (impl GuestRam + ?Sized)) -> Result<PhysAddr> {
        self.load_with(layout, memory, useful_threads(), None)
    }

    /// As [`Kernel::load`], and tells `watcher` where the time goes.
    pub fn load_watched(
        &self,
        layout: &Layout,
        memory: &mut (impl GuestRam + ?Sized),
        watcher: Watcher,
    ) -> Result<PhysAddr> {
        self.load_with(layout, memory, useful_threads(), Some(watcher))
    }

    /// As [`Kernel::load`], on at most `threads` threads, the calling one included.
    pub fn load_on_threads(
        &self,
        layout: &Layout,
        memory: &mut (impl GuestRam + ?Sized),
        threads: usize,
    ) -> Result<PhysAddr> {
        self.load_with(layout, memory, threads, None)
    }

    fn load_with(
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
        self.filled_ranges(layout)
            .into_iter()
            .for_each(|range| memory.will_fill(range));
        let image = memory
            .bytes_mut(base..base + self.image.size as u64)
            .ok_or(ErrorKind::ForeignLayout)?;
        let misfits = Loader {
            kernel: self,
            layout,
            shuffle,
            watcher,
        }
        .write(image, threads)
        .map_err(|error| self.file.blame(error))?;
        if let Some(table) = &self.unproven_table {
            misfits
                .judge(self.slid_sites())
                .map_err(|error| error.about(table))?;
        }
        Ok(base + self.image.entry as u64)
    }

    /// The runs of huge pages that `layout` fills with more than a sliver of the kernel.
    pub fn filled_ranges(&self, layout: &Layout) -> Vec<PhysRange> {
        let mut runs: Vec<PhysRange> = Vec::new();
        for page in (0..self.image.size).step_by(PAGE) {
            let overlap = |offsets: &Range<usize>| {
                offsets
                    .end
                    .min(page + PAGE)
                    .saturating_sub(offsets.start.max(page))
            };
            if self
                .extents
                .iter()
                .map(|extent| overlap(&extent.offsets))
                .sum::<usize>()
                < PIECE
            {
                continue;
            }
            let start = layout.range().start + page as u64;
            match runs.last_mut() {
                Some(run) if run.end == start => run.end = start + SLOT_SIZE,
                _ => runs.push(start..start + SLOT_SIZE),
            }
        }
        runs
    }
}

fn useful_threads() -> usize {
    let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count() as usize);
    cores.min(MAX_THREADS)
}

impl Loader<'_> {
    fn time<T>(&self, step: Step, work: impl FnOnce() -> T) -> T {
        timed(self.watcher, step, work)
    }

    fn write(&self, image: &mut [u8], threads: usize) -> Result<Misfits> {
        let jobs = self.jobs(image.len());
        let mut misfits = self.run(&jobs, image, threads)?;
        // A site across the line between two jobs was whole in neither.
        for cut in jobs.iter().skip(1).map(|(offsets, _)| offsets.start) {
            let end = image.len() + 1;
            misfits += self.patch(image, 0, |width| {
                (cut + 1).saturating_sub(width)..cut.min(end.saturating_sub(width))
            });
        }
        if let Some(shuffle) = &self.shuffle {
            self.time(Step::Tables, || shuffle.finish(image))?;
        }
        Ok(misfits)
    }

    /// Cuts the image into jobs, in ascending order.
    fn jobs(&self, size: usize) -> Vec<(Range<usize>, Job)> {
        let mut jobs = Vec::new();
        let mut done = 0;
        let rebuilt = self
            .kernel
            .plan
            .iter()
            .flat_map(shuffle::Plan::rebuilt_ranges);
        for (offsets, what) in rebuilt
            .map(|(offsets, what)| (offsets, Some(what)))
            .chain([(size..size, None)])
        {
            while done < offsets.start {
                let end = (done + 1).next_multiple_of(PAGE).min(offsets.start);
                jobs.push((done..end, Job::Copy));
                done = end;
            }
            done = offsets.end;
            jobs.extend(what.map(|what| (offsets, Job::Rebuild(what))));
        }
        jobs
    }

    fn run(
        &self,
        jobs: &[(Range<usize>, Job)],
        mut image: &mut [u8],
        threads: usize,
    ) -> Result<Misfits> {
        let cut_out = jobs.iter().map(move |(offsets, job)| {
            let window = image
                .split_off_mut(..offsets.len())
                .expect("the jobs add up to the image");
            (window, offsets.start, *job)
        });
        // The longest first, so that the threads end together.
        let mut queue: Vec<_> = cut_out.collect();
        queue.sort_by_key(|(window, _, job)| match job {
            Job::Rebuild(_) => Reverse(window.len()),
            Job::Copy => Reverse(0),
        });
        let queue = Mutex::new(queue.into_iter());
        let read_patched = |window: &mut [u8], start| self.fill(window, start, false).map(drop);
        let work = || {
            let mut misfits = Misfits::default();
            let mut scratch = shuffle::Scratch::default();
            loop {
                let next = queue.lock().expect("no job runs under the lock").next();
                match (next, &self.shuffle) {
                    (None, _) => return Ok::<_, Error>(misfits),
                    (Some((window, start, Job::Rebuild(what))), Some(shuffle)) => {
                        let part = Part {
                            window,
                            start,
                            read_patched: &read_patched,
                            watcher: self.watcher,
                            scratch: &mut scratch,
                        };
                        shuffle.rebuild(what, part)?
                    }
                    (Some((window, start, _)), _) => misfits += self.copy(window, start)?,
                }
            }
        };
        thread::scope(|scope| {
            // Where no thread can be had, the caller does all the work.
            let helpers =
                (1..threads.min(jobs.len())).filter_map(|_| spawn_beside(scope, work).ok());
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

    fn copy(&self, window: &mut [u8], start: usize) -> Result<Misfits> {
        if self
            .kernel
            .extents
            .iter()
            .any(|extent| extent.offsets.contains(&start))
        {
            self.time(Step::Copy, || fault_in(window));
        }
        self.fill(window, start, true)
    }

    /// Reads the kernel's bytes from offset `start` into `window`, and patches the sites that lie
    /// wholly in it. Zeros are skipped only if the window `is_zero` already.
    fn fill(&self, window: &mut [u8], start: usize, is_zero: bool) -> Result<Misfits> {
        let extents = if is_zero {
            &self.kernel.extents
        } else {
            &self.kernel.image.segments
        };
        let mut misfits = Misfits::default();
        for from in (0..window.len()).step_by(PIECE) {
            let to = window.len().min(from + PIECE);
            let (file, piece) = (&self.kernel.file, &mut window[from..to]);
            self.time(Step::Copy, || {
                copy_extents(file, extents, piece, start + from)
            })?;
            let ending_here = |width: usize| {
                start + (from + 1).saturating_sub(width)..start + (to + 1).saturating_sub(width)
            };
            if self.kernel.table.is_some() {
                misfits += self.time(Step::Relocate, || self.patch(window, start, ending_here));
            }
        }
        Ok(misfits)
    }

    fn patch(
        &self,
        window: &mut [u8],
        start: usize,
        chosen: impl Fn(usize) -> Range<usize>,
    ) -> Misfits {
        if let Some(shuffle) = &self.shuffle {
            shuffle.patch(window, start, chosen(4));
        }
        let slide = |table: &crate::table::Table| {
            table.apply(
                &self.kernel.image,
                self.layout.slide(),
                window,
                start,
                chosen,
            )
        };
        self.kernel.table.as_ref().map(slide).unwrap_or_default()
    }
}
