//! The CPU that a guest sees: what KVM can offer, less what a tenant has no business with.

use jumpjack_base::MIB;
use jumpjack_error::{Error, Result};
use kvm_bindings::{CpuId, kvm_cpuid_entry2};

use super::leaves::{
    ADDRESS_SIZES, EXTENDED_FEATURES, FEATURES, STRUCTURED_FEATURES, set_registers,
};
use super::offer::{L1_CACHES, is_amd};
use super::{Offer, amx, topology};
use crate::{MachineConfig, MemoryMap, Topology};

// In ECX of leaf 1.
const VMX: u32 = 1 << 5;
const PERFORMANCE_CAPABILITIES: u32 = 1 << 15;
const TSC_DEADLINE: u32 = 1 << 24;
const RDRAND: u32 = 1 << 30;
const HYPERVISOR: u32 = 1 << 31;

// In EBX of leaf 7. Each says that the x87 unit leaves something out.
const FDP_EXCEPTION_ONLY: u32 = 1 << 6;
const ZERO_FCS_FDS: u32 = 1 << 13;

// In ECX of leaf 7.
const WAITPKG: u32 = 1 << 5;
const SHADOW_STACKS: u32 = 1 << 7;
const CR4_CET: u64 = 1 << 23;

// In EDX of leaf 7.
const ARCH_CAPABILITIES: u32 = 1 << 29;

// In ECX of leaf 0x80000001.
const SVM: u32 = 1 << 2;
const CORE_COUNTERS: u32 = 1 << 23;

// Two leaves, and a bit in EAX of each.
const ALWAYS_RUNNING_TIMER: (u32, u32) = (6, 1 << 2);
const KVM_CLOCK: (u32, u32) = (0x4000_0001, 1 << 3);

const INTEL_COUNTERS: u32 = 0xa;
const AMD_COUNTERS: u32 = 0x8000_0022;
const SVM_FEATURES: u32 = 0x8000_000a;
const FIRST_BRAND_LEAF: u32 = 0x8000_0002;
const LAST_BRAND_LEAF: u32 = 0x8000_0004;
const BRAND: &[u8] = b"jumpjack virtual CPU";

pub(crate) struct CpuModel {
    leaves: Vec<kvm_cpuid_entry2>,
    topology: Topology,
}

impl CpuModel {
    pub fn new(offer: Offer, config: &MachineConfig) -> Result<Self> {
        if let Some(name) = config.cpu_template.name {
            name.check_host(&offer.leaves)?;
        }
        let deadline_timer = if offer.has_deadline_timer {
            TSC_DEADLINE
        } else {
            0
        };
        let mut leaves = offer.leaves;
        // Nested guests and performance counters both widen the attack on the host.
        for leaf in &mut leaves {
            match leaf.function {
                FEATURES => {
                    leaf.ecx =
                        leaf.ecx & !(VMX | PERFORMANCE_CAPABILITIES) | HYPERVISOR | deadline_timer
                }
                // With these instructions a guest puts the physical core to sleep, unseen by the host.
                STRUCTURED_FEATURES if leaf.index == 0 => leaf.ecx &= !WAITPKG,
                EXTENDED_FEATURES => leaf.ecx &= !(SVM | CORE_COUNTERS),
                INTEL_COUNTERS | AMD_COUNTERS | SVM_FEATURES => set_registers(leaf, [0; 4]),
                FIRST_BRAND_LEAF..=LAST_BRAND_LEAF => set_registers(leaf, brand(leaf.function)),
                L1_CACHES if leaf.ecx == 0 => set_registers(leaf, offer.l1_caches),
                _ => {}
            }
        }
        match_maker(&mut leaves);
        amx::complete_subleaves(&mut leaves);
        config.cpu_template.change_leaves(&mut leaves)?;
        amx::hide_unless_whole(&mut leaves);
        let model = Self {
            leaves,
            topology: config.topology,
        };
        if model.has(FEATURES, VMX) || model.has(EXTENDED_FEATURES, SVM) {
            return Err(Error::new(
                "cpu-config turns on nested virtualization, which is not supported",
            )
            .help("leave the VMX and SVM bits as they are"));
        }
        model.check_reach(config.memory)?;
        Ok(model)
    }

