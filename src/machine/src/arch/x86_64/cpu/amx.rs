//! Intel's matrix extensions, which a guest gets whole or not at all.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use super::leaves::{STRUCTURED_FEATURES, set_registers};

pub(super) const XSAVE_COMPONENTS: u32 = 0xd;
const TILE_CONFIG: u32 = 17;
const TILE_DATA: u32 = 18;
const BOTH_COMPONENTS: u32 = 1 << TILE_CONFIG | 1 << TILE_DATA;
const TILE_PALETTES: u32 = 0x1d;
const TILE_MULTIPLIER: u32 = 0x1e;

const AMX_BF16: u32 = 1 << 22;
const AMX_TILE: u32 = 1 << 24;
const AMX_INT8: u32 = 1 << 25;
const AMX_FP16: u32 = 1 << 21;
const AMX_COMPLEX: u32 = 1 << 8;

/// Asks Linux to let this process's guests have tile data. That must precede the first vCPU.
pub(crate) fn request_amx() {
    const ARCH_REQ_XCOMP_GUEST_PERM: libc::c_long = 0x1025;
    // SAFETY: the call takes no pointers. It fails on a host without AMX, and KVM then offers none.
    unsafe {
        libc::syscall(
            libc::SYS_arch_prctl,
            ARCH_REQ_XCOMP_GUEST_PERM,
            libc::c_long::from(TILE_DATA),
        )
    };
}

/// Without permission KVM omits the subleaf of tile data, which templates for such hosts change.
pub(super) fn complete_subleaves(leaves: &mut Vec<kvm_cpuid_entry2>) {
    let has = |index| {
        let is_it =
            |leaf: &kvm_cpuid_entry2| (leaf.function, leaf.index) == (XSAVE_COMPONENTS, index);
        leaves.iter().any(is_it)
    };
    if has(TILE_CONFIG) && !has(TILE_DATA) {
        leaves.push(kvm_cpuid_entry2 {
            function: XSAVE_COMPONENTS,
            index: TILE_DATA,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            ..Default::default()
        });
    }
}

/// Linux enables every component that it is shown, and XCR0 refuses one of these two without the other.
pub(super) fn hide_unless_whole(leaves: &mut [kvm_cpuid_entry2]) {
    let has = |place, test: fn(&kvm_cpuid_entry2) -> bool| {
        (leaves.iter()).any(|leaf| (leaf.function, leaf.index) == place && test(leaf))
    };
    if has((XSAVE_COMPONENTS, 0), |it| {
        it.eax & BOTH_COMPONENTS == BOTH_COMPONENTS
    }) && has((STRUCTURED_FEATURES, 0), |it| it.edx & AMX_TILE != 0)
    {
        return;
    }
    for leaf in leaves {
        match (leaf.function, leaf.index) {
            (STRUCTURED_FEATURES, 0) => leaf.edx &= !(AMX_BF16 | AMX_TILE | AMX_INT8),
            (STRUCTURED_FEATURES, 1) => {
                leaf.eax &= !AMX_FP16;
                leaf.edx &= !AMX_COMPLEX;
            }
            (XSAVE_COMPONENTS, 0) => leaf.eax &= !BOTH_COMPONENTS,
            (XSAVE_COMPONENTS, TILE_CONFIG | TILE_DATA) | (TILE_PALETTES | TILE_MULTIPLIER, _) => {
                set_registers(leaf, [0; 4])
            }
            _ => {}
        }
    }
}
