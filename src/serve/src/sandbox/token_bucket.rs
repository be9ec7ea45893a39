//! The rate limit on a sandbox's log.

use tokio::time::Instant;

/// In bytes of log. A sandbox may print a burst of `BURST`, and then `RATE` each second.
const BURST: f64 = 4e6;
const RATE: f64 = 1e6;

pub struct TokenBucket {
    bytes: f64,
    counted_at: Instant,
}

impl TokenBucket {
    pub fn full(now: Instant) -> Self {
        Self {
            bytes: BURST,
            counted_at: now,
        }
    }

    /// Takes all of `bytes`, or refuses and takes nothing.
    pub fn take(&mut self, bytes: usize, now: Instant) -> bool {
        let waited = now - std::mem::replace(&mut self.counted_at, now);
        self.bytes = (self.bytes + RATE * waited.as_secs_f64()).min(BURST);
        let has_enough = bytes as f64 <= self.bytes;
        if has_enough {
            self.bytes -= bytes as f64;
        }
        has_enough
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_burst_then_a_rate_and_a_long_silence_earns_only_one_more_burst() {
        let start = Instant::now();
        let mut bucket = TokenBucket::full(start);
        let kilobytes_taken = [0, 0, 500, 2500, 3_600_000].map(|milliseconds| {
            let now = start + Duration::from_millis(milliseconds);
            assert!(!bucket.take(4_000_001, now));
            (0..9000).filter(|_| bucket.take(1000, now)).count()
        });
        assert_eq!(kilobytes_taken, [4000, 0, 500, 2000, 4000]);
    }
}
