//! Virtio 1.2 devices on the MMIO transport. Each is served by a thread of its own.
//!
//! The driver is not trusted. One that breaks the rules of a queue gets its device stopped until it
//! resets it; a request that is merely wrong gets an error status.

pub(crate) mod block;
pub(crate) mod buffers;
pub(crate) mod mmio;
mod ring;
#[cfg(test)]
mod test_driver;
pub(crate) mod vsock;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ring::Ring;

/// How the driver broke the rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Violation(&'static str);

/// What a device is, apart from its transport.
pub(crate) trait Device: Send {
    fn description(&self) -> Description;

    /// Its configuration space.
    fn config(&self) -> Vec<u8>;

    /// Does the work that is waiting. `rings` is empty unless the driver is up.
    fn process(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Violation>;

    /// Forgets all that the driver knew of.
    fn reset(&mut self) {}

    /// Hands the host what it is still owed, once the guest has ended.
    fn finish(&mut self) {}

    /// When `process` must be called even if nothing happens.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}

/// What never changes about a device.
pub(crate) struct Description {
    /// For logs and for its thread.
    name: String,
    kind: u32,
    /// Its own feature bits; the transport adds the common ones.
    features: u64,
    queues: usize,
    /// Readable when the host's side has work for it.
    host_events: Option<Arc<OwnedFd>>,
}
