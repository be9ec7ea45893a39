//! The CPU that a guest sees: what KVM can offer, less what a tenant has no business with.

use jumpjack_error::{Error, Result};
use jumpjack_rando::MIB;
use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm};

use super::topology;
use crate::kvm::failed;
use crate::{MachineConfig, MemoryMap, Topology};

pub(super) const FEATURES: u32 = 1;
const VMX: u32 = 1 << 5;
const PERFORMANCE_CAPABILITIES: u32 = 1 << 15;
const TSC_DEADLINE: u32 = 1 << 24;
const RDRAND: u32 = 1 << 30;
const HYPERVISOR: u32 = 1 << 31;

pub(super) const EXTENDED_FEATURES: u32 = 0x8000_0001;
const SVM: u32 = 1 << 2;
const CORE_COUNTERS: u32 = 1 << 23;

const INTEL_COUNTERS: u32 = 0xa;
const AMD_COUNTERS: u32 = 0x8000_0022;
const SVM_FEATURES: u32 = 0x8000_000a;
pub(super) const ADDRESS_SIZES: u32 = 0x8000_0008;
const FIRST_BRAND_LEAF: u32 = 0x8000_0002;
const LAST_BRAND_LEAF: u32 = 0x8000_0004;
const BRAND: &[u8] = b"jumpjack virtual CPU";

pub(crate) struct CpuModel {
    leaves: Vec<kvm_cpuid_entry2>,
    topology: Topology,
}

impl CpuModel {
    pub fn of_host(kvm: &Kvm, config: &MachineConfig) -> Result<Self> {
        config.cpu_template.check_capabilities(kvm)?;
        let supported = kvm
            .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
            .map_err(failed("list the CPU's features"))?;
        let deadline_timer = if kvm.check_extension(Cap::TscDeadlineTimer) {
            TSC_DEADLINE
        } else {
            0
        };
        let mut leaves = supported.as_slice().to_vec();
        // Nested guests and performance counters both widen the attack on the host.
        for leaf in &mut leaves {
            match leaf.function {
                FEATURES => {
                    leaf.ecx =
                        leaf.ecx & !(VMX | PERFORMANCE_CAPABILITIES) | HYPERVISOR | deadline_timer
                }
                EXTENDED_FEATURES => leaf.ecx &= !(SVM | CORE_COUNTERS),
                INTEL_COUNTERS | AMD_COUNTERS | SVM_FEATURES => {
                    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [0; 4]
                }
                FIRST_BRAND_LEAF..=LAST_BRAND_LEAF => {
                    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = brand(leaf.function)
                }
                _ => {}
            }
        }
        config.cpu_template.change_leaves(&mut leaves)?;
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

fn brand(function: u32) -> [u32; 4] {
    let start = (function - FIRST_BRAND_LEAF) as usize * 16;
    std::array::from_fn(|register| {
        u32::from_le_bytes(std::array::from_fn(|byte| {
            BRAND.get(start + register * 4 + byte).copied().unwrap_or(0)
        }))
    })
}
