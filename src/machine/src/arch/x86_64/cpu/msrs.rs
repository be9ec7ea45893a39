//! Which model-specific registers a snapshot holds, and the order in which they are put back.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

pub(super) const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
/// KVM keeps the MTRRs, but leaves them off its list.
const MTRRS: [RangeInclusive<u32>; 5] = [
    0x200..=0x20f,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26f,
    0x2ff..=0x2ff,
];
/// Those of nested virtualization and of Hyper-V, which a guest is not offered.
const NOT_OFFERED: [RangeInclusive<u32>; 2] = [0x480..=0x493, 0x4000_0000..=0x4000_01ff];

pub(super) type Values = BTreeMap<u32, u64>;

/// Reads the registers that KVM has `listed` and those that a template has `changed`.
/// `read` gives nothing for one that this vCPU lacks.
pub(super) fn save(listed: &[u32], changed: &[u32], read: impl Fn(u32) -> Option<u64>) -> Values {
    let is_offered = |index: &&u32| !NOT_OFFERED.iter().any(|range| range.contains(index));
    let indices = (listed.iter().filter(is_offered).chain(changed).copied())
        .chain(MTRRS.into_iter().flatten());
    let mut values: Values = indices
        .filter_map(|index| Some((index, read(index)?)))
        .collect();
    // A deadline that has just passed reads as 0, while its interrupt may not be in the APIC yet.
    // A timer interrupt too many does no harm, but a guest that misses one can sleep for ever.
    if let Some(&now) = values.get(&TSC)
        && let Some(deadline @ 0) = values.get_mut(&TSC_DEADLINE)
    {
        *deadline = now;
    }
    values
}

/// The writes that bring a new vCPU to `saved`, once its TSC is set.
///
/// Some registers can be read but not written, and some hosts lack one that was never used. So a
/// register that has its value already is left alone.
pub(super) fn writes(
    saved: &Values,
    read: impl Fn(u32) -> Option<u64>,
) -> impl Iterator<Item = (u32, u64)> {
    let pairs = saved.iter().map(|(&index, &value)| (index, value));
    pairs.filter(move |&(index, value)| index != TSC && read(index).unwrap_or(0) != value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::cpu::hosts::{self, Host, Linux};

    const SPEC_CTRL: u32 = 0x48;
    const ARCH_CAPABILITIES: u32 = 0x10a;

    /// What a vCPU holds whose every register has its own number for a value.
    fn saved_on(host: &Host) -> Values {
        let listed = host.listed_msrs();
        save(&listed, &[], |index| Some(index.into()))
    }

    #[test]
    fn every_host_saves_what_its_guests_use_and_nothing_of_nested_ones() {
        for host in hosts::all() {
            let saved = saved_on(&host);
            let has = |index| saved.contains_key(&index);
            let always = [
                TSC,
                TSC_DEADLINE,
                SPEC_CTRL,
                0x2ff,
                0x4b56_4d01,
                0xc000_0082,
            ];
            assert!(always.into_iter().all(has), "{host:?}");
            assert!(!has(0x480) && !has(0x4000_0000), "{host:?}");
            assert_eq!([0x1c4, 0x1c5].map(has), [host.has_amx(); 2], "{host:?}");
            let shadow_stacks = [0x6a0, 0x6a2, 0x6a7, 0xda0].map(has);
            assert_eq!(shadow_stacks, [host.has_shadow_stacks(); 4], "{host:?}");
        }
    }

    #[test]
    fn a_register_that_only_a_template_names_is_saved() {
        let saved = save(&[TSC], &[0xc001_1029], |index| (index > 0x300).then_some(2));
        assert_eq!(saved, [(0xc001_1029, 2)].into());
    }

    #[test]
    fn a_deadline_that_has_just_passed_fires_again() {
        let read = |index| (index != 0x200).then_some(if index == TSC { 77 } else { 0 });
        assert_eq!(save(&[TSC, TSC_DEADLINE], &[], read)[&TSC_DEADLINE], 77);
    }

    #[test]
    fn a_restore_writes_neither_the_tsc_nor_what_is_right_already() {
        let mut saved = saved_on(&hosts::SAPPHIRE_RAPIDS.under(Linux::V6_18));
        saved.insert(0x6a0, 0);
        let read = |index: u32| (index == ARCH_CAPABILITIES).then_some(index.into());
        let written: Values = writes(&saved, read).collect();
        let left: Vec<_> = saved
            .keys()
            .filter(|it| !written.contains_key(it))
            .collect();
        assert_eq!(left, [&TSC, &ARCH_CAPABILITIES, &0x6a0]);
    }
}
