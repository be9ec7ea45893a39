//! A user's changes to what the vCPUs claim to be.

use jumpjack_error::{Error, Result};
use kvm_bindings::kvm_cpuid_entry2;
use kvm_ioctls::Kvm;

use super::StaticTemplate;
use crate::to_u32;

/// Changes to CPUID and to model-specific registers. The topology is filled in after them.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CpuTemplate {
    /// Each must name a leaf that the host has.
    pub leaves: Vec<LeafChange>,
    /// By the register's number.
    pub msrs: Vec<(u32, BitChange)>,
    /// KVM capabilities that the host must have.
    pub capabilities: Vec<u32>,
    /// The static template that it was made from, which says what the host must be.
    pub(super) name: Option<StaticTemplate>,
}

/// Changes to one leaf of CPUID.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LeafChange {
    /// The value of EAX that selects it.
    pub leaf: u32,
    /// The value of ECX.
    pub subleaf: u32,
    /// KVM's flags for it. With 1, the subleaf counts.
    pub flags: u32,
    /// For EAX, EBX, ECX and EDX.
    pub registers: [BitChange; 4],
}

/// New values for some bits of a register.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct BitChange {
    /// The bits that change.
    pub mask: u64,
    /// What they become.
    pub value: u64,
}

impl BitChange {
    /// `register`, changed.
    pub fn apply(self, register: u64) -> u64 {
        register & !self.mask | self.value & self.mask
    }
}

impl CpuTemplate {
    pub(crate) fn check_capabilities(&self, kvm: &Kvm) -> Result<()> {
        let is_missing = |&&number: &&u32| kvm.check_extension_raw(number.into()) <= 0;
        self.capabilities
            .iter()
            .find(is_missing)
            .map_or(Ok(()), |number| {
                Err(Error::new(format!(
                    "cpu-config needs KVM capability {number}, which this host lacks"
                ))
                .help("use another host, or take it out of kvm_capabilities"))
            })
    }

    pub(super) fn change_leaves(&self, leaves: &mut [kvm_cpuid_entry2]) -> Result<()> {
        for &LeafChange {
            leaf,
            subleaf,
            flags,
            registers,
        } in &self.leaves
        {
            let Some(entry) = leaves
                .iter_mut()
                .find(|entry| (entry.function, entry.index) == (leaf, subleaf))
            else {
                return Err(Error::new(format!("cpu-config changes CPUID leaf {leaf:#x}, subleaf {subleaf:#x}, which this host lacks"))
                    .help("use a template that was made for this host"));
            };
            entry.flags = flags;
            for (register, change) in [
                &mut entry.eax,
                &mut entry.ebx,
                &mut entry.ecx,
                &mut entry.edx,
            ]
            .into_iter()
            .zip(registers)
            {
                *register = to_u32(change.apply((*register).into()) & 0xffff_ffff);
            }
        }
        Ok(())
    }
}
