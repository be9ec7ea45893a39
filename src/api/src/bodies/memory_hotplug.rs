//! `memory-hotplug`.

use jumpjack_error::Result;
use jumpjack_machine::MemoryHotplug;
use serde::{Deserialize, Serialize};

use super::Body;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with total_size_mib")]
pub struct MemoryHotplugBody {
    pub total_size_mib: u32,
    #[serde(default = "mib::<2>")]
    pub block_size_mib: u32,
    #[serde(default = "mib::<128>")]
    pub slot_size_mib: u32,
}

fn mib<const DEFAULT: u32>() -> u32 {
    DEFAULT
}

impl Body for MemoryHotplugBody {}

impl MemoryHotplugBody {
    pub(crate) fn check(self) -> Result<MemoryHotplug> {
        MemoryHotplug::new(self.total_size_mib, self.block_size_mib, self.slot_size_mib)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with requested_size_mib")]
pub(crate) struct MemoryHotplugPatch {
    pub requested_size_mib: u32,
}

impl Body for MemoryHotplugPatch {}
