//! A vCPU's part of a snapshot.

use std::time::Duration;

use jumpjack_error::{Context, Error, Result};
use kvm_bindings::{CpuId, kvm_cpuid_entry2};
use kvm_ioctls::{Kvm, VmFd};

use super::model::uses_shadow_stacks;
use super::{Vcpu, msrs, tsc, xsave};
use crate::kvm::failed;
use crate::snapshot::schema::x86_64 as schema;

const SAME_HOST: &str =
    "load it on a host with the processor and the kernel of the one that took it";

pub(crate) fn save_vcpu(kvm: &Kvm, vcpu: &Vcpu) -> Result<schema::Vcpu> {
    let (fd, failed) = (&vcpu.fd, || failed("read a vCPU's state"));
    let listed = kvm.get_msr_index_list().map_err(failed())?;
    // Reading the run state takes in pending start-up signals, so it is first; events are last.
    let run_state = fd.get_mp_state().map_err(failed())?;
    let special = fd.get_sregs().map_err(failed())?;
    let shadow_stack_pointer = match uses_shadow_stacks(vcpu.cpuid.as_slice(), special.cr4) {
        true => xsave::shadow_stack_pointer(fd)?,
        false => None,
    };
    Ok(schema::Vcpu {
        run_state,
        special,
        shadow_stack_pointer,
        cpuid: vcpu.cpuid.as_slice().to_vec(),
        tsc_khz: fd.get_tsc_khz().ok(),
        general: fd.get_regs().map_err(failed())?,
        extended: vcpu.xsave_size.read(fd)?,
        extended_control: fd.get_xcrs().map_err(failed())?,
        debug: fd.get_debug_regs().map_err(failed())?,
        local_apic: Box::new(fd.get_lapic().map_err(failed())?),
        msrs: msrs::save(listed.as_slice(), &vcpu.changed_msrs, |it| vcpu.msr(it)),
        events: fd.get_vcpu_events().map_err(failed())?,
    })
}

/// A vCPU that claims to be what the saved one did, and whose TSC runs as fast.
fn create(saved: &schema::Vcpu, vm: &VmFd, number: u8) -> Result<Vcpu> {
    let ours = std::arch::x86_64::__cpuid(0);
    let is_foreign = |leaf: &kvm_cpuid_entry2| leaf.function == 0 && leaf.ebx != ours.ebx;
    if saved.cpuid.iter().any(is_foreign) {
        return Err(
            Error::new("the snapshot was taken on another maker's processor").help(SAME_HOST),
        );
    }
    let cpuid = CpuId::from_entries(&saved.cpuid).map_err(Error::new)?;
    let vcpu = Vcpu::new(vm, number, cpuid)?;
    if let Some(khz) = saved.tsc_khz {
        tsc::set_rate(&vcpu, khz).help(SAME_HOST)?;
    }
    Ok(vcpu)
}

fn restore(saved: &schema::Vcpu, vcpu: &mut Vcpu) -> Result<()> {
    let (fd, failed) = (&vcpu.fd, || failed("set a vCPU's state"));
    // The APIC needs its base from the special registers, the deadline timer needs the APIC, and
    // setting the general registers drops pending events.
    fd.set_mp_state(saved.run_state).map_err(failed())?;
    fd.set_regs(&saved.general).map_err(failed())?;
    fd.set_sregs(&saved.special).map_err(failed())?;
    vcpu.xsave_size.write(fd, &saved.extended)?;
    fd.set_xcrs(&saved.extended_control).map_err(failed())?;
    fd.set_debug_regs(&saved.debug).map_err(failed())?;
    fd.set_lapic(&saved.local_apic).map_err(failed())?;
    for (index, value) in msrs::writes(&saved.msrs, |index| vcpu.msr(index)) {
        vcpu.set_msr(index, value)?;
    }
    if let Some(pointer) = saved.shadow_stack_pointer {
        xsave::set_shadow_stack_pointer(fd, pointer)?;
    }
    fd.set_vcpu_events(&saved.events).map_err(failed())?;
    vcpu.announce_pause();
    vcpu.changed_msrs = saved.msrs.keys().copied().collect();
    Ok(())
}

/// Makes the vCPUs of a snapshot. Their TSC jumps by what `passed` gives.
pub(crate) fn restore_vcpus(
    vm: &VmFd,
    saved: &[schema::Vcpu],
    passed: impl FnOnce() -> Duration,
) -> Result<Vec<Vcpu>> {
    // A new vCPU resets the TSC that all of them share, so every one exists before any is set.
    let created = saved
        .iter()
        .zip(0..)
        .map(|(state, number)| create(state, vm, number));
    let mut vcpus = created.collect::<Result<Vec<_>>>()?;

    // Other registers touch guest RAM, and a slow page server between two writes would part the TSCs.
    let count_of = |state: &schema::Vcpu| state.msrs.get(&msrs::TSC).copied();
    let counts: Vec<u64> = saved.iter().filter_map(count_of).collect();
    let khz = saved.first().and_then(|state| state.tsc_khz).unwrap_or(0);
    for (number, count) in tsc::writes(&counts, khz, passed()) {
        vcpus[number].set_msr(msrs::TSC, count).help(SAME_HOST)?;
    }

    for (state, vcpu) in saved.iter().zip(&mut vcpus) {
        restore(state, vcpu).map_err(|error| Error::new(error).help(SAME_HOST))?;
    }
    Ok(vcpus)
}
