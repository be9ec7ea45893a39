//! Memory that the host can add to a running guest, and take back.

use jumpjack_base::MIB;
use jumpjack_error::{Error, Result};

const MAX_TOTAL_MIB: u32 = 512 << 10;
const MIN_BLOCK_MIB: u32 = 2;
const MIN_SLOT_MIB: u32 = 128;

/// The shape of a virtio-mem device's memory, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryHotplug {
    pub(crate) total: u64,
    /// What the guest plugs and unplugs.
    pub(crate) block: u64,
    /// What KVM is given and has taken away.
    pub(crate) slot: u64,
}

impl MemoryHotplug {
    /// Fails unless blocks make up slots, and slots the total.
    pub fn new(total_mib: u32, block_mib: u32, slot_mib: u32) -> Result<Self> {
        let refuse = |field: &str, value: u32, rule: String| {
            Err(Error::new(format!("{field} cannot be {value}")).help(format!("use {rule}")))
        };
        if block_mib < MIN_BLOCK_MIB || !block_mib.is_power_of_two() {
            let rule = format!("a power of two from {MIN_BLOCK_MIB} on");
            return refuse("block_size_mib", block_mib, rule);
        }
        if slot_mib < MIN_SLOT_MIB || !slot_mib.is_multiple_of(block_mib) {
            let rule = format!("a multiple of block_size_mib from {MIN_SLOT_MIB} on");
            return refuse("slot_size_mib", slot_mib, rule);
        }
        if !(1..=MAX_TOTAL_MIB).contains(&total_mib) || !total_mib.is_multiple_of(slot_mib) {
            let rule = format!("a multiple of slot_size_mib, from {slot_mib} to {MAX_TOTAL_MIB}");
            return refuse("total_size_mib", total_mib, rule);
        }
        let [total, block, slot] = [total_mib, block_mib, slot_mib].map(|it| u64::from(it) * MIB);
        Ok(Self { total, block, slot })
    }
}
