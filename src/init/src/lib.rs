//! The guest's first process, and its [`protocol`] with the host.
//!
//! The initramfs holds init, the modules that it needs to reach the host, and the
//! [`BootOptions`](protocol::BootOptions). The host sends all else over the connection.
#![deny(unsafe_code)]

pub mod account;
pub mod function;
pub mod http;
#[expect(unsafe_code, reason = "it writes to a port")]
pub mod marker;
pub mod protocol;
pub mod self_test;
pub mod state;
#[expect(unsafe_code, reason = "rustix has no vsock address")]
pub mod vsock;

/// Locks a mutex whose value no panic can leave half-changed.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poison| poison.into_inner())
}
