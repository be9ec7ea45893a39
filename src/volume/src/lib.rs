//! Guarded volumes: writable disks on which a rollback or tampering is repaired, or else refused.
//!
//! A volume is a tree of sealed pages, so one [root](format::Root) vouches for all of it. A [`Primary`]
//! keeps one copy and serves it, and each [`Backup`] mirrors it. A flush gives the new root to somebody
//! who can be trusted with it: the backups' memory, or the registry. docs/volume-format.md has the formats.
#![forbid(unsafe_code)]

mod backup;
mod ballots;
mod cipher;
mod copy;
mod create;
mod format;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod home;
mod key;
mod link;
mod medium;
mod metrics;
mod pages;
mod primary;
mod recover;
mod registry;
mod status;
#[cfg(test)]
mod tests;
mod tls;
mod tree;
mod walk;
mod wire;

pub use backup::Backup;
pub use create::{Contents, Plan};
pub use home::{Home, Name, Volume};
use jumpjack_error::Error;
pub use link::Address;
pub use metrics::{metrics_text, serve_metrics};
pub use primary::Primary;
pub use recover::Recovered;
pub use registry::EtcdAccess;
pub use status::Status;

/// What a member has to tell while it runs.
pub enum Event {
    /// Something is wrong.
    Warning(Error),
    /// Something is right again.
    Notice(String),
}

/// Where events go.
pub type Log = fn(Event);
