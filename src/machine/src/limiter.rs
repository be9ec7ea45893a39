//! Rate limiters: a token bucket for bytes, and one for operations.

use std::time::{Duration, Instant};

use jumpjack_telemetry::Counter;

use crate::snapshot::schema::virtio as schema;

/// A throttled device rests this long, so that it wakes for a batch and not for each request.
const REST: Duration = Duration::from_millis(10);
/// A longer wait is looked at again after this, which keeps the clock from overflowing.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// A bucket that starts full. With a `size` or a `refill_ms` of 0 it limits nothing.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct TokenBucket {
    /// The tokens that it holds.
    pub size: u64,
    /// How long it takes to fill from empty.
    pub refill_ms: u64,
    /// Extra tokens, spent first and never refilled.
    pub one_time_burst: u64,
}

/// The limits on a stream of requests. In an update, a bucket that is `None` stays as it is.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct RateLimit {
    /// A token is a byte.
    pub bandwidth: Option<TokenBucket>,
    /// A token is a request.
    pub ops: Option<TokenBucket>,
}

/// What a bucket has given out.
#[derive(Debug, Default, Clone, Copy)]
struct Spent {
    burst: u64,
    /// The time until it is full again. A request larger than the bucket takes it past empty.
    debt_ns: u64,
}

#[derive(Default)]
struct Bucket {
    limit: TokenBucket,
    spent: Spent,
}

impl Bucket {
    fn is_on(&self) -> bool {
        self.limit.size > 0 && self.limit.refill_ms > 0
    }

    fn refill_ns(&self) -> u64 {
        self.limit.refill_ms.saturating_mul(1_000_000)
    }

    /// What `tokens` take from the burst, and the time that the rest take to come back.
    fn price(&self, tokens: u64) -> (u64, u64) {
        let burst = tokens.min(self.limit.one_time_burst.saturating_sub(self.spent.burst));
        let time =
            u128::from(tokens - burst) * u128::from(self.refill_ns()) / u128::from(self.limit.size);
        (burst, time.try_into().unwrap_or(u64::MAX))
    }

    fn wait(&self, tokens: u64) -> Duration {
        let (burst, time) = self.price(tokens);
        // More than the bucket holds is let through once it is full.
        let shortfall = self
            .spent
            .debt_ns
            .saturating_sub(self.refill_ns().saturating_sub(time));
        if burst == tokens || shortfall == 0 {
            return Duration::ZERO;
        }
        // Resting until the bucket overflows would waste some of the rate.
        let rest = REST.min(Duration::from_nanos(self.spent.debt_ns / 2));
        Duration::from_nanos(shortfall).clamp(rest, LONGEST_WAIT)
    }

    fn spend(&mut self, tokens: u64) {
        let (burst, time) = self.price(tokens);
        self.spent.burst += burst;
        self.spent.debt_ns = self.spent.debt_ns.saturating_add(time);
    }
}

pub(crate) struct Limiter {
    /// For bytes, and for operations.
    buckets: [Bucket; 2],
    refilled: Instant,
    retry: Option<Instant>,
    /// Whether the last operation that was counted had to wait.
    was_throttled: bool,
}

impl Limiter {
    pub fn new(limit: RateLimit) -> Self {
        let mut limiter = Self {
            buckets: Default::default(),
            refilled: Instant::now(),
            retry: None,
            was_throttled: false,
        };
        limiter.update(limit);
        limiter
    }

    /// A bucket that is given starts afresh.
    pub fn update(&mut self, limit: RateLimit) {
        for (bucket, limit) in self.buckets.iter_mut().zip([limit.bandwidth, limit.ops]) {
            if let Some(limit) = limit {
                (bucket.limit, bucket.spent) = (limit, Spent::default());
            }
        }
    }

    /// Pays for one operation of `bytes`, if it can.
    pub fn admit(&mut self, bytes: usize) -> bool {
        let can_pay = self.can_pay(bytes);
        if can_pay {
            self.pay(bytes);
        }
        can_pay
    }

    /// Counts the answer that [`Limiter::admit`] or [`Limiter::can_pay`] has just given: a refusal in
    /// `throttled`, and the end of a wait in `released`.
    pub fn count(&mut self, throttled: &Counter, released: &Counter) {
        let is_throttled = self.retry.is_some();
        if is_throttled {
            throttled.bump();
        } else if self.was_throttled {
            released.bump();
        }
        self.was_throttled = is_throttled;
    }

    /// As [`Limiter::admit`] and then [`Limiter::count`].
    pub fn admit_counting(
        &mut self,
        bytes: usize,
        throttled: &Counter,
        released: &Counter,
    ) -> bool {
        let is_admitted = self.admit(bytes);
        self.count(throttled, released);
        is_admitted
    }

    /// If not, [`Limiter::retry`] says when to ask again.
    pub fn can_pay(&mut self, bytes: usize) -> bool {
        self.retry = None;
        !self.buckets.iter().any(Bucket::is_on) || self.can_pay_at(bytes, Instant::now())
    }

