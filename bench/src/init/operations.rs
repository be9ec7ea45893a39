//! The kernel operations that LEBench times, at its sizes.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use memmap2::{MmapMut, MmapOptions};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::samples;

const PAGE: usize = 4096;
/// A name, the pages, and the usual repetitions.
const SIZES: [(&str, usize, usize); 4] = [
    ("small", 1, 10_000),
    ("mid", 10, 10_000),
    ("big", 1000, 500),
    ("huge", 10_000, 50),
];
const FORKS: [(&str, usize, usize); 3] = [
    ("fork", 0, 1000),
    ("big fork", 6000, 200),
    ("huge fork", 12_000, 200),
];
const SWITCHES: u32 = 100;

struct Suite {
    percent: usize,
    csv: String,
}

/// Returns the CSV.
pub fn time_all(percent: usize) -> io::Result<String> {
    let csv = "OS Benchmark experiment\nTest Name:,guest,\n".into();
    let mut suite = Suite { percent, csv };
    suite.time("getpid", 10_000, || timed(|| Ok(rustix::process::getpid())))?;
    suite.time("context switch", 100, context_switch)?;
    for (name, pages, repetitions) in FORKS {
        let mut memory = MmapMut::map_anon((pages * PAGE).max(1))?;
        memory.fill(1);
        suite.time_with_child(name, repetitions, fork)?;
    }
    suite.time_with_child("thr create", 1000, thread)?;
    for (size, pages, repetitions) in SIZES {
        suite.files(size, pages, repetitions)?;
    }
    suite.waiting("", 10)?;
    suite.waiting(" big", 1000)?;
    Ok(suite.csv)
}

impl Suite {
    /// The first run is a warm-up: the host has yet to back the memory that it touches.
    fn repeat<T>(
        &self,
        usual: usize,
        mut once: impl FnMut() -> io::Result<T>,
    ) -> io::Result<Vec<T>> {
        once()?;
        (0..(usual * self.percent).div_ceil(100))
            .map(|_| once())
            .collect()
    }

    fn time(
        &mut self,
        name: &str,
        usual: usize,
        once: impl FnMut() -> io::Result<Duration>,
    ) -> io::Result<()> {
        self.csv += &samples::rows(name, self.repeat(usual, once)?);
        Ok(())
    }

    fn time_with_child(
        &mut self,
        name: &str,
        usual: usize,
        once: fn() -> io::Result<(Duration, Duration)>,
    ) -> io::Result<()> {
        let (parent, child) = self.repeat(usual, once)?.into_iter().unzip();
        self.csv += &samples::rows(name, parent);
        self.csv += &samples::rows(&format!("{name} Child"), child);
        Ok(())
    }

    fn files(&mut self, size: &str, pages: usize, usual: usize) -> io::Result<()> {
        let mut bytes = vec![1; pages * PAGE];
        let file = File::create_new(size)?;
        std::fs::remove_file(size)?;
        let write = || timed(|| file.write_all_at(&bytes, 0));
        self.time(&format!("{size} write"), usual, write)?;
        let read = || timed(|| file.read_exact_at(&mut bytes, 0));
        self.time(&format!("{size} read"), usual, read)?;

        // SAFETY: nothing changes the file from here on.
        let map = || unsafe { MmapOptions::new().len(pages * PAGE).map(&file) };
        let touch = |mapping: &[u8]| {
            Ok(black_box(
                mapping.iter().step_by(PAGE).fold(0, |all, byte| all | byte),
            ))
        };
        self.time(&format!("{size} mmap"), usual, || timed(map))?;
        self.time(&format!("{size} munmap"), usual, || {
            let mapping = map()?;
            touch(&mapping)?;
            timed(|| {
                drop(mapping);
                Ok(())
            })
        })?;
        self.time(&format!("{size} page fault"), usual, || {
            let mapping = map()?;
            timed(|| touch(&mapping))
        })
    }

