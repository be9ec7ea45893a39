//! Fetches manifests and blobs from an OCI registry. It knows no cache, and nothing of what an image holds.
//!
//! A [`Name`] costs next to nothing. Only [`Repository::open`] sets up TLS and an async runtime.

mod certificates;
mod credentials;
mod failure;
mod name;
mod patience;
mod repository;
mod resolver;
mod route;

pub use name::Name;
pub use repository::Repository;
