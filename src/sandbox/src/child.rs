//! Starting other programs so that none outlives this one.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use jumpjack_error::{Context, Error, Result};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self, Signal};
use rustix::thread::move_into_link_name_space;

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

/// Has the child write `text` to a file that is open, such as a cgroup's list of processes.
pub fn write_first(command: &mut Command, file: OwnedFd, text: &'static str) {
    let write = move || Ok(rustix::io::write(&file, text.as_bytes()).map(drop)?);
    // SAFETY: the closure only makes a system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(write) };
}

/// Gives the child an ordinary process's chance of being killed for memory.
pub fn reset_oom_score(command: &mut Command) {
    let reset = || {
        let file = open(
            c"/proc/self/oom_score_adj",
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        Ok(rustix::io::write(file, b"0").map(drop)?)
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(reset) };
}

/// Starts the child in another namespace.
pub fn enter(command: &mut Command, namespace: OwnedFd) {
    let enter = move || Ok(move_into_link_name_space(namespace.as_fd(), None)?);
    // SAFETY: the closure only makes a system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(enter) };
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
