//! The VM in the host's kernel, apart from its vCPUs.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use jumpjack_error::{Context, Error, Result};
use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    KVM_PIT_SPEAKER_DUMMY, KVM_PMU_CAP_DISABLE, KVMIO, kvm_clock_data, kvm_enable_cap, kvm_irqchip,
    kvm_pit_config, kvm_pit_state2, kvm_reinject_control, kvm_userspace_memory_region,
};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VmFd};
use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_io_nr;

use crate::cpu::request_amx;
use crate::devices::Doorbell;
use crate::exit::Ending;
use crate::memory_map::KVM_TSS;
use crate::{check_call, wait};

const ASK_THE_DOCTOR: &str = "`jumpjack doctor` says what this host lacks";

/// Describes a failed KVM call, as `cannot ...`.
pub(crate) fn failed(doing: &str) -> impl FnOnce(kvm_ioctls::Error) -> Error {
    move |errno| {
        Error::from(io::Error::from(errno))
            .context(format!("KVM cannot {doing}"))
            .help(ASK_THE_DOCTOR)
    }
}

/// A VM with its memory and KVM's own devices, but no vCPUs yet.
pub(crate) fn create(
    kvm: &Kvm,
    slots: &[kvm_userspace_memory_region],
    doorbells: &[Doorbell],
) -> Result<VmFd> {
    request_amx();
    let vm = until_uninterrupted(|| kvm.create_vm()).map_err(failed("create a VM"))?;
    // AMD's counters work whatever CPUID says. Hosts before Linux 5.18 cannot take them away.
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0 {
        let no_counters = kvm_enable_cap {
            cap: KVM_CAP_PMU_CAPABILITY,
            args: [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0],
            ..Default::default()
        };
        vm.enable_cap(&no_counters)
            .map_err(failed("turn the performance counters off"))?;
    }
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
        let event = doorbell.wakeup.event();
        match doorbell.value {
            Some(value) => vm.register_ioevent(event, &address, value),
            None => vm.register_ioevent(event, &address, NoDatamatch),
        }
        .map_err(failed("connect a device"))?;
    }
    vm.create_irq_chip()
        .map_err(failed("create the interrupt controllers"))?;
    let timer = kvm_pit_config {
        flags: KVM_PIT_SPEAKER_DUMMY,
        ..Default::default()
    };
    vm.create_pit2(timer).map_err(failed("create the timer"))?;
    Ok(vm)
}

/// Making a VM locks every mapping of the process. That gives up whenever the thread has work
/// pending, as on a busy host, even if no signal comes.
fn until_uninterrupted<T>(
    mut call: impl FnMut() -> std::result::Result<T, kvm_ioctls::Error>,
) -> std::result::Result<T, kvm_ioctls::Error> {
    loop {
        match call() {
            Err(errno) if errno.errno() == libc::EINTR => {}
            result => return result,
        }
    }
}

ioctl_io_nr!(KVM_REINJECT_CONTROL, KVMIO, 0x71);

/// KVM keeps AMD's interrupt acceleration (AVIC) off for as long as the PIT makes up for lost ticks.
/// Changing that takes some 20 ms, during which the guest cannot use the PIT, so the boot goes first.
pub(crate) fn stop_timer_reinjection(vm: &VmFd, ending: &Ending) -> Result<()> {
    let boot = Duration::from_secs(1);
    if wait([(ending.as_fd(), PollFlags::IN)], Some(boot))? == [true] {
        return Ok(());
    }
    let off = kvm_reinject_control::default();
    // SAFETY: KVM only reads the structure, which is the one that this request takes.
    let result = check_call(unsafe { ioctl_with_ref(vm, KVM_REINJECT_CONTROL(), &off) });
    (result.map(drop)).context(|| "KVM cannot stop the timer's reinjection")
}

/// The part of a snapshot that KVM's own devices hold.
#[derive(Serialize, Deserialize)]
pub(crate) struct VmState {
    timer: kvm_pit_state2,
    interrupt_controllers: [kvm_irqchip; 3],
    clock_ns: u64,
    /// The host's time of day, since 1970.
    saved_at: Duration,
}

impl VmState {
    pub fn save(vm: &VmFd) -> Result<Self> {
        let chips = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        let mut interrupt_controllers = chips.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        });
        for chip in &mut interrupt_controllers {
            vm.get_irqchip(chip)
                .map_err(failed("read an interrupt controller"))?;
        }
        Ok(Self {
            timer: vm.get_pit2().map_err(failed("read the timer"))?,
            interrupt_controllers,
            clock_ns: vm
                .get_clock()
                .map_err(failed("read the guest's clock"))?
                .clock,
            saved_at: time_of_day(),
        })
    }

    /// The time since the snapshot, by the hosts' clocks.
    pub fn age(&self) -> Duration {
        time_of_day().saturating_sub(self.saved_at)
    }

    /// The guest's clock jumps by `passed`.
    pub fn restore(&self, vm: &VmFd, passed: Duration) -> Result<()> {
        vm.set_pit2(&self.timer).map_err(failed("set the timer"))?;
        for chip in &self.interrupt_controllers {
            vm.set_irqchip(chip)
                .map_err(failed("set an interrupt controller"))?;
        }
        // KVM can add this by itself, but only on hosts whose own clock is the TSC.
        let passed = u64::try_from(passed.as_nanos()).unwrap_or(0);
        let clock = kvm_clock_data {
            clock: self.clock_ns.wrapping_add(passed),
            ..Default::default()
        };
        vm.set_clock(&clock)
            .map_err(failed("set the guest's clock"))
    }
}

fn time_of_day() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub(crate) fn open() -> Result<Kvm> {
    Kvm::new().map_err(io::Error::from).or_else(|error| {
        let help = match error.kind() {
            io::ErrorKind::PermissionDenied => "join the group that owns /dev/kvm (usually kvm) and log in again, or use `jumpjack emulate`",
            _ => "turn on virtualization and load the kvm module, or use `jumpjack emulate`; `jumpjack doctor` says more",
        };
        Err(error).context(|| "cannot open /dev/kvm").help(help)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interrupted_call_is_made_again() {
        let mut errors = [libc::EINTR, libc::EINTR, libc::ENOMEM, libc::EINTR].into_iter();
        let call = || Err::<(), _>(kvm_ioctls::Error::new(errors.next().unwrap()));
        assert_eq!(until_uninterrupted(call).unwrap_err().errno(), libc::ENOMEM);
    }
}
