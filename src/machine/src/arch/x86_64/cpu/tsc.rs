//! Bringing back the time-stamp counter, which is the clock of a Linux guest on most servers.

use std::time::Duration;

use jumpjack_error::{Error, Result};

use super::Vcpu;

/// The most that KVM puts up with, without scaling the TSC: 250 in a million.
const TOLERANCE: u32 = 4000;

/// Has the TSC of `vcpu` run at the saved rate.
pub(super) fn set_rate(vcpu: &Vcpu, saved_khz: u32) -> Result<()> {
    match vcpu.fd.get_tsc_khz() {
        Ok(ours) if saved_khz.abs_diff(ours) > ours / TOLERANCE => {
            vcpu.fd.set_tsc_khz(saved_khz).map_err(|_| {
                Error::new(format!(
                    "the guest's TSC runs at {saved_khz} kHz, and this host cannot scale its own {ours} kHz"
                ))
            })
        }
        _ => Ok(()),
    }
}

/// The writes to the TSC, as a vCPU's number and a value, that set all vCPUs to one count.
///
/// KVM takes a write within a second of the last one to mean "the same as that vCPU". This keeps
/// the vCPUs in step. But before Linux 6.7 the 0 of a new vCPU counts as a write too, and would
/// swallow the count of a guest that ran for less than a second. So a far-off value goes first.
pub(super) fn writes(saved: &[u64], khz: u32, passed: Duration) -> Vec<(usize, u64)> {
    // The vCPUs were read one after another, and none may go back.
    let Some(latest) = saved.iter().max() else {
        return Vec::new();
    };
    let ticks = passed.as_nanos().saturating_mul(khz.into()) / 1_000_000;
    // KVM takes 0 for "the same", whatever came before.
    let count = (latest.wrapping_add(ticks.try_into().unwrap_or(0))).max(1);
    let far_off = (count ^ 1 << 62) | 1;
    let each = (0..saved.len()).map(|vcpu| (vcpu, count));
    [(0, far_off)].into_iter().chain(each).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KHZ: u32 = 2_500_000;
    const SECOND: u64 = KHZ as u64 * 1000;

    /// The counts that vCPUs end with, under KVM's rule for writes that lie close together.
    fn counts_after(writes: &[(usize, u64)], creation_counts: bool) -> [u64; 3] {
        let (mut counts, mut last) = ([0; 3], creation_counts.then_some(0_u64));
        let mut shared = 0;
        for &(vcpu, value) in writes {
            if value != 0 && last.is_none_or(|last| last.abs_diff(value) >= SECOND) {
                shared = value;
            }
            (counts[vcpu], last) = (shared, Some(value));
        }
        counts
    }

    #[test]
    fn all_vcpus_go_on_from_the_latest_count_however_young_the_guest() {
        for first in [0, 1, SECOND / 8, 1000 * SECOND, 1 << 62, u64::MAX - 900] {
            let writes = writes(&[first, first + 900, first + 400], KHZ, Duration::ZERO);
            for creation_counts in [true, false] {
                assert_eq!(counts_after(&writes, creation_counts), [first + 900; 3]);
            }
        }
    }

    #[test]
    fn the_count_catches_up_with_the_time_that_has_passed() {
        let year = 365 * 86_400;
        let writes = writes(&[7; 3], KHZ, Duration::from_secs(year));
        assert_eq!(counts_after(&writes, true), [7 + year * SECOND; 3]);
    }
}
