//! Waiting for another thread, without depending on it.

use std::time::{Duration, Instant};

/// How long the main thread waits for a vCPU or a device before a request fails.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// Growing intervals: short while an answer is likely, and few for a thread that is stuck.
pub(crate) fn backoff() -> impl Iterator<Item = Duration> {
    let longer = |last: &Duration| Some((*last * 5 / 4).min(Duration::from_millis(10)));
    std::iter::successors(Some(Duration::from_micros(100)), longer)
}

/// Repeats `attempt` until it gives something, or `patience` has run out.
pub(crate) fn poll_until<T>(
    patience: Duration,
    mut attempt: impl FnMut() -> Option<T>,
) -> Option<T> {
    let started = Instant::now();
    for interval in backoff() {
        match attempt() {
            None if started.elapsed() < patience => std::thread::sleep(interval),
            result => return result,
        }
    }
    unreachable!("the intervals never end")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_is_stuck_for_a_second_is_asked_about_a_hundred_times() {
        assert!(backoff().take(4).sum::<Duration>() < Duration::from_millis(1));
        assert!(backoff().take(120).sum::<Duration>() > Duration::from_secs(1));
        assert_eq!(backoff().nth(1000), Some(Duration::from_millis(10)));
    }
}
