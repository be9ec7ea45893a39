//! Starting other programs so that none outlives this one.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use jumpjack_error::{Context, Error, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self, Signal};

/// Has the kernel kill the child when the *thread* that spawns it ends, so spawn it from one
/// that lasts, such as the main thread or a worker of a runtime.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    signal_on_parent_death(Signal::KILL, command)
}

/// As [`die_with_parent`], with another signal.
pub fn signal_on_parent_death(signal: Signal, command: &mut Command) -> &mut Command {
    let parent = process::getpid();
    let tie = move || {
        process::set_parent_process_death_signal(Some(signal))?;
        // The parent may have died before the line above.
        if process::getppid() != Some(parent) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(tie) }
}

/// Lets the child keep `descriptor`, which must stay open until it has started. Returns its number.
pub(crate) fn inherit(command: &mut Command, descriptor: BorrowedFd) -> RawFd {
    let number = descriptor.as_raw_fd();
    let keep = move || {
        // SAFETY: the caller keeps it open.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        Ok(fcntl_setfd(descriptor, FdFlags::empty())?)
    };
    // SAFETY: the closure only makes a system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(keep) };
    number
}

/// Puts the child under a seccomp filter.
pub(crate) fn filter(command: &mut Command, program: seccompiler::BpfProgram) {
    let apply =
        move || seccompiler::apply_filter(&program).map_err(|_| std::io::Error::last_os_error());
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(apply) };
}

/// Runs a tool to its end and returns its output. Its standard error becomes the error.
pub fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_owned();
    let output = die_with_parent(command)
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output()
        .context(|| format!("cannot start {program:?}"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let stderr = stderr.lines().collect::<Vec<_>>().join("; ");
        return Err(Error::new(format!(
            "{program:?} failed ({}): {stderr}",
            output.status
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
