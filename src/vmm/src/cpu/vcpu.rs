//! One vCPU and its thread.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use jumpjack_error::{Error, Result};
use jumpjack_rando::PhysAddr;
use kvm_bindings::{Msrs, kvm_dtable, kvm_msr_entry, kvm_regs};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::CpuModel;
use crate::boot::{CODE_SEGMENT, DATA_SEGMENT, GDT_LIMIT, TASK_SEGMENT};
use crate::devices::Bus;
use crate::exit::Ending;
use crate::kvm::failed;
use crate::memory::Memory;
use crate::memory_map::{BOOT_PARAMS, BOOT_STACK, GDT, PAGE_TABLES};

/// What firmware would have set: fast string copies, and write-back caching for all memory.
const FIRMWARE_MSRS: [(u32, u64); 2] = [(0x1a0, 1), (0x2ff, 1 << 11 | 6)];

const CR0_PROTECTED_PAGED: u64 = 1 | 1 << 4 | 1 << 5 | 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const INTERRUPTS_OFF: u64 = 2;

pub(crate) struct Vcpu {
    fd: VcpuFd,
    number: u8,
}

impl Vcpu {
    pub fn new(vm: &VmFd, number: u8, model: &CpuModel) -> Result<Self> {
        let fd = vm
            .create_vcpu(number.into())
            .map_err(failed("create a vCPU"))?;
        fd.set_cpuid2(&model.cpuid(number)?)
            .map_err(failed("set a vCPU's features"))?;
        let entries = FIRMWARE_MSRS.map(|(index, data)| kvm_msr_entry {
            index,
            data,
            ..Default::default()
        });
        let taken = fd
            .set_msrs(&Msrs::from_entries(&entries).map_err(Error::new)?)
            .map_err(failed("set a vCPU's registers"))?;
        if let Some(refused) = entries.get(taken) {
            return Err(Error::new(format!(
                "KVM does not know the register {:#x}",
                refused.index
            ))
            .help("use a newer host kernel"));
        }
        Ok(Self { fd, number })
    }

    pub fn number(&self) -> u8 {
        self.number
    }

    /// Points the first vCPU at the kernel, in long mode. The kernel starts the others.
    pub fn enter_kernel(&self, entry: PhysAddr) -> Result<()> {
        let mut special = self
            .fd
            .get_sregs()
            .map_err(failed("read a vCPU's registers"))?;
        special.cs = CODE_SEGMENT;
        [special.ds, special.es, special.fs, special.gs, special.ss] = [DATA_SEGMENT; 5];
        special.tr = TASK_SEGMENT;
        special.gdt = kvm_dtable {
            base: GDT.0,
            limit: GDT_LIMIT,
            ..Default::default()
        };
        special.idt = kvm_dtable::default();
        (special.cr0, special.cr3, special.cr4, special.efer) =
            (CR0_PROTECTED_PAGED, PAGE_TABLES.0, CR4_PAE, EFER_LONG_MODE);
        self.fd
            .set_sregs(&special)
            .map_err(failed("set a vCPU's registers"))?;
        let general = kvm_regs {
            rip: entry.0,
            rsi: BOOT_PARAMS.0,
            rsp: BOOT_STACK.0,
            rflags: INTERRUPTS_OFF,
            ..Default::default()
        };
        self.fd
            .set_regs(&general)
            .map_err(failed("set a vCPU's registers"))
    }

    /// Runs the guest until the machine ends, keeping its memory mapped until then.
    pub fn run(mut self, bus: &Bus, ending: &Ending, _memory: Arc<Memory>) {
        while !ending.is_stopping() {
            if let Err(error) = self.run_to_next_exit(bus) {
                ending.end(Err(error));
            }
        }
    }

    // No message gives the guest's registers: they would show where its kernel is.
    fn run_to_next_exit(&mut self, bus: &Bus) -> Result<()> {
        let number = self.number;
        match self.fd.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.write_port(port, data),
            Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(PhysAddr(address), data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(PhysAddr(address), data),
            Ok(VcpuExit::Intr) => {}
            Ok(VcpuExit::Shutdown) => {
                return Err(Error::new(format!("the guest had a triple fault on vCPU {number}"))
                    .help("add earlyprintk=serial console=ttyS0 to boot_args to see how far it gets; reboot=t also ends this way"));
            }
            Ok(VcpuExit::InternalError | VcpuExit::FailEntry(..)) => {
                return Err(Error::new(format!("KVM could not run the guest's code on vCPU {number}"))
                    .help("if `jumpjack doctor` finds no hardware virtualization, run the monitor under `jumpjack emulate`"));
            }
            Ok(other) => {
                return Err(Error::new(format!(
                    "vCPU {number} stopped for a reason that the monitor does not handle: {other:?}"
                )));
            }
            // A signal, or the start of a vCPU that was waiting for one.
            Err(errno) if matches!(errno.errno(), libc::EINTR | libc::EAGAIN) => {}
            Err(errno) => return Err(failed("run a vCPU")(errno)),
        }
        Ok(())
    }
}

/// Lets a signal bring a vCPU's thread out of the guest, without ending the process.
pub(crate) fn allow_interruption() -> Result<()> {
    extern "C" fn nothing(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
    Ok(register_signal_handler(SIGRTMIN(), nothing).map_err(std::io::Error::from)?)
}

/// A signal that comes just before a thread enters the guest is lost, so it is sent again.
pub(crate) fn interrupt_until_finished(threads: &[JoinHandle<()>]) {
    loop {
        let mut running = threads
            .iter()
            .filter(|thread| !thread.is_finished())
            .peekable();
        if running.peek().is_none() {
            return;
        }
        for thread in running {
            // It can fail only for a thread that has just finished.
            let _ = thread.kill(SIGRTMIN());
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}
