//! The system calls that each kind of thread may make. Any other ends the monitor.

use kvm_bindings::*;
use libc::{
    _IO, _IOR, _IOW, _IOWR, AF_UNIX, CLONE_CHILD_CLEARTID, CLONE_FILES, CLONE_FS,
    CLONE_PARENT_SETTID, CLONE_SETTLS, CLONE_SIGHAND, CLONE_SYSVSEM, CLONE_THREAD, CLONE_VM,
    F_GETFD, F_OFD_GETLK, F_OFD_SETLK, F_SETLEASE, FIONBIO, FUTEX_CLOCK_REALTIME,
    FUTEX_PRIVATE_FLAG, FUTEX_WAIT, FUTEX_WAIT_BITSET, FUTEX_WAKE, MADV_DONTNEED, MADV_HUGEPAGE,
    MADV_REMOVE, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, MAP_STACK,
    PR_SET_NAME, PR_SET_NO_NEW_PRIVS, PROT_NONE, PROT_READ, PROT_WRITE, SECCOMP_SET_MODE_FILTER,
    SO_SNDBUF, SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_SEQPACKET, SOCK_STREAM, SOL_SOCKET, STDIN_FILENO,
    TCGETS, TCGETS2, TCSETS, TCSETS2, TUNSETIFF, TUNSETOFFLOAD, TUNSETVNETHDRSZ,
};
use serde_json::{Value, json};

/// Stands for the monitor's process id, which is put in as a filter is installed. No process has it.
pub const OWN_PID: u32 = 0x7fff_7069;

// The libc crate does not name these.
const F_SETSIG: i32 = 10;
const MADV_GUARD_INSTALL: i32 = 102;

type Rules = Vec<Value>;

/// In the JSON that seccompiler reads.
pub fn document() -> Value {
    let vectored = || any(&["preadv2", "pwritev2"]);
    let pluggable = [
        ("block", [vectored(), any(&["fdatasync"])].concat()),
        ("uring", any(&["io_uring_enter"])),
        (
            "nbd",
            [any(&["preadv2", "recvfrom", "sendto"]), connector()].concat(),
        ),
        (
            "vhost",
            any(&[
                "sendmsg",
                "recvfrom",
                "shutdown",
                "eventfd2",
                "epoll_create1",
                "epoll_ctl",
            ]),
        ),
        ("pmem", any(&["fdatasync"])),
        ("net", vectored()),
    ];
    let spawner = pluggable
        .iter()
        .flat_map(|it| it.1.clone())
        .chain(spawner())
        .collect();
    let sockets = [any(&["epoll_ctl", "epoll_pwait"]), listener(), connector()].concat();
    let (slots, shared) = (
        || vec![memory_slots()],
        || vec![only("madvise", &[(2, MADV_REMOVE)])],
    );
    let interrupting = [
        ("vmm", owner()),
        ("vmm-hotplug", [owner(), hot_plugger()].concat()),
        ("vcpu", vcpu()),
        ("vcpu-pci", [vcpu(), vec![io_events()]].concat()),
        ("vcpu-shared", [vcpu(), shared()].concat()),
        (
            "vcpu-pci-shared",
            [vcpu(), vec![io_events()], shared()].concat(),
        ),
        ("spawner", spawner),
        ("console", Vec::new()),
        ("vsock", [vectored(), sockets].concat()),
        ("entropy", any(&["getrandom"])),
        ("balloon", Vec::new()),
        ("balloon-shared", shared()),
        ("memory", slots()),
        ("memory-shared", [slots(), shared()].concat()),
    ];
    let others = [
        ("api", listener()),
        ("watcher", any(&["recvfrom"])),
        ("sweeper", Vec::new()),
        (
            "timer",
            vec![ioctl("KVM_REINJECT_CONTROL", _IO(KVMIO, 0x71))],
        ),
    ];
    let interrupting = interrupting.into_iter().chain(pluggable);
    let threads = interrupting
        .map(|(thread, own)| (thread, [own, interrupts()].concat()))
        .chain(others);
    let filter = |(thread, own): (&str, Rules)| {
        let rules = [own, every_thread()].concat();
        let filter = json!({"default_action": "trap", "filter_action": "allow", "filter": rules});
        (thread.to_owned(), filter)
    };
    threads.map(filter).collect()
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
    vec![
        ioctl("KVM_IRQ_LINE", _IOW::<kvm_irq_level>(KVMIO, 0x61)),
        ioctl("KVM_SIGNAL_MSI", _IOW::<kvm_msi>(KVMIO, 0xa5)),
    ]
}

fn memory_slots() -> Value {
    ioctl(
        "KVM_SET_USER_MEMORY_REGION",
        _IOW::<kvm_userspace_memory_region>(KVMIO, 0x46),
    )
}

/// A doorbell moves with its BAR.
fn io_events() -> Value {
    ioctl("KVM_IOEVENTFD", _IOW::<kvm_ioeventfd>(KVMIO, 0x79))
}

/// Opening an interface's TAP or socket, greeting a server, and mapping a pmem file. It can make neither a thread nor an io_uring.
fn hot_plugger() -> Rules {
    let mut rules = [
        any(&["eventfd2", "sendto", "sendmsg", "recvfrom", "shutdown"]),
        connector(),
    ]
    .concat();
    let (writable, file) = (PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED);
    let frames = SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC;
    rules.extend([
        only("socket", &[(0, AF_UNIX), (1, frames), (2, 0)]),
        only("setsockopt", &[(1, SOL_SOCKET), (2, SO_SNDBUF)]),
        ioctl("TUNSETIFF", TUNSETIFF),
        ioctl("TUNSETVNETHDRSZ", TUNSETVNETHDRSZ),
        ioctl("TUNSETOFFLOAD", TUNSETOFFLOAD),
        only(
            "mmap",
            &[
                (2, writable),
                (3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE),
            ],
        ),
        only("mmap", &[(2, writable), (3, file)]),
        only("mmap", &[(2, PROT_READ), (3, file)]),
        memory_slots(),
        io_events(),
    ]);
    rules
}

/// What the C library and Rust's do to start a thread, and what that does to confine itself further.
fn spawner() -> Rules {
    const THREAD: i32 = CLONE_VM
        | CLONE_FS
        | CLONE_FILES
        | CLONE_SIGHAND
        | CLONE_THREAD
        | CLONE_SYSVSEM
        | CLONE_SETTLS
        | CLONE_PARENT_SETTID
        | CLONE_CHILD_CLEARTID;
    // A filter cannot read the flags of clone3. One that is installed before this has it fail with
    // ENOSYS, which outranks this rule, and the C library then uses clone.
    let mut rules = any(&["clone3", "rseq", "set_robust_list", "sched_getaffinity"]);
    for protection in [PROT_NONE, PROT_READ | PROT_WRITE] {
        rules.push(only(
            "mmap",
            &[
                (2, protection),
                (3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK),
            ],
        ));
        rules.push(only("mprotect", &[(2, protection)]));
    }
    rules.extend([
        only("clone", &[(0, THREAD)]),
        only("madvise", &[(2, MADV_GUARD_INSTALL)]),
        only("prctl", &[(0, PR_SET_NAME)]),
        only("prctl", &[(0, PR_SET_NO_NEW_PRIVS)]),
        only(
            "seccomp",
            &[(0, SECCOMP_SET_MODE_FILTER.cast_signed()), (1, 0)],
        ),
    ]);
    rules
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
