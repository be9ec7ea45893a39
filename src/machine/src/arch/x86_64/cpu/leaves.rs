//! The CPUID leaves that more than one part of the CPU model changes.

use kvm_bindings::kvm_cpuid_entry2;

pub(super) const FEATURES: u32 = 1;
pub(super) const STRUCTURED_FEATURES: u32 = 7;
pub(super) const EXTENDED_FEATURES: u32 = 0x8000_0001;
pub(super) const ADDRESS_SIZES: u32 = 0x8000_0008;

pub(super) fn set_registers(leaf: &mut kvm_cpuid_entry2, registers: [u32; 4]) {
    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = registers;
}
