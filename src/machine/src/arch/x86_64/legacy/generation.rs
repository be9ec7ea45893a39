//! What tells a guest that it is a clone: VMGenID for its kernel, and VMClock for its programs.

use jumpjack_error::Result;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::arch::memory_map::{GENERATION_ID, PAGE, VMCLOCK};
use crate::memory::Memory;
use crate::{random_bytes, to_u32};

/// The page says nothing of the time itself.
const COUNTER_INVALID: u8 = 0xff;
const VM_GEN_COUNTER_PRESENT: u64 = 1 << 8;
const NOTIFICATION_PRESENT: u64 = 1 << 9;

/// `vmclock_abi`, of the UAPI Group's VMClock specification.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct VmClock {
    magic: [u8; 4],
    size: u32,
    version: u16,
    counter_id: u8,
    time_type: u8,
    seq_count: u32,
    disruption_marker: u64,
    flags: u64,
    time: [u64; 9],
    vm_generation_counter: u64,
}

/// Gives the guest a new id, and moves a clone's counters on. No vCPU runs yet.
pub(super) fn begin(memory: &Memory, is_clone: bool) -> Result<()> {
    memory.write(GENERATION_ID, &random_bytes::<16>()?);
    let mut last = VmClock::new_zeroed();
    if is_clone {
        memory.read(VMCLOCK, last.as_mut_bytes());
    }
    let clock = VmClock {
        magic: *b"VCLK",
        size: to_u32(PAGE),
        version: 1,
        counter_id: COUNTER_INVALID,
        // It is even between updates, and a reader that the snapshot interrupted must start again.
        seq_count: (last.seq_count & !1).wrapping_add(2 * u32::from(is_clone)),
        disruption_marker: last.disruption_marker.wrapping_add(is_clone.into()),
        flags: VM_GEN_COUNTER_PRESENT | NOTIFICATION_PRESENT,
        vm_generation_counter: last.vm_generation_counter.wrapping_add(is_clone.into()),
        ..VmClock::new_zeroed()
    };
    memory.write(VMCLOCK, clock.as_bytes());
    Ok(())
}