    fn has(&self, function: u32, ecx_bit: u32) -> bool {
        self.leaf(function)
            .is_some_and(|leaf| leaf.ecx & ecx_bit != 0)
    }

    fn leaf(&self, function: u32) -> Option<&kvm_cpuid_entry2> {
        self.leaves.iter().find(|leaf| leaf.function == function)
    }

    pub fn has_rdrand(&self) -> bool {
        self.has(FEATURES, RDRAND)
    }

    /// Whether Linux learns the TSC's rate and has a timer without the PIT.
    pub fn replaces_pit(&self) -> bool {
        let shows = |(function, bit)| self.leaf(function).is_some_and(|leaf| leaf.eax & bit != 0);
        self.has(FEATURES, TSC_DEADLINE) && shows(ALWAYS_RUNNING_TIMER) && shows(KVM_CLOCK)
    }

    /// Fails unless the CPU can address all of `memory`.
    fn check_reach(&self, memory: MemoryMap) -> Result<()> {
        let end = memory.regions().last().map_or(0, |region| region.end.0);
        let reach = 1 << self.leaf(ADDRESS_SIZES).map_or(36, |leaf| leaf.eax & 0x3f);
        if end > reach {
            let (end, reach) = (end / MIB, reach / MIB);
            return Err(Error::new(format!(
                "the guest's memory ends at {end} MiB, and this CPU addresses {reach} MiB"
            ))
            .help("give the guest less memory"));
        }
        Ok(())
    }

    pub fn cpuid(&self, vcpu: u8) -> Result<CpuId> {
        CpuId::from_entries(&topology::describe(&self.leaves, self.topology, vcpu))
            .map_err(Error::new)
    }
}

/// Evens out the bits in which KVM's releases differ from each other, and from the processor.
fn match_maker(leaves: &mut [kvm_cpuid_entry2]) {
    let amd = (leaves.iter()).any(|leaf| leaf.function == 0 && is_amd(leaf.ebx));
    for leaf in leaves {
        match (leaf.function, leaf.index) {
            // KVM may emulate this register of Intel's, which no guest expects of AMD.
            (STRUCTURED_FEATURES, 0) if amd => leaf.edx &= !ARCH_CAPABILITIES,
            // Older releases leave them out, and a guest loses nothing by believing them.
            (STRUCTURED_FEATURES, 0) => leaf.ebx |= FDP_EXCEPTION_ONLY | ZERO_FCS_FDS,
            _ => {}
        }
    }
}

/// Whether a vCPU with these leaves and this CR4 has a shadow-stack pointer that counts.
pub(super) fn uses_shadow_stacks(leaves: &[kvm_cpuid_entry2], cr4: u64) -> bool {
    let offers = |leaf: &kvm_cpuid_entry2| {
        (leaf.function, leaf.index) == (STRUCTURED_FEATURES, 0) && leaf.ecx & SHADOW_STACKS != 0
    };
    cr4 & CR4_CET != 0 && leaves.iter().any(offers)
}

