//! The CPUID leaves that place a vCPU among the others. Its number is its APIC id.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use super::leaves::{ADDRESS_SIZES, EXTENDED_FEATURES, FEATURES};
use super::offer;
use crate::Topology;

const INTEL_CACHES: u32 = 4;
const LEVELS: [u32; 2] = [0xb, 0x1f];
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_IDS: u32 = 0x8000_001e;

const SEVERAL_THREADS: u32 = 1 << 28;
const TOPOLOGY_EXTENSIONS: u32 = 1 << 22;
const THREAD_LEVEL: u32 = 1;
const CORE_LEVEL: u32 = 2;

/// `leaves`, with the host's topology replaced by that of `vcpu`.
pub(super) fn describe(
    leaves: &[kvm_cpuid_entry2],
    topology: Topology,
    vcpu: u8,
) -> Vec<kvm_cpuid_entry2> {
    let (id, vcpus, threads) = (
        u32::from(vcpu),
        u32::from(topology.vcpus),
        u32::from(topology.threads_per_core),
    );
    // APIC ids are split into bit fields, so counts of ids are powers of two.
    let ids = vcpus.next_power_of_two();
    let has = |function| leaves.iter().any(|leaf| leaf.function == function);
    let is_amd = (leaves.iter()).any(|leaf| leaf.function == 0 && offer::is_amd(leaf.ebx));
    // A core has its own first two levels of cache, and the package shares the rest.
    let sharers = |cache: u32, package: u32| {
        if (cache >> 5) & 7 <= 2 {
            threads
        } else {
            package
        }
    };
    let is_cache = |cache: u32| cache & 0x1f != 0;

    let mut described: Vec<_> = leaves
        .iter()
        .copied()
        .filter(|leaf| !LEVELS.contains(&leaf.function))
        .collect();
    for leaf in &mut described {
        match leaf.function {
            FEATURES => {
                leaf.ebx = leaf.ebx & 0xffff | (if is_amd { vcpus } else { ids }) << 16 | id << 24;
                leaf.edx =
                    leaf.edx & !SEVERAL_THREADS | if vcpus > 1 { SEVERAL_THREADS } else { 0 };
            }
            INTEL_CACHES if is_cache(leaf.eax) => {
                leaf.eax = leaf.eax & 0x3fff
                    | (sharers(leaf.eax, ids) - 1) << 14
                    | (ids / threads - 1) << 26
            }
            AMD_CACHES if is_cache(leaf.eax) => {
                leaf.eax = leaf.eax & 0x3fff | (sharers(leaf.eax, vcpus) - 1) << 14
            }
            EXTENDED_FEATURES if is_amd && has(AMD_IDS) => leaf.ecx |= TOPOLOGY_EXTENSIONS,
            ADDRESS_SIZES if is_amd => leaf.ecx = (vcpus - 1) | ids.ilog2() << 12,
            AMD_IDS => {
                [leaf.eax, leaf.ebx, leaf.ecx] = [id, (id / threads) | (threads - 1) << 8, 0]
            }
            _ => {}
        }
    }
    for function in LEVELS.into_iter().filter(|&function| has(function)) {
        let levels = [
            (threads.ilog2(), threads, THREAD_LEVEL),
            (ids.ilog2(), vcpus, CORE_LEVEL),
            (0, 0, 0),
        ];
        described.extend(
            levels
                .into_iter()
                .zip(0..)
                .map(|((shift, count, kind), index)| kvm_cpuid_entry2 {
                    function,
                    index,
                    flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                    eax: shift,
                    ebx: count,
                    ecx: index | kind << 8,
                    edx: id,
                    ..Default::default()
                }),
        );
    }
    described
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaf(function: u32, index: u32, eax: u32, ebx: u32) -> kvm_cpuid_entry2 {
        kvm_cpuid_entry2 {
            function,
            index,
            eax,
            ebx,
            ..Default::default()
        }
    }

    fn registers(leaves: &[kvm_cpuid_entry2], function: u32, index: u32) -> [u32; 4] {
        let leaf = leaves
            .iter()
            .find(|leaf| (leaf.function, leaf.index) == (function, index))
            .unwrap();
        [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]
    }

    // Guests in the whole-program tests see an AMD CPU, so Intel's leaves are checked here.
    #[test]
    fn the_last_of_six_intel_threads_is_in_the_third_core() {
        let host = [
            leaf(0, 0, 0x1f, u32::from_le_bytes(*b"Genu")),
            leaf(1, 0, 0, 0x3f40_0800),
            leaf(4, 0, 0x7c00_4121, 0),
            leaf(4, 3, 0x7c0f_c163, 0),
            leaf(4, 4, 0, 0),
            leaf(0xb, 0, 0, 0),
            leaf(0x1f, 0, 0, 0),
        ];
        let guest = describe(&host, Topology::new(6, true).unwrap(), 5);
        assert_eq!(
            registers(&guest, 1, 0),
            [0, 0x0508_0800, 0, SEVERAL_THREADS]
        );
        assert_eq!(
            [0, 3, 4].map(|index| registers(&guest, 4, index)[0]),
            [0x0c00_4121, 0x0c01_c163, 0]
        );
        for function in LEVELS {
            assert_eq!(
                [0, 1, 2].map(|index| registers(&guest, function, index)),
                [[1, 2, 0x100, 5], [3, 6, 0x201, 5], [0, 0, 2, 5]]
            );
        }
    }
}
