//! Starting other programs so that none outlives the launcher.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use jumpjack_error::{Context, Error, Result};
use rustix::process::{self, Signal};

/// Has the kernel kill the child when the *thread* that spawns it ends, so spawn it from the main one.
pub fn tie_to_launcher(command: &mut Command) -> &mut Command {
    tie_with(Signal::KILL, command)
}

/// As [`tie_to_launcher`], with another signal.
pub fn tie_with(signal: Signal, command: &mut Command) -> &mut Command {
    let launcher = process::getpid();
    let tie = move || {
        process::set_parent_process_death_signal(Some(signal))?;
        // The launcher may have died before the line above.
        if process::getppid() != Some(launcher) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(tie) }
}

/// Runs a tool to its end and returns its output. Its complaints become the error.
pub fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_owned();
    let output = tie_to_launcher(command)
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output()
        .context(|| format!("cannot start {program:?}"))?;
    if !output.status.success() {
        let complaints = String::from_utf8_lossy(&output.stderr);
        let complaints = complaints.lines().collect::<Vec<_>>().join("; ");
        return Err(Error::new(format!(
            "{program:?} failed ({}): {complaints}",
            output.status
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
