//! Verified images: signed, and fetched and repaired block by block while they are read.
//!
//! [`publish`] writes a version into a store. A reader finds the [`latest`] signed manifest of an
//! [`Address`], and opens its [`Volume`]s. Only the publisher's key, the last accepted manifest and this
//! process's memory are believed: every block is checked at every read, wherever it came from.
//! docs/verified-format.md describes the files.
#![forbid(unsafe_code)]

mod address;
mod cache;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod index;
mod keys;
mod manifest;
mod publish;
mod start_up;
mod store;
mod tree;
mod versions;
mod volume;

pub use address::Address;
pub use cache::folder as cache_folder;
pub use keys::{PublicKey, SecretKey};
pub use manifest::{Manifest, Part, Signed};
pub use publish::{Publication, Published, Recorder, SignedKernel, publish};
pub use store::Store;
pub use tree::BLOCK;
pub use versions::{Latest, latest};
pub use volume::{Damage, Volume};

use jumpjack_error::{Error, ErrorKind};

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(cause).with_kind(ErrorKind::Invalid)
}
