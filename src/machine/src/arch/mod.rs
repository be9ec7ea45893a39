//! All that depends on the processor's architecture.

#[cfg(not(target_arch = "x86_64"))]
compile_error!("jumpjack runs on x86-64 only");

mod x86_64;

pub(crate) use x86_64::*;
