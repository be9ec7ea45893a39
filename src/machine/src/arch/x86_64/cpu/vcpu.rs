//! One vCPU and its thread.

use std::sync::Mutex;
use std::time::Duration;

use jumpjack_base::PhysAddr;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use kvm_bindings::{CpuId, Msrs, kvm_dtable, kvm_msr_entry, kvm_regs};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};

use super::xsave::XsaveSize;
use crate::arch::boot::{CODE_SEGMENT, DATA_SEGMENT, GDT_LIMIT, Protocol, TASK_SEGMENT};
use crate::arch::memory_map::{BOOT_PARAMS, BOOT_STACK, GDT, PAGE_TABLES};
use crate::bus::Buses;
use crate::exit::Ending;
use crate::gate::Gate;
use crate::kvm::failed;
use crate::{CpuTemplate, lock};

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        exit_io_in, exit_io_out, exit_mmio_read, exit_mmio_write, failures, kvmclock_ctrl_fails,
    }
    timings { exit_io_in_agg, exit_io_out_agg, exit_mmio_read_agg, exit_mmio_write_agg }
}

/// What firmware would have set: fast string copies, and write-back caching for all memory.
const FIRMWARE_MSRS: [(u32, u64); 2] = [(0x1a0, 1), (0x2ff, 1 << 11 | 6)];

const CR0_PROTECTED: u64 = 1 | 1 << 4;
const CR0_PROTECTED_PAGED: u64 = CR0_PROTECTED | 1 << 5 | 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const INTERRUPTS_OFF: u64 = 2;

/// How often, a millisecond apart, KVM may turn the first vCPU away before that ends the machine.
const MAX_REFUSALS: u32 = 100;

pub(crate) struct Vcpu {
    pub(super) fd: VcpuFd,
    number: u8,
    pub(super) cpuid: CpuId,
    /// Those that a template has set, which KVM may not list as worth saving.
    pub(super) changed_msrs: Vec<u32>,
    pub(super) xsave_size: XsaveSize,
    /// How many entries in a row have failed with EAGAIN.
    refusals: u32,
}

impl Vcpu {
    pub fn new(vm: &VmFd, number: u8, cpuid: CpuId) -> Result<Self> {
        let fd = vm
            .create_vcpu(number.into())
            .map_err(failed("create a vCPU"))?;
        fd.set_cpuid2(&cpuid)
            .map_err(failed("set a vCPU's features"))?;
        Ok(Self {
            fd,
            number,
            cpuid,
            changed_msrs: Vec::new(),
            xsave_size: XsaveSize::of(vm),
            refusals: 0,
        })
    }

    /// Sets the model-specific registers for a boot.
    pub fn power_on(&mut self, template: &CpuTemplate) -> Result<()> {
        for (index, value) in FIRMWARE_MSRS {
            self.set_msr(index, value).help("use a newer host kernel")?;
        }
        for &(index, change) in &template.msrs {
            let value = self
                .msr(index)
                .ok_or_else(|| Error::new(format!("KVM does not know the register {index:#x}")));
            value
                .and_then(|value| self.set_msr(index, change.apply(value)))
                .context(|| "cpu-config")
                .help("use a template that was made for this host")?;
            self.changed_msrs.push(index);
        }
        Ok(())
    }

    /// Nothing, if this vCPU has no such register.
    pub(super) fn msr(&self, index: u32) -> Option<u64> {
        let mut list = one_msr(index, 0);
        (self.fd.get_msrs(&mut list) == Ok(1)).then(|| list.as_slice()[0].data)
    }

    pub(super) fn set_msr(&self, index: u32, value: u64) -> Result<()> {
        match self
            .fd
            .set_msrs(&one_msr(index, value))
            .map_err(failed("set a vCPU's registers"))?
        {
            1 => Ok(()),
            _ => Err(Error::new(format!(
                "KVM refuses the value for the register {index:#x}"
            ))),
        }
    }

    /// Keeps the guest's watchdogs from taking a pause for a hang. Returns false for a guest that does
    /// not use KVM's clock.
    pub(super) fn announce_pause(&self) -> bool {
        self.fd.kvmclock_ctrl().is_ok()
    }

    /// Points the first vCPU at the kernel. The kernel starts the others.
    pub fn enter_kernel(&self, entry: PhysAddr, protocol: Protocol) -> Result<()> {
        let mut special = self
            .fd
            .get_sregs()
            .map_err(failed("read a vCPU's registers"))?;
        special.cs = CODE_SEGMENT;
        [special.ds, special.es, special.fs, special.gs, special.ss] = [DATA_SEGMENT; 5];
        special.tr = TASK_SEGMENT;
        special.idt = kvm_dtable::default();
        let mut general = kvm_regs {
            rip: entry.0,
            rsp: BOOT_STACK.0,
            rflags: INTERRUPTS_OFF,
            ..Default::default()
        };
        match protocol {
            Protocol::Linux64 => {
                (special.gdt.base, special.gdt.limit) = (GDT.0, GDT_LIMIT);
                (special.cr0, special.cr3, special.cr4, special.efer) =
                    (CR0_PROTECTED_PAGED, PAGE_TABLES.0, CR4_PAE, EFER_LONG_MODE);
                general.rsi = BOOT_PARAMS.0;
            }
            // The kernel brings a GDT of its own.
            Protocol::Pvh => {
                (special.cs.l, special.cs.db, special.cr0) = (0, 1, CR0_PROTECTED);
                general.rbx = BOOT_PARAMS.0;
            }
        }
        self.fd
            .set_sregs(&special)
            .map_err(failed("set a vCPU's registers"))?;
        self.fd
            .set_regs(&general)
            .map_err(failed("set a vCPU's registers"))
    }

