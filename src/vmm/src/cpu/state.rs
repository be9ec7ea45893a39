//! A vCPU's part of a snapshot.

use std::collections::BTreeMap;

use jumpjack_error::{Context, Error, Result};
use kvm_bindings::{
    CpuId, kvm_cpuid_entry2, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs,
    kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VmFd};
use serde::{Deserialize, Serialize};

use super::Vcpu;
use crate::kvm::failed;

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
/// KVM keeps the MTRRs, but leaves them off its list.
const MTRRS: [std::ops::RangeInclusive<u32>; 5] = [
    0x200..=0x20f,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26f,
    0x2ff..=0x2ff,
];
/// Those of nested virtualization and of Hyper-V, which a guest is not offered.
const NOT_OFFERED: [std::ops::RangeInclusive<u32>; 2] = [0x480..=0x493, 0x4000_0000..=0x4000_01ff];
/// The most that KVM puts up with, without scaling the TSC: 250 in a million.
const TSC_TOLERANCE: u32 = 4000;
const SAME_HOST: &str =
    "load it on a host with the processor and the kernel of the one that took it";

#[derive(Serialize, Deserialize)]
pub(crate) struct VcpuState {
    cpuid: Vec<kvm_cpuid_entry2>,
    tsc_khz: Option<u32>,
    run_state: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    extended: Box<kvm_xsave>,
    extended_control: kvm_xcrs,
    debug: kvm_debugregs,
    local_apic: Box<kvm_lapic_state>,
    /// In this order the TSC comes before the deadline that is measured against it.
    msrs: BTreeMap<u32, u64>,
    events: kvm_vcpu_events,
}

impl VcpuState {
    pub fn save(kvm: &Kvm, vcpu: &Vcpu) -> Result<Self> {
        let (fd, failed) = (&vcpu.fd, || failed("read a vCPU's state"));
        // Reading the run state takes in pending start-up signals, so it is first; events are last.
        Ok(Self {
            run_state: fd.get_mp_state().map_err(failed())?,
            cpuid: vcpu.cpuid.as_slice().to_vec(),
            tsc_khz: fd.get_tsc_khz().ok(),
            general: fd.get_regs().map_err(failed())?,
            special: fd.get_sregs().map_err(failed())?,
            extended: Box::new(fd.get_xsave().map_err(failed())?),
            extended_control: fd.get_xcrs().map_err(failed())?,
            debug: fd.get_debug_regs().map_err(failed())?,
            local_apic: Box::new(fd.get_lapic().map_err(failed())?),
            msrs: save_msrs(kvm, vcpu)?,
            events: fd.get_vcpu_events().map_err(failed())?,
        })
    }

    /// A vCPU that claims to be what the saved one did.
    pub fn create(&self, vm: &VmFd, number: u8) -> Result<Vcpu> {
        let ours = std::arch::x86_64::__cpuid(0);
        let is_foreign = |leaf: &kvm_cpuid_entry2| leaf.function == 0 && leaf.ebx != ours.ebx;
        if self.cpuid.iter().any(is_foreign) {
            return Err(
                Error::new("the snapshot was taken on another maker's processor").help(SAME_HOST),
            );
        }
        Vcpu::new(
            vm,
            number,
            CpuId::from_entries(&self.cpuid).map_err(Error::new)?,
        )
    }

    pub fn restore(&self, vm: &VmFd, vcpu: &mut Vcpu) -> Result<()> {
        let failed = || |errno| Error::new(failed("set a vCPU's state")(errno)).help(SAME_HOST);
        let fd = &vcpu.fd;
        if let (Some(saved), Ok(ours)) = (self.tsc_khz, fd.get_tsc_khz())
            && saved.abs_diff(ours) > ours / TSC_TOLERANCE
        {
            fd.set_tsc_khz(saved).map_err(|_| {
                Error::new(format!("the guest's TSC runs at {saved} kHz, and this host cannot scale its own {ours} kHz")).help(SAME_HOST)
            })?;
        }
        if usize::try_from(vm.check_extension_int(Cap::Xsave2))
            .is_ok_and(|size| size > size_of::<kvm_xsave>())
        {
            return Err(Error::new(
                "this process has asked for AMX in guests, which snapshots do not hold",
            ));
        }
        // The APIC needs its base from the special registers, the deadline timer needs the APIC, and
        // setting the general registers drops pending events.
        fd.set_mp_state(self.run_state).map_err(failed())?;
        fd.set_regs(&self.general).map_err(failed())?;
        fd.set_sregs(&self.special).map_err(failed())?;
        // SAFETY: KVM reads no more than the structure holds, as was checked above.
        unsafe { fd.set_xsave(&self.extended) }.map_err(failed())?;
        fd.set_xcrs(&self.extended_control).map_err(failed())?;
        fd.set_debug_regs(&self.debug).map_err(failed())?;
        fd.set_lapic(&self.local_apic).map_err(failed())?;
        for (&index, &value) in &self.msrs {
            // Some registers can be read but not written, and some hosts lack one that was never used.
            if vcpu.msr(index).unwrap_or(0) != value {
                vcpu.set_msr(index, value).help(SAME_HOST)?;
            }
        }
        fd.set_vcpu_events(&self.events).map_err(failed())?;
        vcpu.announce_pause();
        vcpu.changed_msrs = self.msrs.keys().copied().collect();
        Ok(())
    }
}

fn save_msrs(kvm: &Kvm, vcpu: &Vcpu) -> Result<BTreeMap<u32, u64>> {
    let listed = kvm
        .get_msr_index_list()
        .map_err(failed("list a vCPU's registers"))?;
    let offered = listed
        .as_slice()
        .iter()
        .filter(|index| !NOT_OFFERED.iter().any(|range| range.contains(index)));
    let indices = offered
        .chain(&vcpu.changed_msrs)
        .copied()
        .chain(MTRRS.into_iter().flatten());
    let mut msrs: BTreeMap<u32, u64> = indices
        .filter_map(|index| Some((index, vcpu.msr(index)?)))
        .collect();
    // A deadline that has just passed reads as 0, while its interrupt may not be in the APIC yet.
    // A timer interrupt too many does no harm, but a guest that misses one can sleep for ever.
    if let Some(&now) = msrs.get(&TSC)
        && let Some(deadline @ 0) = msrs.get_mut(&TSC_DEADLINE)
    {
        *deadline = now;
    }
    Ok(msrs)
}