fn brand(function: u32) -> [u32; 4] {
    let start = (function - FIRST_BRAND_LEAF) as usize * 16;
    std::array::from_fn(|register| {
        u32::from_le_bytes(std::array::from_fn(|byte| {
            BRAND.get(start + register * 4 + byte).copied().unwrap_or(0)
        }))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::cpu::hosts::{self, Host, Linux};
    use crate::{BitChange, LeafChange};

    fn guest_on(host: &Host, changes: &[LeafChange]) -> Vec<kvm_cpuid_entry2> {
        let mut config = MachineConfig::default();
        config.cpu_template.leaves = changes.to_vec();
        let model = CpuModel::new(host.offer(), &config).unwrap();
        model.cpuid(0).unwrap().as_slice().to_vec()
    }

    fn registers(leaves: &[kvm_cpuid_entry2], function: u32, index: u32) -> [u32; 4] {
        let leaf = (leaves.iter()).find(|leaf| (leaf.function, leaf.index) == (function, index));
        leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
    }

    /// Each place that tells of AMX, and whether it does.
    fn signs_of_amx(guest: &[kvm_cpuid_entry2]) -> [bool; 9] {
        let get = |function, index| registers(guest, function, index);
        [
            get(0xd, 0)[0] & 1 << 17,
            get(0xd, 0)[0] & 1 << 18,
            get(0xd, 17)[0],
            get(0xd, 18)[0],
            get(7, 0)[3] & 0x0340_0000,
            get(7, 1)[0] & 1 << 21,
            get(7, 1)[3] & 1 << 8,
            get(0x1d, 1)[0],
            get(0x1e, 0)[1],
        ]
        .map(|bits| bits != 0)
    }

    fn clearing(leaf: u32, subleaf: u32, mask: u64) -> LeafChange {
        let mut registers = [BitChange::default(); 4];
        registers[0].mask = mask;
        LeafChange {
            leaf,
            subleaf,
            flags: 1,
            registers,
        }
    }

    #[test]
    fn a_guest_has_all_of_amx_or_none_of_it() {
        for host in hosts::all() {
            let guest = guest_on(&host, &[]);
            let expected = host.has_amx() && host.permits_amx;
            assert_eq!(signs_of_amx(&guest), [expected; 9], "{host:?}");
            // Its neighbours in the same registers stay.
            assert_eq!(registers(&guest, 0xd, 0)[0] & 0x207, 0x207, "{host:?}");
            assert_ne!(registers(&guest, 7, 0)[3] & 1 << 26, 0, "{host:?}");
            assert_ne!(registers(&guest, 7, 1)[0] & 1 << 5, 0, "{host:?}");
        }
    }

    #[test]
    fn a_template_that_takes_part_of_amx_away_takes_all_of_it() {
        let mut host = hosts::SAPPHIRE_RAPIDS.under(Linux::V6_1);
        for permits_amx in [true, false] {
            host.permits_amx = permits_amx;
            let changes = [clearing(0xd, 0, 1 << 18), clearing(0xd, 18, u64::MAX)];
            assert_eq!(signs_of_amx(&guest_on(&host, &changes)), [false; 9]);
            let mut no_tiles = clearing(7, 0, 0);
            no_tiles.registers[3].mask = 1 << 24;
            assert_eq!(signs_of_amx(&guest_on(&host, &[no_tiles])), [false; 9]);
        }
    }

    #[test]
    fn no_guest_can_nest_count_events_or_put_its_core_to_sleep() {
        for host in hosts::all() {
            let guest = guest_on(&host, &[]);
            let ecx = |function| registers(&guest, function, 0)[2];
            assert_eq!(ecx(1), 0xf700_0001, "{host:?}");
            assert_eq!(ecx(7) & WAITPKG, 0, "{host:?}");
            assert_eq!(
                ecx(0x8000_0001) & (SVM | CORE_COUNTERS | 0x21),
                0x21,
                "{host:?}"
            );
            assert_eq!(registers(&guest, 0xa, 0), [0; 4], "{host:?}");
        }
    }

    #[test]
    fn only_an_intel_guest_has_intels_own_bits() {
        for host in hosts::all() {
            let [_, ebx, _, edx] = registers(&guest_on(&host, &[]), 7, 0);
            let shown = [ebx & 1 << 6, ebx & 1 << 13, edx & 1 << 29].map(|bit| bit != 0);
            assert_eq!(shown, [!host.is_amd(); 3], "{host:?}");
        }
    }

    #[test]
    fn an_amd_guest_learns_its_first_level_caches_under_every_kernel() {
        for host in hosts::all().filter(Host::is_amd) {
            let caches = registers(&guest_on(&host, &[]), L1_CACHES, 0);
            assert_eq!(caches, hosts::AMD_L1_CACHES, "{host:?}");
        }
    }

    #[test]
    fn the_shadow_stack_pointer_counts_where_it_is_offered_and_turned_on() {
        for host in hosts::all() {
            let guest = guest_on(&host, &[]);
            let is_used = [0x20, 0x20 | CR4_CET].map(|cr4| uses_shadow_stacks(&guest, cr4));
            assert_eq!(is_used, [false, host.has_shadow_stacks()], "{host:?}");
        }
    }
}
