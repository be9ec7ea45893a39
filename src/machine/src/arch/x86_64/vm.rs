//! The devices that KVM itself emulates: the interrupt controllers, the PIT and the clock.

use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use jumpjack_error::{Context, Result};
use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    KVM_PIT_SPEAKER_DUMMY, KVM_PMU_CAP_DISABLE, KVMIO, kvm_clock_data, kvm_enable_cap, kvm_irqchip,
    kvm_pit_config, kvm_reinject_control, kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VmFd};
use rustix::event::PollFlags;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_io_nr;

use super::cpu::request_amx;
use super::memory_map::KVM_TSS;
use crate::exit::Ending;
use crate::kvm::{self, failed};
use crate::snapshot::schema::x86_64 as schema;
use crate::{check_call, wait};

/// A VM with its memory and its interrupt controllers, but no vCPUs yet.
pub(crate) fn create(kvm: &Kvm, slots: &[kvm_userspace_memory_region]) -> Result<VmFd> {
    request_amx();
    // Adding a slot waits for readers of the VM's tables. That takes microseconds now, and
    // milliseconds for a while after the interrupt controllers or an ioeventfd have been added.
    let vm = kvm::create_vm(kvm, slots)?;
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
    vm.set_tss_address(KVM_TSS)
        .map_err(failed("place its task segment"))?;
    vm.create_irq_chip()
        .map_err(failed("create the interrupt controllers"))?;
    Ok(vm)
}

pub(crate) fn add_pit(vm: &VmFd) -> Result<()> {
    let timer = kvm_pit_config {
        flags: KVM_PIT_SPEAKER_DUMMY,
        ..Default::default()
    };
    vm.create_pit2(timer).map_err(failed("create the timer"))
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

pub(crate) fn save(vm: &VmFd) -> Result<schema::Vm> {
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
    Ok(schema::Vm {
        timer: match vm.get_pit2() {
            Err(errno) if errno.errno() == libc::ENXIO => Default::default(),
            state => state.map_err(failed("read the timer"))?,
        },
        interrupt_controllers,
        clock_ns: vm
            .get_clock()
            .map_err(failed("read the guest's clock"))?
            .clock,
        saved_at: time_of_day(),
    })
}

/// The time since the snapshot, by the hosts' clocks.
pub(crate) fn age(saved: &schema::Vm) -> Duration {
    time_of_day().saturating_sub(saved.saved_at)
}

/// The guest's clock jumps by `passed`.
pub(crate) fn restore(vm: &VmFd, saved: &schema::Vm, passed: Duration) -> Result<()> {
    if saved.has_pit() {
        add_pit(vm)?;
        vm.set_pit2(&saved.timer).map_err(failed("set the timer"))?;
    }
    for chip in &saved.interrupt_controllers {
        vm.set_irqchip(chip)
            .map_err(failed("set an interrupt controller"))?;
    }
    // KVM can add this by itself, but only on hosts whose own clock is the TSC.
    let passed = u64::try_from(passed.as_nanos()).unwrap_or(0);
    let clock = kvm_clock_data {
        clock: saved.clock_ns.wrapping_add(passed),
        ..Default::default()
    };
    vm.set_clock(&clock)
        .map_err(failed("set the guest's clock"))
}

fn time_of_day() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
