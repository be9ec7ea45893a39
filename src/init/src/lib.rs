//! What the launcher and the guest's init agree on.
//!
//! The launcher writes a [`job::Job`] into the initramfs. Init sets the guest up as it says, and
//! from then on the two talk over one byte stream, in the frames of [`wire`]. In a sandbox of the
//! function server, they talk as [`function`] says instead.
#![deny(unsafe_code)]

pub mod account;
pub mod function;
pub mod http;
#[expect(unsafe_code, reason = "it wraps ioctls")]
pub mod interface;
pub mod job;
#[expect(unsafe_code, reason = "it writes to a port")]
pub mod marker;
pub mod self_test;
#[expect(unsafe_code, reason = "rustix has no vsock address")]
pub mod vsock;
pub mod wire;
