//! Virtio 1.2 devices on the MMIO transport. Each is served by a thread of its own.
//!
//! The driver is not trusted. One that breaks the rules of a queue gets its device stopped until it
//! resets it; a request that is merely wrong gets an error status.

pub(crate) mod balloon;
pub(crate) mod block;
pub(crate) mod buffers;
pub(crate) mod entropy;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
pub(crate) mod mmio;
pub(crate) mod net;
mod ring;
#[cfg(any(test, feature = "fuzzing"))]
mod test_driver;
pub(crate) mod vsock;

use std::any::Any;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use jumpjack_telemetry::Counts;
use ring::Ring;
use serde_json::Value;

/// How the driver broke the rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Violation(&'static str);

/// What a device is, apart from its transport. It holds no request from one turn to the next.
pub(crate) trait Device: Any + Send {
    fn description(&self) -> Description;

    /// Its configuration space.
    fn config(&self) -> Vec<u8>;

    /// The driver has written to its configuration space.
    fn write_config(&mut self, _offset: u32, _value: u32) {}

    /// The driver is up, with these features.
    fn activate(&mut self, _features: u64) {}

    /// Its host events are readable.
    fn on_host_event(&mut self) {}

    /// Does the work that is waiting. `rings` is empty unless the driver is up.
    fn process(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Violation>;

    /// What, besides the doorbell, brings its next turn. Asked after each one.
    fn next_turn(&mut self) -> NextTurn;

    /// Forgets all that the driver knew of.
    fn reset(&mut self) {}

    /// Hands the host what it is still owed, once the guest has ended.
    fn finish(&mut self) {}

    /// What a snapshot needs beyond its configuration and its queues.
    fn save(&self) -> Value;

    fn restore(&mut self, saved: &Value) -> serde_json::Result<()>;
}

#[derive(Default, Clone, Copy)]
pub(crate) struct NextTurn {
    deadline: Option<Instant>,
    on_host_event: bool,
}

impl NextTurn {
    fn at(deadline: Option<Instant>) -> Self {
        Self {
            deadline,
            on_host_event: false,
        }
    }
}

/// What never changes about a device.
pub(crate) struct Description {
    /// The key of its metrics.
    group: &'static str,
    /// Where a machine can have several of its kind.
    id: Option<String>,
    kind: u32,
    /// Its own feature bits; the transport adds the common ones.
    features: u64,
    queues: usize,
    /// Readable when the host's side has work for it.
    host_events: Option<Arc<dyn AsFd + Send + Sync>>,
    /// Works without the device's lock, which a slow disk can hold for long.
    take_counts: Box<dyn Fn() -> Counts + Send + Sync>,
}

impl Description {
    /// For logs and for its thread.
    pub fn name(&self) -> String {
        match &self.id {
            Some(id) => format!("{} {}", self.group, id.escape_default()),
            None => self.group.into(),
        }
    }
}
