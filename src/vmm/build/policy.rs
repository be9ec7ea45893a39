//! The system calls that each kind of thread may make. Any other ends the monitor.

use kvm_bindings::*;
use libc::{
    _IO, _IOR, _IOW, _IOWR, AF_UNIX, F_GETFD, F_OFD_GETLK, F_OFD_SETLK, F_SETLEASE, FIONBIO,
    FUTEX_CLOCK_REALTIME, FUTEX_PRIVATE_FLAG, FUTEX_WAIT, FUTEX_WAIT_BITSET, FUTEX_WAKE,
    MADV_DONTNEED, MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_PRIVATE, PROT_READ, PROT_WRITE, SOCK_CLOEXEC,
    SOCK_NONBLOCK, SOCK_STREAM, STDIN_FILENO, TCGETS, TCGETS2, TCSETS, TCSETS2, TUNSETOFFLOAD,
};
use serde_json::{Value, json};

/// Stands for the monitor's process id, which is put in as a filter is installed. No process has it.
pub const OWN_PID: u32 = 0x7fff_7069;

/// The libc crate does not name it.
const F_SETSIG: i32 = 10;

type Rules = Vec<Value>;

/// In the JSON that seccompiler reads.
pub fn document() -> Value {
    let vectored = || any(&["preadv2", "pwritev2"]);
    let threads = [
        ("vmm", [owner(), interrupts()].concat()),
        ("api", listener()),
        ("vcpu", [vcpu(), interrupts()].concat()),
        ("console", interrupts()),
        (
            "block",
            [vectored(), any(&["fdatasync"]), interrupts()].concat(),
        ),
        (
            "nbd",
            [
                any(&["preadv2", "recvfrom", "sendto"]),
                connector(),
                interrupts(),
            ]
            .concat(),
        ),
        ("watcher", any(&["recvfrom"])),
        ("net", [vectored(), interrupts()].concat()),
        (
            "vsock",
            [
                vectored(),
                any(&["epoll_ctl", "epoll_pwait"]),
                listener(),
                connector(),
                interrupts(),
            ]
            .concat(),
        ),
        ("entropy", [any(&["getrandom"]), interrupts()].concat()),
        ("balloon", interrupts()),
        ("sweeper", Vec::new()),
        (
            "timer",
            vec![ioctl("KVM_REINJECT_CONTROL", _IO(KVMIO, 0x71))],
        ),
    ];
    let filter = |(thread, own): (&str, Rules)| {
        let rules = [own, every_thread()].concat();
        let filter = json!({"default_action": "trap", "filter_action": "allow", "filter": rules});
        (thread.to_owned(), filter)
    };
    threads.into_iter().map(filter).collect()
}

/// Descriptors that are open already, memory that is never executable, locks, clocks, and ending.
fn every_thread() -> Rules {
    let mut rules = any(&[
        "read",
        "write",
        "ppoll",
        "close",
        "brk",
        "munmap",
        "sched_yield",
        "clock_gettime",
        "clock_nanosleep",
        "restart_syscall",
        "getpid",
        "gettid",
        "rt_sigprocmask",
        "rt_sigreturn",
        "sigaltstack",
        "exit",
        "exit_group",
    ]);
    let (writable, private) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    rules.extend([
        only("mmap", &[(2, writable), (3, private)]),
        only("madvise", &[(2, MADV_DONTNEED)]),
        // The C library's allocator can be tuned to ask for these.
        only("madvise", &[(2, MADV_HUGEPAGE)]),
        only("tgkill", &[(0, OWN_PID.cast_signed())]),
        // A debug build of Rust's library checks each descriptor before it closes it.
        only("fcntl", &[(1, F_GETFD)]),
    ]);
    let operation = !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME).cast_unsigned();
    rules.extend([FUTEX_WAIT, FUTEX_WAKE, FUTEX_WAIT_BITSET].map(|value| {
        let check =
            json!({"index": 1, "type": "dword", "op": {"masked_eq": operation}, "val": value});
        json!({"syscall": "futex", "args": [check]})
    }));
    rules
}

fn interrupts() -> Rules {
    vec![ioctl("KVM_IRQ_LINE", _IOW::<kvm_irq_level>(KVMIO, 0x61))]
}

fn vcpu() -> Rules {
    // To find the cause of a panic among the pages that the guest has touched.
    let mut rules = any(&["mincore"]);
    rules.extend([
        ioctl("KVM_RUN", _IO(KVMIO, 0x80)),
        ioctl("KVM_KVMCLOCK_CTRL", _IO(KVMIO, 0xad)),
        ioctl("TUNSETOFFLOAD", TUNSETOFFLOAD),
    ]);
    rules
}

