//! What this host can give a guest's CPU.

use std::arch::x86_64::__cpuid;

use jumpjack_error::Result;
use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm};

use crate::kvm::failed;

pub(super) const L1_CACHES: u32 = 0x8000_0005;

/// All that a [`CpuModel`](super::CpuModel) knows of the host, so tests can make up any host.
#[derive(Clone)]
pub(crate) struct Offer {
    pub(super) leaves: Vec<kvm_cpuid_entry2>,
    /// KVM emulates it, but older releases leave it out of `leaves`.
    pub(super) has_deadline_timer: bool,
    /// The processor's own answer for [`L1_CACHES`], which Linux 6.1 offers as zeros.
    pub(super) l1_caches: [u32; 4],
}

impl Offer {
    pub fn of_host(kvm: &Kvm) -> Result<Self> {
        let supported = kvm
            .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
            .map_err(failed("list the CPU's features"))?;
        let caches = __cpuid(L1_CACHES);
        Ok(Self {
            leaves: supported.as_slice().to_vec(),
            has_deadline_timer: kvm.check_extension(Cap::TscDeadlineTimer),
            l1_caches: [caches.eax, caches.ebx, caches.ecx, caches.edx],
        })
    }
}

/// Whether EBX of leaf 0 names AMD, or Hygon, whose processors are of the same design.
pub(super) fn is_amd(vendor: u32) -> bool {
    [*b"Auth", *b"Hygo"].contains(&vendor.to_le_bytes())
}

pub(crate) fn host_is_amd() -> bool {
    is_amd(__cpuid(0).ebx)
}
