//! What every other crate may need, and none of them owns.
#![forbid(unsafe_code)]

mod address;
mod input;
pub mod sparse;
mod threads;

pub use address::{GIB, MIB, PhysAddr, PhysRange};
pub use input::{InputFile, decode_text};
pub use threads::spawn_beside;
