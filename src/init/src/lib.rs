//! What the launcher and the guest's init agree on.
//!
//! The launcher writes a [`job::Job`] into the initramfs. Init sets the guest up as it says, and
//! from then on the two talk over one byte stream, in the frames of [`wire`].
#![forbid(unsafe_code)]

pub mod job;
pub mod wire;
