//! The function server: Lambda's API in front, and behind it a pool of microVMs for each function.
//!
//! A call goes from `front` to its function's `pool`, which queues it for a `sandbox`. Every sandbox
//! is booted on its own, so that none shares its kernel's layout. The `catalog` has the functions, from
//! the config file and from deployers, and rolls a pool over to each new `revision`. A function with
//! `tolerate` has `replicas` in place of a pool's interchangeable sandboxes.
#![forbid(unsafe_code)]

mod budget;
mod call;
mod catalog;
mod deployment;
mod events;
mod front;
mod host;
mod json_text;
mod log;
mod metrics;
mod plan;
mod pool;
mod replicas;
mod revision;
mod sandbox;
mod server;
mod settings;
mod start;
mod usage;

#[cfg(feature = "fuzzing")]
pub use front::samples::{SIGNED_REQUEST, is_admitted};
#[cfg(feature = "fuzzing")]
pub use replicas::fuzzing::{replica_state, replica_states};
pub use settings::CommandLine;
pub use start::{run, second_half};