fn listener() -> Rules {
    let mut rules = any(&["accept4", "recvfrom", "sendto", "shutdown"]);
    rules.push(ioctl("FIONBIO", FIONBIO));
    rules
}

fn connector() -> Rules {
    let mut rules = any(&["connect"]);
    let stream = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
    rules.push(only("socket", &[(0, AF_UNIX), (1, stream), (2, 0)]));
    rules
}

/// Swapping a drive, writing a snapshot, and the terminal. Releases of the C library differ in
/// which of the older calls and their `at` forms they use.
fn owner() -> Rules {
    let mut rules = any(&[
        "open",
        "openat",
        "openat2",
        "stat",
        "lstat",
        "fstat",
        "statx",
        "newfstatat",
        "lseek",
        "pread64",
        "pwrite64",
        "ftruncate",
        "fallocate",
        "fsync",
        "fdatasync",
        "flock",
        "fchmod",
        "fchown",
        "getcwd",
        "readlink",
        "readlinkat",
        "faccessat",
        "faccessat2",
        "rename",
        "unlink",
        "mincore",
        "sysinfo",
        "getrandom",
    ]);
    rules.extend([
        ioctl("KVM_GET_MSR_INDEX_LIST", _IOWR::<kvm_msr_list>(KVMIO, 0x02)),
        ioctl("KVM_GET_DIRTY_LOG", _IOW::<kvm_dirty_log>(KVMIO, 0x42)),
        ioctl("KVM_GET_IRQCHIP", _IOWR::<kvm_irqchip>(KVMIO, 0x62)),
        ioctl("KVM_GET_CLOCK", _IOR::<kvm_clock_data>(KVMIO, 0x7c)),
        ioctl("KVM_GET_REGS", _IOR::<kvm_regs>(KVMIO, 0x81)),
        ioctl("KVM_GET_SREGS", _IOR::<kvm_sregs>(KVMIO, 0x83)),
        ioctl("KVM_GET_MSRS", _IOWR::<kvm_msrs>(KVMIO, 0x88)),
        ioctl("KVM_GET_LAPIC", _IOR::<kvm_lapic_state>(KVMIO, 0x8e)),
        ioctl("KVM_GET_MP_STATE", _IOR::<kvm_mp_state>(KVMIO, 0x98)),
        ioctl("KVM_GET_PIT2", _IOR::<kvm_pit_state2>(KVMIO, 0x9f)),
        ioctl("KVM_GET_VCPU_EVENTS", _IOR::<kvm_vcpu_events>(KVMIO, 0x9f)),
        ioctl("KVM_GET_DEBUGREGS", _IOR::<kvm_debugregs>(KVMIO, 0xa1)),
        ioctl("KVM_GET_TSC_KHZ", _IO(KVMIO, 0xa3)),
        ioctl("KVM_GET_XSAVE", _IOR::<kvm_xsave>(KVMIO, 0xa4)),
        ioctl("KVM_GET_XCRS", _IOR::<kvm_xcrs>(KVMIO, 0xa6)),
        ioctl("KVM_GET_ONE_REG", _IOW::<kvm_one_reg>(KVMIO, 0xab)),
        ioctl("KVM_GET_XSAVE2", _IOR::<kvm_xsave>(KVMIO, 0xcf)),
    ]);
    rules.extend(
        [F_OFD_GETLK, F_OFD_SETLK, F_SETLEASE, F_SETSIG].map(|it| only("fcntl", &[(1, it)])),
    );
    rules.extend(
        [TCGETS, TCGETS2, TCSETS, TCSETS2]
            .map(|request| only("ioctl", &[(0, STDIN_FILENO), (1, as_argument(request))])),
    );
    rules
}

fn any(calls: &[&str]) -> Rules {
    calls.iter().map(|call| json!({"syscall": call})).collect()
}

/// `call`, with these values at these places among its arguments.
fn only(call: &str, arguments: &[(u8, i32)]) -> Value {
    let check = |&(index, value): &(u8, i32)| json!({"index": index, "type": "dword", "op": "eq", "val": value.cast_unsigned()});
    json!({"syscall": call, "args": arguments.iter().map(check).collect::<Value>()})
}

fn ioctl(name: &str, request: libc::Ioctl) -> Value {
    let mut rule = only("ioctl", &[(1, as_argument(request))]);
    rule["comment"] = name.into();
    rule
}

fn as_argument(request: libc::Ioctl) -> i32 {
    (u32::try_from(request).expect("Linux takes 32 bits of a request")).cast_signed()
}
