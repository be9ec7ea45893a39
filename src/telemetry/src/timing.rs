//! How long an operation takes. No clock is read unless the metrics have a reader.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

static IS_ON: AtomicBool = AtomicBool::new(false);

/// Makes every [`Stopwatch`] of this process run from now on.
pub fn start_timing() {
    IS_ON.store(true, Relaxed);
}

/// The start of an operation. The default has not started, and times nothing.
#[derive(Debug, Default, Clone, Copy)]
pub struct Stopwatch(Option<Instant>);

impl Stopwatch {
    /// Reads the clock only after [`start_timing`].
    #[inline]
    pub fn start() -> Self {
        Self(IS_ON.load(Relaxed).then(Instant::now))
    }
}

/// The shortest, longest and total time of an operation since the last report.
#[derive(Debug, Default)]
pub struct Timing {
    /// Inverted, so that 0 means none. All three are nanoseconds, since many operations take less
    /// than the microsecond that is reported.
    shortest: AtomicU64,
    longest: AtomicU64,
    total: AtomicU64,
}

impl Timing {
    /// Does `work` as one operation.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let stopwatch = Stopwatch::start();
        let result = work();
        self.record(stopwatch);
        result
    }

    /// Notes an operation that ends now.
    #[inline]
    pub fn record(&self, stopwatch: Stopwatch) {
        if let Some(start) = stopwatch.0 {
            self.add(start.elapsed().as_nanos().try_into().unwrap_or(u64::MAX));
        }
    }

    fn add(&self, nanoseconds: u64) {
        // A new record is rare, and a load is much cheaper than the update.
        for (record, value) in [(&self.shortest, !nanoseconds), (&self.longest, nanoseconds)] {
            if record.load(Relaxed) < value {
                record.fetch_max(value, Relaxed);
            }
        }
        self.total.fetch_add(nanoseconds, Relaxed);
    }

    /// The shortest, longest and total microseconds, which then start again from 0.
    pub fn take(&self) -> [u64; 3] {
        let [shortest, longest, total] =
            [&self.shortest, &self.longest, &self.total].map(|it| it.swap(0, Relaxed));
        [(!shortest).min(longest), longest, total].map(|it| it / 1000)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn operations_shorter_than_a_microsecond_add_up() {
        let timing = Timing::default();
        for nanoseconds in [7000, 2000, 3000] {
            timing.add(nanoseconds);
        }
        assert_eq!(timing.take(), [2, 7, 12]);
        assert_eq!(timing.take(), [0; 3]);
        (0..10).for_each(|_| timing.add(400));
        assert_eq!(timing.take(), [0, 0, 4]);
    }

    #[test]
    fn nothing_is_timed_until_timing_starts() {
        let timing = Timing::default();
        let rest = || timing.time(|| std::thread::sleep(Duration::from_millis(2)));
        rest();
        assert_eq!(timing.take(), [0; 3]);
        start_timing();
        rest();
        assert!(timing.take().iter().all(|&it| it >= 2000));
    }
}
