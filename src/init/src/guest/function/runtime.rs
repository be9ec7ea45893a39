//! The runtime's process.

use std::ffi::OsString;
use std::io::{self, ErrorKind, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use jumpjack_error::{Error, Result};
use jumpjack_init::function::USER;
use jumpjack_init::job::Job;
use rustix::io::Errno;
use rustix::process::{self, Pid, WaitOptions};

use crate::memory;

const BOOTSTRAPS: [&str; 2] = ["/var/runtime/bootstrap", "/var/task/bootstrap"];
const TASK_FOLDER: &str = "/var/task";

pub fn start(job: &Job, output: PipeWriter) -> Result<Pid> {
    let bootstrap = BOOTSTRAPS
        .iter()
        .find(|path| Path::new(path).exists())
        .map(OsString::from);
    let program = job.command.first().or(bootstrap.as_ref()).ok_or_else(|| {
        Error::new(format!(
            "the image names no entry point, and has neither {}",
            BOOTSTRAPS.join(" nor ")
        ))
        .help("add one of them, or set the function's command")
    })?;
    // Docker would make a working folder that is missing, so an image may count on having none.
    let folders = job.working_folder.as_deref().into_iter();
    let folder = folders.chain([TASK_FOLDER.as_ref()]).find(|it| it.is_dir());
    let mut command = Command::new(program);
    (command.args(job.command.iter().skip(1)).env_clear())
        .envs(job.environment.iter().cloned())
        .current_dir(folder.unwrap_or("/".as_ref()))
        .uid(USER.0)
        .gid(USER.1)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output);
    // Every process that this thread starts inherits it.
    rustix::thread::set_no_new_privs(true).map_err(io::Error::from)?;
    let child = command.spawn().map_err(|error| {
        let help = match error.kind() {
            ErrorKind::NotFound => "it must be in the image, as must its interpreter or dynamic loader; a script needs LF line ends",
            ErrorKind::PermissionDenied => "a function is an ordinary user, so run chmod -R a+rX on its files, and chmod a+x on this one",
            _ => "it must be a program for Linux on x86-64, or a script that begins with #!",
        };
        Error::new(error).context(format!("cannot run {program:?}")).help(help)
    })?;
    Ok(Pid::from_child(&child))
}

/// Reaps orphans until the runtime ends. Gives its status, and whether it was killed for memory.
pub fn wait(runtime: Pid) -> io::Result<(i32, bool)> {
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == runtime => {
                // A shell that wraps the runtime passes a kill on as a status.
                let was_killed = status.terminating_signal() == Some(libc::SIGKILL)
                    || status.exit_status() == Some(128 + libc::SIGKILL);
                return Ok((status.as_raw(), was_killed && memory::has_run_out()));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}
