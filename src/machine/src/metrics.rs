//! What a machine has counted.

use std::collections::BTreeMap;

use jumpjack_telemetry::Counts;
use serde::Serialize;

use crate::virtio::{balloon, block, core, entropy, net, vsock};

/// Groups of counts, under the keys of Firecracker's metrics.
#[derive(Debug, Clone, Serialize)]
pub struct Metrics(BTreeMap<String, Counts>);

impl Default for Metrics {
    /// Every kind of device, so that a reader finds the same keys for every machine.
    fn default() -> Self {
        let groups = [
            (balloon::GROUP, balloon::Counters::default().take()),
            (block::GROUP, block::Counters::default().take()),
            (entropy::GROUP, entropy::Counters::default().take()),
            (net::GROUP, net::Counters::default().take()),
            (vsock::GROUP, vsock::Counters::default().take()),
        ];
        let mut metrics = Self(BTreeMap::new());
        for (group, counts) in groups {
            metrics.add(group, counts);
            metrics.add(group, core::Stops::default().take());
        }
        metrics.add("interrupts", core::Interrupts::default().take());
        metrics
    }
}

impl Metrics {
    /// Adds `counts` to those of `group`.
    pub fn add(&mut self, group: impl Into<String>, counts: Counts) {
        let totals = self.0.entry(group.into()).or_default();
        for (name, count) in counts {
            *totals.entry(name).or_default() += count;
        }
    }
}
