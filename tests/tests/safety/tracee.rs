//! Holding one thread of a child at its system calls.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use jumpjack_tests::Monitor;
use libc::{c_long, c_uint, user_regs_struct};

const AT_CALL: i32 = libc::SIGTRAP | 0x80;

/// A stopped thread. It runs on when this is dropped.
pub struct Tracee(i32);

impl Tracee {
    /// The monitor's thread that has this in its name.
    pub fn id_of(monitor: &Monitor, name: &str) -> u32 {
        let threads = monitor.threads();
        let found = threads.iter().find(|thread| thread.1.contains(name));
        found
            .unwrap_or_else(|| panic!("no {name} in {threads:?}"))
            .0
    }

    pub fn thread(monitor: &Monitor, name: &str) -> Self {
        Self::seize(Self::id_of(monitor, name))
    }

    pub fn seize(thread: u32) -> Self {
        let tracee = Self(thread.cast_signed());
        tracee.ask(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD as usize);
        tracee.ask(libc::PTRACE_INTERRUPT, 0);
        tracee.wait().expect("it stops");
        tracee
    }

    /// Holds a new process before its first instruction.
    pub fn spawn(command: &mut Command) -> (Child, Self) {
        let be_traced = || {
            Self(0).ask(libc::PTRACE_TRACEME, 0);
            Ok(())
        };
        // SAFETY: the closure only makes system calls.
        let child = unsafe { command.pre_exec(be_traced) }.spawn().unwrap();
        let tracee = Self(child.id().cast_signed());
        tracee.wait().expect("it stops");
        tracee.ask(
            libc::PTRACE_SETOPTIONS,
            libc::PTRACE_O_TRACESYSGOOD as usize,
        );
        (child, tracee)
    }

    fn try_ask(&self, request: c_uint, data: usize) -> bool {
        // SAFETY: where `data` is a pointer, the callers give one to a whole set of registers.
        unsafe { libc::ptrace(request, self.0, 0, data) == 0 }
    }

    #[track_caller]
    fn ask(&self, request: c_uint, data: usize) {
        assert!(
            self.try_ask(request, data),
            "{}",
            io::Error::last_os_error()
        );
    }

    /// The signal that it has stopped with.
    fn wait(&self) -> Option<i32> {
        let mut status = 0;
        // SAFETY: the pointer is to a local number.
        unsafe { libc::waitpid(self.0, &raw mut status, libc::__WALL) };
        libc::WIFSTOPPED(status).then(|| libc::WSTOPSIG(status))
    }

    fn registers(&self) -> user_regs_struct {
        // SAFETY: it holds numbers only.
        let mut registers: user_regs_struct = unsafe { std::mem::zeroed() };
        self.ask(
            libc::PTRACE_GETREGS,
            (&raw mut registers).expose_provenance(),
        );
        registers
    }

    fn change(&self, change: impl FnOnce(&mut user_regs_struct)) {
        let mut registers = self.registers();
        change(&mut registers);
        self.ask(
            libc::PTRACE_SETREGS,
            (&raw const registers).expose_provenance(),
        );
    }

    /// To the start or the end of a call, whichever is next.
    fn step(&mut self) {
        let mut signal = 0;
        while signal != AT_CALL {
            self.ask(libc::PTRACE_SYSCALL, signal.try_into().unwrap());
            signal = self.wait().expect("it lives");
        }
    }

    /// Stops as it begins its next call, and gives the call's number.
    pub fn next_call(&mut self) -> c_long {
        loop {
            self.step();
            let registers = self.registers();
            // Linux has this as the result until the call is made.
            if registers.rax.cast_signed() == -i64::from(libc::ENOSYS) {
                return registers.orig_rax.cast_signed();
            }
        }
    }

    pub fn run_to_call(&mut self, call: c_long) {
        while self.next_call() != call {}
    }

    /// Lets the call happen, and stops before it returns. An `errno` replaces its result.
    pub fn finish_call(&mut self, errno: Option<i32>) {
        self.step();
        if let Some(errno) = errno {
            self.change(|registers| registers.rax = i64::from(-errno).cast_unsigned());
        }
    }

    /// Has it make this call in place of its next one, as a guest that had taken it over would.
    pub fn hijack(mut self, call: c_long, arguments: [u64; 4]) {
        self.replace_next_call(call, arguments);
    }

    /// As [`Tracee::hijack`], for a call that it survives. Its own call then seems interrupted.
    pub fn result_of(mut self, call: c_long, arguments: [u64; 4]) -> i64 {
        let own = self.replace_next_call(call, arguments);
        self.step();
        let result = self.registers().rax.cast_signed();
        let rax = i64::from(-libc::EINTR).cast_unsigned();
        self.change(|registers| *registers = user_regs_struct { rax, ..own });
        result
    }

    fn replace_next_call(&mut self, call: c_long, arguments: [u64; 4]) -> user_regs_struct {
        self.next_call();
        let own = self.registers();
        self.change(|registers| {
            registers.orig_rax = call.cast_unsigned();
            [registers.rdi, registers.rsi, registers.rdx, registers.r10] = arguments;
        });
        own
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        self.try_ask(libc::PTRACE_DETACH, 0);
    }
}
