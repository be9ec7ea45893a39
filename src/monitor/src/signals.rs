//! Signals and panics, which end the monitor once the metrics are written.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{Metrics, Wakeup};
use jumpjack_telemetry::Counter;
use libc::{
    SIGBUS, SIGHUP, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGXCPU, SIGXFSZ, c_int, c_void, siginfo_t,
};

use crate::terminal;

struct Signal {
    number: c_int,
    name: &'static str,
    /// Firecracker's.
    status: u8,
    help: &'static str,
}

const fn signal(number: c_int, name: &'static str, status: u8, help: &'static str) -> Signal {
    Signal {
        number,
        name,
        status,
        help,
    }
}

const A_BUG: &str = "unless the signal was sent to it, this is a bug in jumpjack";
const FATAL: [Signal; 7] = [
    signal(
        SIGSYS,
        "SIGSYS",
        148,
        "check the seccomp filter that it runs under",
    ),
    signal(
        SIGBUS,
        "SIGBUS",
        149,
        "check that the snapshot's memory file is whole and has not changed",
    ),
    signal(SIGSEGV, "SIGSEGV", 150, A_BUG),
    signal(
        SIGXFSZ,
        "SIGXFSZ",
        151,
        "raise its limit on the size of files",
    ),
    signal(SIGXCPU, "SIGXCPU", 154, "raise its limit on CPU time"),
    signal(
        SIGHUP,
        "SIGHUP",
        156,
        "use setsid if it should outlive its terminal",
    ),
    signal(SIGILL, "SIGILL", 157, A_BUG),
];
/// How long a thread that has faulted gives the main one to report it.
const GRACE: Duration = Duration::from_secs(1);

static WAKEUP: OnceLock<Wakeup> = OnceLock::new();
/// The first that came, as an index into `FATAL`.
static CAUSE: AtomicUsize = AtomicUsize::new(usize::MAX);
static BROKEN_PIPES: Counter = Counter::new();
static PANICS: Counter = Counter::new();

/// Returns a descriptor that is readable once a fatal signal or a panic has come.
pub fn handle() -> Result<BorrowedFd<'static>> {
    let wakeup = Wakeup::new()?;
    let wakeup = WAKEUP.get_or_init(|| wakeup);
    for number in FATAL.iter().map(|signal| signal.number).chain([SIGPIPE]) {
        // SAFETY: all zeros is a valid `sigaction`, and the handler does only what a handler may.
        let result = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = (on_signal as *const ()).addr();
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
            libc::sigaction(number, &raw const action, std::ptr::null_mut())
        };
        if result != 0 {
            return Err(io::Error::last_os_error()).context(|| "cannot handle signals");
        }
    }
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        PANICS.bump();
        wakeup.wake();
        let_main_thread_report();
    }));
    Ok(wakeup.as_fd())
}

fn let_main_thread_report() {
    if rustix::thread::gettid() != rustix::process::getpid() {
        std::thread::sleep(GRACE);
    }
}

extern "C" fn on_signal(number: c_int, info: *mut siginfo_t, _: *mut c_void) {
    let Some(index) = FATAL.iter().position(|signal| signal.number == number) else {
        return BROKEN_PIPES.bump();
    };
    let is_first = CAUSE
        .compare_exchange(usize::MAX, index, Ordering::SeqCst, Ordering::SeqCst)
        .is_ok();
    WAKEUP.get().inspect(|wakeup| wakeup.wake());
    // SAFETY: with SA_SIGINFO, the kernel passes a valid structure.
    let is_from_kernel = unsafe { (*info).si_code } > 0;
    let is_fault = is_from_kernel && matches!(number, SIGSYS | SIGBUS | SIGSEGV | SIGILL);
    // A second hang-up is for a main thread that is stuck.
    if !is_fault && (is_first || number != SIGHUP) {
        return;
    }
    if is_fault {
        let_main_thread_report();
    }
    terminal::restore();
    for part in ["error: the monitor got ", FATAL[index].name, "\n"] {
        let _ = rustix::io::write(rustix::stdio::stderr(), part.as_bytes());
    }
    signal_hook::low_level::exit(FATAL[index].status.into());
}

/// The signal that made the descriptor readable, and the status to end with. A panic aborts.
pub fn cause() -> (Error, u8) {
    let Some(signal) = FATAL.get(CAUSE.load(Ordering::SeqCst)) else {
        log::error!(
            "a thread has panicked, which is a bug in jumpjack; standard error has the message"
        );
        std::process::abort();
    };
    (
        Error::new(format!("the monitor got {}", signal.name)).help(signal.help),
        signal.status,
    )
}

pub fn report(metrics: &mut Metrics) {
    let cause = FATAL
        .get(CAUSE.load(Ordering::SeqCst))
        .map(|signal| signal.number);
    let count = |(name, number)| (name, u64::from(cause == Some(number)));
    let names = [
        ("sigbus", SIGBUS),
        ("sigsegv", SIGSEGV),
        ("sigxfsz", SIGXFSZ),
        ("sigxcpu", SIGXCPU),
        ("sighup", SIGHUP),
        ("sigill", SIGILL),
    ];
    metrics.add("signals", names.map(count).into());
    metrics.add("signals", [("sigpipe", BROKEN_PIPES.take())].into());
    metrics.add("vmm", [("panic_count", PANICS.take())].into());
    metrics.add("seccomp", [count(("num_faults", SIGSYS))].into());
}
