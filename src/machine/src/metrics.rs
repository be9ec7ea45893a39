//! What a machine has counted.

use std::collections::BTreeMap;

use jumpjack_telemetry::Counts;

use crate::arch::cpu;
use crate::arch::legacy::i8042;
use crate::console;
use crate::virtio::core::{CoreCounters, Interrupts};
use crate::virtio::{balloon, block, entropy, mem, net, pmem, vsock};

/// Groups of counts, under the keys of Firecracker's metrics.
#[derive(Debug, Clone)]
pub struct Metrics(BTreeMap<String, Counts>);

impl Default for Metrics {
    /// Every kind of device, so that a reader finds the same keys for every machine.
    fn default() -> Self {
        let mut metrics = Self(BTreeMap::new());
        macro_rules! add_kinds {
            ($($kind:ident),+) => {$(
                let own = $kind::Counters::default().take();
                metrics.add($kind::GROUP, CoreCounters::default().take($kind::CORE_NAMES, own));
            )+};
        }
        add_kinds!(balloon, block, entropy, mem, net, pmem, vsock);
        metrics.add("interrupts", Interrupts::default().take());
        metrics.add("vcpu", cpu::Counters::default().take());
        metrics.add("uart", console::Counters::default().take());
        metrics.add("i8042", i8042::Counters::default().take());
        metrics
    }
}

impl Metrics {
    /// Adds `counts` to those of `group`.
    pub fn add(&mut self, group: &str, counts: Counts) {
        let totals = self.0.entry(group.into()).or_default();
        for (name, count) in counts {
            *totals.entry(name).or_default() += count;
        }
    }

    /// Adds `counts` to the group of one device, and to that of its kind if the default has one.
    pub fn add_named(&mut self, kind: &str, name: &str, mut counts: Counts) {
        self.add(&format!("{kind}_{name}"), counts.clone());
        if self.0.contains_key(kind) {
            // Firecracker's tests require a kind's shortest and longest times to be 0.
            counts.retain(|name, _| !name.ends_with(".min_us") && !name.ends_with(".max_us"));
            self.add(kind, counts);
        }
    }

    /// Counts files that a drive could not be given, if the drive has reported under `block`.
    pub fn add_failed_updates(&mut self, drive: &str, count: u64) {
        if self.0.contains_key(&format!("{}_{drive}", block::GROUP)) {
            self.add_named(block::GROUP, drive, [("update_fails", count)].into());
        }
    }

    /// Each group, in the order of their keys.
    pub fn groups(&self) -> impl Iterator<Item = (&str, &Counts)> {
        self.0.iter().map(|(key, counts)| (key.as_str(), counts))
    }
}
