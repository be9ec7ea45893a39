//! Signals and panics, which end the monitor once the metrics are written.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::time::Duration;

use jumpjack_error::report::write_fatal;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_machine::{Metrics, Wakeup};
use jumpjack_telemetry::Counter;
use libc::{
    SIGABRT, SIGBUS, SIGHUP, SIGILL, SIGINT, SIGPIPE, SIGQUIT, SIGSEGV, SIGSYS, SIGTERM, SIGXCPU,
    SIGXFSZ, c_int, c_void, siginfo_t,
};

use crate::terminal::{self, is_main_thread};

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
const A_PANIC: &str = "this is a bug in jumpjack";
/// As a shell shows it.
const ABORTED: u8 = 134;
const FATAL: [Signal; 7] = [
    signal(
        SIGSYS,
        "SIGSYS",
        148,
        "a filter of your own must allow that call; under the built-in ones, report it as a bug or an attack",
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
/// These end the monitor as they would any process, once the terminal is restored.
const PLAIN: [c_int; 4] = [SIGINT, SIGQUIT, SIGTERM, SIGABRT];
/// How long a thread that has faulted gives the main one to report it.
const GRACE: Duration = Duration::from_secs(1);

static WAKEUP: OnceLock<Wakeup> = OnceLock::new();
/// The first that came, as an index into `FATAL`.
static CAUSE: AtomicUsize = AtomicUsize::new(usize::MAX);
/// The system call that a filter has refused.
static FORBIDDEN_CALL: AtomicI32 = AtomicI32::new(-1);
static BROKEN_PIPES: Counter = Counter::new();
static PANICS: Counter = Counter::new();

/// Returns a descriptor that is readable once a fatal signal or a panic has come.
pub fn handle() -> Result<BorrowedFd<'static>> {
    let wakeup = Wakeup::new()?;
    let wakeup = WAKEUP.get_or_init(|| wakeup);
    for number in FATAL.iter().map(|signal| signal.number).chain([SIGPIPE]) {
        set_handler(number, on_signal, libc::SA_ONSTACK | libc::SA_RESTART)?;
    }
    // Linux drops these signals for the first process of a namespace, unless it handles them.
    if std::process::id() == 1 || rustix::termios::isatty(io::stdin()) {
        for number in PLAIN {
            set_handler(
                number,
                on_plain_signal,
                libc::SA_RESETHAND | libc::SA_NODEFER,
            )?;
        }
    }
    // The usual hook may make a backtrace, with calls that the filters forbid.
    std::panic::set_hook(Box::new(move |panic| {
        last_words(panic, A_PANIC, ABORTED);
        PANICS.bump();
        wakeup.wake();
        let_main_thread_report();
    }));
    Ok(wakeup.as_fd())
}

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

fn set_handler(number: c_int, handler: Handler, flags: c_int) -> Result<()> {
    // SAFETY: all zeros is a valid `sigaction`, and our handlers do only what a handler may.
    let result = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = (handler as *const ()).addr();
        action.sa_flags = libc::SA_SIGINFO | flags;
        libc::sigaction(number, &raw const action, std::ptr::null_mut())
    };
    if result != 0 {
        return Err(io::Error::last_os_error()).context(|| "cannot handle signals");
    }
    Ok(())
}

/// Keeps the signals that need the terminal restored away from the calling thread.
pub fn leave_to_main_thread() {
    change_mask(libc::SIG_BLOCK, &PLAIN);
    change_mask(libc::SIG_BLOCK, &[SIGHUP]);
}

/// The first process of a namespace ends on SIGTERM only through its handler, and the main thread runs
/// none while it waits for a disk. So unless there is a terminal to restore, the API's thread takes it.
pub fn api_thread_takes_sigterm() -> bool {
    std::process::id() == 1 && !rustix::termios::isatty(io::stdin())
}

/// Blocks or unblocks signals for the calling thread.
pub fn change_mask(how: c_int, numbers: &[c_int]) {
    // SAFETY: all zeros is an empty set, and it outlives the calls.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        for &number in numbers {
            libc::sigaddset(&raw mut set, number);
        }
        libc::pthread_sigmask(how, &raw const set, std::ptr::null_mut());
    }
}

extern "C" fn on_plain_signal(number: c_int, _: *mut siginfo_t, _: *mut c_void) {
    terminal::restore();
    // SAFETY: a handler may call both. The second is reached only by the first process of a namespace.
    unsafe {
        libc::raise(number);
        libc::_exit(128 + number);
    }
}

fn let_main_thread_report() {
    if !is_main_thread() {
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
    // SAFETY: with SA_SIGINFO, the kernel passes a valid structure of 128 bytes. For SIGSYS, its
    // seventh word is `si_syscall`, which the libc crate does not name.
    let (code, call) = unsafe { ((*info).si_code, info.cast::<c_int>().add(6).read()) };
    let is_from_kernel = code > 0;
    if is_from_kernel && number == SIGSYS {
        FORBIDDEN_CALL.store(call, Ordering::SeqCst);
    }
    WAKEUP.get().inspect(|wakeup| wakeup.wake());
    let is_fault = is_from_kernel && matches!(number, SIGSYS | SIGBUS | SIGSEGV | SIGILL);
    // A second hang-up is for a main thread that is stuck.
    if !is_fault && (is_first || number != SIGHUP) {
        return;
    }
    if is_fault {
        let_main_thread_report();
    }
    terminal::restore();
    let signal = &FATAL[index];
    last_words(signal, signal.help, signal.status);
    // SAFETY: a handler may call this.
    unsafe { libc::_exit(signal.status.into()) };
}

/// To standard error and any log file. The heap may be locked, or damaged.
fn last_words(cause: &dyn std::fmt::Display, help: &str, status: u8) {
    fn written<const N: usize>(buffer: &io::Cursor<[u8; N]>) -> &[u8] {
        &buffer.get_ref()[..usize::try_from(buffer.position()).unwrap_or_default()]
    }
    // The second has room for the first with every byte escaped.
    let (mut message, mut text) = (io::Cursor::new([0; 300]), io::Cursor::new([0; 2048]));
    let _ = write!(message, "{cause}");
    let message = written(&message).utf8_chunks().next();
    let _ = write_fatal(&mut text, status, message.map_or("", |it| it.valid()), help);
    let text = written(&text);
    let _ = rustix::io::write(rustix::stdio::stderr(), text);
    jumpjack_telemetry::logger::copy_last_words(text);
}

impl std::fmt::Display for Signal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the monitor got {}", self.name)?;
        match FORBIDDEN_CALL.load(Ordering::SeqCst) {
            ..0 => Ok(()),
            call => write!(formatter, ": seccomp forbids system call {call}"),
        }
    }
}

/// The signal that made the descriptor readable, and the status to end with. A panic aborts.
pub fn cause() -> (Error, u8) {
    let Some(signal) = FATAL.get(CAUSE.load(Ordering::SeqCst)) else {
        std::process::abort();
    };
    let error = Error::new(signal).with_kind(ErrorKind::Signal);
    (error.help(signal.help), signal.status)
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
