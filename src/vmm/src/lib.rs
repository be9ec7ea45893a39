//! A microVM on KVM.
mod memory_map;
pub use memory_map::MemoryMap;
