//! Rate limiters, and `entropy`, which has nothing else.

use jumpjack_machine::{Entropy, RateLimit, TokenBucket};
use serde::{Deserialize, Serialize};

use super::Body;

// Firecracker lets unknown fields through here, so clients may send some.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(expecting = "a token bucket object")]
pub struct BucketBody {
    pub size: u64,
    pub one_time_burst: Option<u64>,
    pub refill_time: u64,
}

impl From<BucketBody> for TokenBucket {
    fn from(body: BucketBody) -> Self {
        Self {
            size: body.size,
            refill_ms: body.refill_time,
            one_time_burst: body.one_time_burst.unwrap_or(0),
        }
    }
}

#[derive(Default, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a rate limiter object")]
pub struct LimiterBody {
    pub bandwidth: Option<BucketBody>,
    pub ops: Option<BucketBody>,
}

impl LimiterBody {
    pub(crate) fn limit(body: Option<Self>) -> RateLimit {
        let Self { bandwidth, ops } = body.unwrap_or_default();
        RateLimit {
            bandwidth: bandwidth.map(Into::into),
            ops: ops.map(Into::into),
        }
    }

    /// What `current` is after a PATCH with `change`.
    pub(crate) fn patched(current: Option<Self>, change: Option<Self>) -> Option<Self> {
        let (current, change) = (current.unwrap_or_default(), change.unwrap_or_default());
        let is_on = |bucket: &BucketBody| bucket.size > 0 && bucket.refill_time > 0;
        let bandwidth = change.bandwidth.or(current.bandwidth).filter(is_on);
        let ops = change.ops.or(current.ops).filter(is_on);
        bandwidth.or(ops).map(|_| Self { bandwidth, ops })
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an entropy object")]
pub struct EntropyBody {
    pub rate_limiter: Option<LimiterBody>,
}

impl Body for EntropyBody {}

impl EntropyBody {
    pub(crate) fn device(&self) -> Entropy {
        let mut device = Entropy::default();
        device.limit = LimiterBody::limit(self.rate_limiter);
        device
    }
}
