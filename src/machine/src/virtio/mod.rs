//! Virtio 1.2 devices, in three layers:
//!
//! - A [`Device`] serves requests, and knows nothing of registers.
//! - The [`core`] holds what all devices have: the status, the features and the queues.
//! - A [`transport`] turns the guest's register accesses into calls of the core, and delivers interrupts.
//!
//! Each device has a thread of its own, which runs a [`worker`].
//!
//! The driver is not trusted. One that breaks the rules of a queue gets its device stopped until it
//! resets it; a request that is merely wrong gets an error status.

pub(crate) mod balloon;
pub(crate) mod block;
pub(crate) mod buffers;
pub(crate) mod core;
#[cfg(test)]
mod count_tests;
mod device;
pub(crate) mod entropy;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
pub(crate) mod mem;
pub(crate) mod net;
pub(crate) mod pmem;
mod ring;
pub(crate) mod set;
#[cfg(any(test, feature = "fuzzing"))]
mod test_driver;
#[cfg(any(test, feature = "fuzzing"))]
mod test_pci;
pub(crate) mod transport;
pub(crate) mod vhost;
pub(crate) mod vsock;
pub(crate) mod worker;

pub(crate) use self::core::{CoreCount, CoreNames};
pub(crate) use device::{Description, Device, NextTurn, device_id};
use ring::Violation;
