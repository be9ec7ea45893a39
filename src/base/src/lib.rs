//! What every other crate may need, and none of them owns.
#![forbid(unsafe_code)]

mod address;
mod cores;
mod environment;
mod input;
mod memory_size;
pub mod output;
mod socket;
pub mod sparse;
mod temp_folder;
mod threads;

pub use address::{GIB, MIB, PhysAddr, PhysRange};
pub use cores::{spare_cores, watch_cores};
pub use environment::{path_from_env, state_folder, xdg_folder};
pub use input::{InputFile, decode_text};
pub use memory_size::MemorySize;
pub use socket::with_short_path;
pub use temp_folder::TempFolder;
pub use threads::{lock, spawn_beside, wiping_stack};