    fn can_pay_at(&mut self, bytes: usize, now: Instant) -> bool {
        let passed = now
            .duration_since(self.refilled)
            .as_nanos()
            .try_into()
            .unwrap_or(u64::MAX);
        self.refilled = now;
        let mut wait = Duration::ZERO;
        for (bucket, tokens) in self.charges(bytes) {
            bucket.spent.debt_ns = bucket.spent.debt_ns.saturating_sub(passed);
            wait = wait.max(bucket.wait(tokens));
        }
        self.retry = (!wait.is_zero()).then(|| now + wait);
        self.retry.is_none()
    }

    /// Pays for one operation of `bytes`, on credit if need be.
    pub fn pay(&mut self, bytes: usize) {
        self.charges(bytes)
            .for_each(|(bucket, tokens)| bucket.spend(tokens));
    }

    fn charges(&mut self, bytes: usize) -> impl Iterator<Item = (&mut Bucket, u64)> {
        self.buckets
            .iter_mut()
            .zip([bytes as u64, 1])
            .filter(|(bucket, _)| bucket.is_on())
    }

    /// When the operation that was refused in this turn should be tried again.
    pub fn retry(&mut self) -> Option<Instant> {
        self.retry.take()
    }

    pub fn save(&self) -> schema::Limiter {
        let save = |Spent { burst, debt_ns }| schema::Bucket { burst, debt_ns };
        self.buckets.each_ref().map(|bucket| save(bucket.spent))
    }

    pub fn restore(&mut self, saved: &schema::Limiter) {
        for (bucket, &schema::Bucket { burst, debt_ns }) in self.buckets.iter_mut().zip(saved) {
            bucket.spent = Spent { burst, debt_ns };
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn bucket(size: u64, refill_ms: u64, one_time_burst: u64) -> Option<TokenBucket> {
        Some(TokenBucket {
            size,
            refill_ms,
            one_time_burst,
        })
    }

    fn bytes(bandwidth: Option<TokenBucket>) -> RateLimit {
        RateLimit {
            bandwidth,
            ops: None,
        }
    }

    /// The milliseconds at which requests of these sizes pass, each as early as it may.
    fn times(limiter: &mut Limiter, sizes: &[usize]) -> Vec<u128> {
        let (start, mut now) = (limiter.refilled, limiter.refilled);
        let pass = |&size: &usize| {
            while !limiter.can_pay_at(size, now) {
                now = limiter.retry().unwrap();
            }
            limiter.pay(size);
            (now - start).as_millis()
        };
        sizes.iter().map(pass).collect()
    }

    #[test]
    fn the_burst_and_a_full_bucket_go_at_once_and_the_rest_at_the_rate() {
        let mut limiter = Limiter::new(bytes(bucket(1000, 1000, 700)));
        assert_eq!(times(&mut limiter, &[500; 6]), [0, 0, 0, 300, 800, 1300]);
    }

    #[test]
    fn a_request_larger_than_the_bucket_passes_and_is_paid_off() {
        let mut limiter = Limiter::new(bytes(bucket(1000, 100, 0)));
        assert_eq!(times(&mut limiter, &[3000, 500, 3000]), [0, 250, 350]);
    }

    #[test]
    fn both_buckets_must_have_tokens() {
        let mut limiter = Limiter::new(RateLimit {
            bandwidth: bucket(1000, 1000, 0),
            ops: bucket(2, 100, 0),
        });
        assert_eq!(times(&mut limiter, &[1, 1, 1, 1000]), [0, 0, 50, 100]);
    }

    #[test]
    fn small_requests_get_the_whole_rate_of_a_small_bucket() {
        let mut limiter = Limiter::new(bytes(bucket(100, 1, 0)));
        assert_eq!(times(&mut limiter, &[10; 10_000]).last(), Some(&999));
    }

    #[test]
    fn an_update_leaves_alone_starts_afresh_or_switches_off() {
        let mut limiter = Limiter::new(bytes(bucket(10, 1_000_000, 0)));
        assert!(limiter.admit(10));
        limiter.update(RateLimit::default());
        assert!(!limiter.admit(10));
        limiter.update(bytes(bucket(10, 1_000_000, 0)));
        assert!(limiter.admit(10) && !limiter.admit(10));
        limiter.update(bytes(bucket(0, 0, 0)));
        assert!(limiter.admit(usize::MAX) && limiter.admit(usize::MAX));
    }

    #[test]
    fn a_restored_limiter_gives_no_second_burst() {
        let limit = bytes(bucket(1, 1_000_000, 100));
        let (mut first, mut second) = (Limiter::new(limit), Limiter::new(limit));
        assert!(first.admit(101));
        second.restore(&first.save());
        assert!(!second.admit(50));
    }

    proptest! {
        #[test]
        fn no_setting_overflows(size: u64, refill: u64, burst: u64, sizes: Vec<usize>) {
            let mut limiter = Limiter::new(bytes(bucket(size, refill, burst)));
            for size in sizes {
                prop_assert_eq!(limiter.admit(size), limiter.retry().is_none());
            }
        }
    }
}
