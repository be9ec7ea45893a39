//! The virtio entropy device.

use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::ring::Ring;
use super::{CoreCount, CoreNames, Description, Device, NextTurn, Violation};
use crate::limiter::Limiter;
use crate::snapshot::schema::virtio as schema;
use crate::{Entropy, random_bytes};

pub(crate) const GROUP: &str = "entropy";
/// A device may fill less than the buffer. Linux asks for 64 bytes at a time.
const MOST_AT_ONCE: usize = 256;

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        entropy_bytes, entropy_event_count, host_rng_fails,
        entropy_rate_limiter_throttled, rate_limiter_event_count,
    }
}

pub(crate) const CORE_NAMES: CoreNames = &[
    (CoreCount::FailedActivations, "activate_fails"),
    (CoreCount::Stops, "entropy_event_fails"),
];

pub(crate) struct EntropyDevice {
    limiter: Limiter,
    counters: Arc<Counters>,
}

impl EntropyDevice {
    pub fn new(config: Entropy) -> Self {
        Self {
            limiter: Limiter::new(config.limit),
            counters: Arc::default(),
        }
    }
}

impl Device for EntropyDevice {
    fn description(&self) -> Description {
        let counters = self.counters.clone();
        Description {
            group: GROUP,
            name: None,
            kind: VIRTIO_ID_RNG,
            features: 0,
            queues: 1,
            host_events: None,
            take_counts: Box::new(move || counters.take()),
            core_names: CORE_NAMES,
        }
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn process(&mut self, rings: &mut [Ring], _features: u64) -> Result<(), Violation> {
        let [ring] = rings else { return Ok(()) };
        while let Some(mut request) = ring.next()? {
            let length = request.to_driver.len().min(MOST_AT_ONCE);
            if length == 0 {
                return Err(Violation("a request has no room for random bytes"));
            }
            let throttled = &self.counters.entropy_rate_limiter_throttled;
            let released = &self.counters.rate_limiter_event_count;
            if !self.limiter.admit_counting(length, throttled, released) {
                ring.put_back();
                break;
            }
            let Ok(bytes) = random_bytes::<MOST_AT_ONCE>() else {
                self.counters.host_rng_fails.bump();
                return Err(Violation("the host has no random bytes for it"));
            };
            request.to_driver.copy_from(&bytes[..length]);
            self.counters.entropy_event_count.bump();
            self.counters.entropy_bytes.add(length);
            ring.answer(request.head, length)?;
        }
        Ok(())
    }

    fn next_turn(&mut self) -> NextTurn {
        NextTurn::at(self.limiter.retry())
    }

    fn save(&self) -> schema::Device {
        schema::Device::Entropy(self.limiter.save())
    }

    fn restore(&mut self, saved: &schema::Device) -> Option<()> {
        let schema::Device::Entropy(limiter) = saved else {
            return None;
        };
        self.limiter.restore(limiter);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TokenBucket;
    use crate::virtio::test_driver::Driver;

    #[test]
    fn each_request_gets_new_bytes_until_the_limit() {
        let mut config = Entropy::default();
        config.limit.bandwidth = Some(TokenBucket {
            size: 300,
            refill_ms: 1 << 30,
            one_time_burst: 0,
        });
        let mut driver = Driver::new(EntropyDevice::new(config), 0);
        let buffers = [32, 1 << 20, 32].map(|size| driver.offer(0, &[], &[size]));
        assert_eq!(
            [0; 3].map(|_| driver.collect(0)),
            [Some(32), Some(MOST_AT_ONCE), None]
        );
        let [first, second, untouched] = buffers.map(|buffer| driver.read(buffer, 32));
        assert!(first != second && first != untouched && second != untouched);
    }
}
