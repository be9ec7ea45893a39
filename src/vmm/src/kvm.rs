//! Creating the VM in the host's kernel.

use std::io;

use jumpjack_error::{Context, Error, Result};
use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config, kvm_userspace_memory_region};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VmFd};

use crate::Topology;
use crate::cpu::{CpuModel, Vcpu};
use crate::devices::Doorbell;
use crate::memory_map::KVM_TSS;

const ASK_THE_DOCTOR: &str = "`jumpjack doctor` says what this host lacks";

/// Describes a failed KVM call, as `cannot ...`.
pub(crate) fn failed(doing: &str) -> impl FnOnce(kvm_ioctls::Error) -> Error {
    move |errno| {
        Error::from(io::Error::from(errno))
            .context(format!("KVM cannot {doing}"))
            .help(ASK_THE_DOCTOR)
    }
}

/// A VM whose vCPUs have not run.
pub(crate) struct NewVm {
    pub vm: VmFd,
    pub vcpus: Vec<Vcpu>,
    pub has_rdrand: bool,
}

pub(crate) fn create(
    slots: &[kvm_userspace_memory_region],
    doorbells: &[Doorbell],
    topology: Topology,
) -> Result<NewVm> {
    let kvm = open()?;
    let vm = kvm.create_vm().map_err(failed("create a VM"))?;
    // Each of these waits for readers of the VM's tables. That takes microseconds here, and
    // milliseconds once the interrupt controllers exist.
    for &slot in slots {
        // SAFETY: the slots describe the guest's own mapping. KVM touches it only while a vCPU
        // runs, and each vCPU's thread keeps the mapping alive.
        unsafe { vm.set_user_memory_region(slot) }.map_err(failed("take the guest's memory"))?;
    }
    vm.set_tss_address(KVM_TSS)
        .map_err(failed("place its task segment"))?;
    for doorbell in doorbells {
        let address = IoEventAddress::Mmio(doorbell.address.0);
        vm.register_ioevent(doorbell.wakeup.event(), &address, NoDatamatch)
            .map_err(failed("connect a device"))?;
    }
    vm.create_irq_chip()
        .map_err(failed("create the interrupt controllers"))?;
    let timer = kvm_pit_config {
        flags: KVM_PIT_SPEAKER_DUMMY,
        ..Default::default()
    };
    vm.create_pit2(timer).map_err(failed("create the timer"))?;

    let model = CpuModel::of_host(&kvm, topology)?;
    model.check_reach(
        slots
            .iter()
            .map(|slot| slot.guest_phys_addr + slot.memory_size)
            .max()
            .unwrap_or(0),
    )?;
    let vcpus = (0..topology.vcpus)
        .map(|number| Vcpu::new(&vm, number, &model))
        .collect::<Result<_>>()?;
    Ok(NewVm {
        vm,
        vcpus,
        has_rdrand: model.has_rdrand(),
    })
}

fn open() -> Result<Kvm> {
    Kvm::new().map_err(io::Error::from).or_else(|error| {
        let help = match error.kind() {
            io::ErrorKind::PermissionDenied => "join the group that owns /dev/kvm (usually kvm) and log in again, or use `jumpjack emulate`",
            _ => "turn on virtualization and load the kvm module, or use `jumpjack emulate`; `jumpjack doctor` says more",
        };
        Err(error).context(|| "cannot open /dev/kvm").help(help)
    })
}
