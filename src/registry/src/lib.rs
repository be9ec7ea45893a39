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

/// Call it before making any HTTP client in this process. One that `needs_tls` loads the system's authorities.
pub fn set_up_clients(needs_tls: bool) -> jumpjack_error::Result<()> {
    resolver::use_built_in_services();
    // This fails only if there is a provider already.
    #[expect(deprecated, reason = "ring lacks only post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match needs_tls {
        true => certificates::check_the_systems(),
        false => Ok(()),
    }
}
