//! Replicated functions: 2t + 1 sandboxes that get every call in one order, and are outvoted and replaced.
//!
//! The `group` decides, and the `controller` carries that out with sandboxes, callers and the `journal`.

pub mod archive;
mod controller;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod group;
mod history;
pub mod journal;
mod pace;
mod reporting;
#[cfg(test)]
mod simulation;
mod stamp;
pub mod state;
mod vote;

pub use controller::{Controller, StateRequest};
pub use group::Event;
pub use vote::{Input, Operation, Said, Vote};