    /// Every descriptor is ready.
    fn waiting(&mut self, suffix: &str, count: usize) -> io::Result<()> {
        const USUAL: usize = 5000;
        let ready = (0..count).map(|_| eventfd(1, EventfdFlags::empty()));
        let ready: Vec<OwnedFd> = ready.collect::<Result<_, _>>()?;
        self.time(&format!("select{suffix}"), USUAL, || select(&ready))?;

        let no_wait = Some(&Timespec::default());
        let mut list: Vec<_> = ready
            .iter()
            .map(|it| PollFd::new(it, PollFlags::IN))
            .collect();
        self.time(&format!("poll{suffix}"), USUAL, || {
            timed(|| Ok(poll(&mut list, no_wait)?))
        })?;

        let set = epoll::create(epoll::CreateFlags::empty())?;
        let (flags, data) = (epoll::EventFlags::IN, epoll::EventData::new_u64(0));
        ready
            .iter()
            .try_for_each(|it| epoll::add(&set, it, data, flags))?;
        let mut events = vec![epoll::Event { flags, data }; count];
        self.time(&format!("epoll{suffix}"), USUAL, || {
            timed(|| Ok(epoll::wait(&set, &mut events[..], no_wait)?))
        })
    }
}

/// What `operation` returns is dropped after the clock has stopped.
fn timed<T>(operation: impl FnOnce() -> io::Result<T>) -> io::Result<Duration> {
    let started = Instant::now();
    operation().map(|_result| started.elapsed())
}

fn select(descriptors: &[OwnedFd]) -> io::Result<Duration> {
    let mut set = [0_u64; libc::FD_SETSIZE / 64];
    let numbers = descriptors.iter().map(AsRawFd::as_raw_fd);
    for number in numbers
        .clone()
        .map(|number| number.cast_unsigned() as usize)
    {
        set[number / 64] |= 1 << (number % 64);
    }
    let (limit, none) = (numbers.max().unwrap_or(0) + 1, std::ptr::null_mut());
    timed(|| {
        // SAFETY: `set` has the layout of an `fd_set`, and the other pointers may be null.
        match unsafe { libc::select(limit, set.as_mut_ptr().cast(), none, none, none.cast()) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    })
}

/// Runs `child` in a new process.
fn forked(child: impl FnOnce() -> io::Result<()>) -> io::Result<Pid> {
    // SAFETY: this process has one thread.
    match unsafe { libc::fork() } {
        // SAFETY: it takes no pointers.
        0 => unsafe { libc::_exit(child().is_err().into()) },
        number => Pid::from_raw(number.max(0)).ok_or_else(io::Error::last_os_error),
    }
}

/// Until the call returns in the parent, and until it does in the child.
fn fork() -> io::Result<(Duration, Duration)> {
    let (mut reader, mut writer) = io::pipe()?;
    let started = Instant::now();
    let child = forked(|| writer.write_all(&started.elapsed().as_secs_f64().to_le_bytes()))?;
    let in_parent = started.elapsed();
    let mut in_child = [0; 8];
    drop(writer);
    reader.read_exact(&mut in_child)?;
    waitpid(Some(child), WaitOptions::empty())?;
    Ok((
        in_parent,
        Duration::from_secs_f64(f64::from_le_bytes(in_child)),
    ))
}

fn thread() -> io::Result<(Duration, Duration)> {
    let started = Instant::now();
    let thread = std::thread::Builder::new().spawn(move || started.elapsed())?;
    Ok((
        started.elapsed(),
        thread.join().expect("it only reads the clock"),
    ))
}

/// A byte goes to another process and back, on the guest's one processor.
fn context_switch() -> io::Result<Duration> {
    let ((mut their_input, mut ours), (mut our_input, mut theirs)) = (io::pipe()?, io::pipe()?);
    let child = forked(|| {
        (0..=SWITCHES).try_for_each(|_| {
            their_input.read_exact(&mut [0])?;
            theirs.write_all(&[0])
        })
    })?;
    drop(theirs);
    let mut exchange = || {
        ours.write_all(&[0])
            .and_then(|()| our_input.read_exact(&mut [0]))
    };
    exchange()?;
    let took = timed(|| (0..SWITCHES).try_for_each(|_| exchange()))?;
    waitpid(Some(child), WaitOptions::empty())?;
    Ok(took / (2 * SWITCHES))
}
