//! Timestamps of one boot: the monitor's phases, and the markers that the guest writes.
//! docs/tracing.md gives the file's format.

use std::fmt::Write;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

use crate::LineSink;

/// The I/O port to which a guest writes its markers, a byte each.
pub const MARKER_PORT: u16 = 0xf4;
/// A guest can write markers for ever, and a trace keeps only so many.
pub const MAX_MARKERS: usize = 4096;

/// The time on `CLOCK_MONOTONIC`, which `perf` and other processes can read too.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic)
        .try_into()
        .unwrap_or_default()
}

/// Whether this runs on QEMU's software processor, whose times say nothing of real hardware.
pub fn clock_is_emulated() -> bool {
    const HYPERVISOR_NAME: u32 = 0x4000_0000;
    std::arch::x86_64::__cpuid(HYPERVISOR_NAME)
        .ebx
        .to_le_bytes()
        == *b"TCGT"
}

/// Where timestamps go. The default keeps none, and reads no clock.
#[derive(Debug, Clone, Default)]
pub struct Trace(Option<Arc<Recorder>>);

#[derive(Debug)]
struct Recorder {
    began: Instant,
    /// The same moment, as [`now`] gives it.
    began_at: Duration,
    phases: Mutex<Vec<Phase>>,
    output: Mutex<Output>,
}

#[derive(Debug)]
struct Phase {
    name: &'static str,
    thread: std::thread::ThreadId,
    started: Instant,
    ended: Instant,
}

#[derive(Debug)]
struct Output {
    sink: LineSink,
    markers: usize,
}

impl Trace {
    /// Adds to a file or a FIFO.
    pub fn to_file(path: &Path) -> Result<Self> {
        let sink = LineSink::open(path)
            .context(|| format!("cannot open the trace file \"{}\"", path.display()))?;
        Ok(Self(Some(Arc::new(Recorder {
            began: Instant::now(),
            began_at: now(),
            phases: Mutex::default(),
            output: Mutex::new(Output { sink, markers: 0 }),
        }))))
    }

    /// Whether anything is kept.
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Does `work` as a part of the phase `name`.
    pub fn time<T>(&self, name: &'static str, work: impl FnOnce() -> T) -> T {
        let started = self.is_on().then(Instant::now);
        let result = work();
        started.inspect(|&started| self.ended(name, started));
        result
    }

    /// Notes that this thread has been in the phase `name` since `started`.
    pub fn ended(&self, name: &'static str, started: Instant) {
        if let Some(recorder) = &self.0 {
            recorder.note(name, started, Instant::now());
        }
    }

    /// Notes the first phase, which began with the trace.
    pub fn ended_first(&self, name: &'static str, ended: Instant) {
        if let Some(recorder) = &self.0 {
            recorder.note(name, recorder.began, ended);
        }
    }

    /// Drops the phases so far, which were of work that no boot will use.
    pub fn forget_phases(&self) {
        if let Some(recorder) = &self.0 {
            lock(&recorder.phases).clear();
        }
    }

    /// Writes out the phases so far. Until then they cost no system call.
    pub fn write_phases(&self) {
        let Some(recorder) = &self.0 else { return };
        let nanoseconds = |moment| (recorder.began_at + (moment - recorder.began)).as_nanos();
        let mut phases = std::mem::take(&mut *lock(&recorder.phases));
        phases.sort_by_key(|phase| phase.started);
        let (mut text, mut threads) = (String::new(), Vec::new());
        for phase in phases {
            if !threads.contains(&phase.thread) {
                threads.push(phase.thread);
            }
            let thread = threads.iter().take_while(|&&it| it != phase.thread).count();
            let (name, start, end) = (
                phase.name,
                nanoseconds(phase.started),
                nanoseconds(phase.ended),
            );
            let _ = writeln!(
                text,
                r#"{{"phase":"{name}","thread":{thread},"start_ns":{start},"end_ns":{end}}}"#
            );
        }
        lock(&recorder.output).sink.write(text.as_bytes());
    }

    /// Notes a byte that the guest has just written to [`MARKER_PORT`].
    pub fn marker(&self, marker: u8) {
        let Some(recorder) = &self.0 else { return };
        let at = now().as_nanos();
        let mut output = lock(&recorder.output);
        let line = match output.markers {
            ..MAX_MARKERS => format!("{{\"marker\":{marker},\"at_ns\":{at}}}\n"),
            MAX_MARKERS => "{\"markers_lost\":true}\n".into(),
            _ => return,
        };
        output.markers += 1;
        output.sink.write(line.as_bytes());
    }
}

impl Recorder {
    fn note(&self, name: &'static str, started: Instant, ended: Instant) {
        let thread = std::thread::current().id();
        lock(&self.phases).push(Phase {
            name,
            thread,
            started,
            ended,
        });
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_markers_leaves_a_bounded_file_that_says_so() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let trace = Trace::to_file(file.path()).unwrap();
        (0..3 * MAX_MARKERS).for_each(|_| trace.marker(7));
        let text = std::fs::read_to_string(&file).unwrap();
        assert_eq!(text.lines().count(), MAX_MARKERS + 1);
        assert!(text.starts_with("{\"marker\":7,") && text.ends_with("{\"markers_lost\":true}\n"));
    }
}
