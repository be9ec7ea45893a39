//! x86-64: the memory map, the boot protocols, the vCPUs, the interrupt controllers and the legacy devices.

pub(crate) mod boot;
pub(crate) mod cpu;
pub(crate) mod diagnosis;
pub(crate) mod legacy;
pub(crate) mod memory_map;
pub(crate) mod vm;