    /// Runs the guest until the machine ends. `vcpu` is unlocked while the machine is paused.
    pub fn run(
        vcpu: &Mutex<Self>,
        buses: &Buses,
        gate: &Gate,
        ending: &Ending,
        counters: &Counters,
    ) -> Result<()> {
        while let Some(_pass) = gate.enter() {
            let mut vcpu = lock(vcpu);
            loop {
                if ending.is_stopping() {
                    return Ok(());
                }
                // KVM finishes a port or memory access only on the next entry, so a pause needs one
                // more, which runs none of the guest's code.
                let is_pausing = gate.is_closed();
                vcpu.fd.set_kvm_immediate_exit(is_pausing.into());
                let was_interrupted = vcpu
                    .run_to_next_exit(buses, counters)
                    .inspect_err(|_| counters.failures.bump())?;
                if is_pausing && was_interrupted {
                    if !vcpu.announce_pause() {
                        counters.kvmclock_ctrl_fails.bump();
                    }
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns true if the exit was not the guest's doing.
    // No message gives the guest's registers: they would show where its kernel is.
    fn run_to_next_exit(&mut self, buses: &Buses, counters: &Counters) -> Result<bool> {
        let (number, refusals) = (self.number, std::mem::take(&mut self.refusals));
        match self.fd.run() {
            Ok(VcpuExit::IoIn(port, data)) => {
                counters.exit_io_in.bump();
                (counters.exit_io_in_agg).time(|| buses.ports.read(port.into(), data));
            }
            Ok(VcpuExit::IoOut(port, data)) => {
                counters.exit_io_out.bump();
                (counters.exit_io_out_agg).time(|| buses.ports.write(port.into(), data));
            }
            Ok(VcpuExit::MmioRead(address, data)) => {
                counters.exit_mmio_read.bump();
                (counters.exit_mmio_read_agg).time(|| buses.mmio.read(address, data));
            }
            Ok(VcpuExit::MmioWrite(address, data)) => {
                counters.exit_mmio_write.bump();
                (counters.exit_mmio_write_agg).time(|| buses.mmio.write(address, data));
            }
            Ok(VcpuExit::Intr) => return Ok(true),
            Ok(VcpuExit::Shutdown) => {
                return Err(Error::new(format!("the guest had a triple fault on vCPU {number}")).with_kind(ErrorKind::Guest)
                    .help("add earlyprintk=serial console=ttyS0 to boot_args to see how far it gets; reboot=t also ends this way"));
            }
            Ok(VcpuExit::FailEntry(reason, _)) => {
                let cause = format!("the processor refused to enter it, for reason {reason:#x}");
                return Err(cannot_run(number, &cause));
            }
            Ok(VcpuExit::InternalError) => {
                // SAFETY: KVM has filled in this member of the union, for this kind of exit.
                let suberror = unsafe { self.fd.get_kvm_run().__bindgen_anon_1.internal.suberror };
                return Err(cannot_run(number, &format!("internal error {suberror}")));
            }
            Ok(other) => {
                return Err(Error::new(format!(
                    "vCPU {number} stopped for a reason that the monitor does not handle: {other:?}"
                )));
            }
            Err(errno) if errno.errno() == libc::EINTR => return Ok(true),
            Err(errno) if errno.errno() == libc::EAGAIN => {
                self.refusals = refusals.saturating_add(1);
                return self.wait_after_refusal().map(|()| true);
            }
            Err(errno) => return Err(failed("run a vCPU")(errno)),
        }
        Ok(false)
    }

    /// EAGAIN tells of the start of a vCPU that was waiting for one, which the first never is. It also
    /// tells that KVM cannot start its own thread, which since Linux 6.12 counts as one of ours.
    fn wait_after_refusal(&self) -> Result<()> {
        if self.number == 0 && self.refusals >= MAX_REFUSALS {
            return Err(
                Error::new("KVM cannot start the thread that it needs for this guest").help(
                    "raise pids.max of the monitor's cgroup, or its user's limit on processes",
                ),
            );
        }
        if self.refusals > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

fn cannot_run(vcpu: u8, cause: &str) -> Error {
    Error::new(format!("KVM could not run the guest's code on vCPU {vcpu}: {cause}")).with_kind(ErrorKind::Unsupported)
        .help("if `jumpjack doctor` finds no hardware virtualization, run the monitor under `jumpjack emulate`")
}

fn one_msr(index: u32, data: u64) -> Msrs {
    Msrs::from_entries(&[kvm_msr_entry {
        index,
        data,
        ..Default::default()
    }])
    .expect("there is room for one")
}
