//! Starting one process, with its user, folder and standard streams.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_init::account::Account;
use jumpjack_init::protocol::{Process, Role, Streams, User, WindowSize};
use rustix::process::{self, Gid, Pid, Uid};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::etc;

/// Init's ends of a process's standard streams.
pub struct Ends {
    pub stdin: Option<File>,
    pub stdout: File,
    /// Absent where it shares `stdout`.
    pub stderr: Option<File>,
}

/// Starts `process` in a session of its own.
pub fn start(process: &Process) -> Result<(Pid, Ends)> {
    let (program, arguments) = (process.command.split_first())
        .ok_or_else(|| invalid(Error::new("the command is empty")))?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear();
    if let Some(folder) = &process.folder {
        // Else the failure to enter it would pass for a missing program.
        if !Path::new(folder).is_dir() {
            let cause = format!("there is no working folder {folder:?}");
            return Err(invalid(Error::new(cause)));
        }
        command.current_dir(folder);
    }
    let ends = (attach_streams(&mut command, process.streams).map_err(Error::new))
        .context(|| "cannot make the streams")?;
    lead_session(&mut command, process.streams.terminal.is_some());
    match &process.user {
        User::Root => {}
        User::Ids(user, group) => become_user(&mut command, *user, *group, &[]),
        User::Named(name) => {
            let text = |name| String::from_utf8_lossy(&etc::read(name)).into_owned();
            let account = Account::find(name, &text("passwd"), &text("group")).map_err(invalid)?;
            become_user(&mut command, account.user, account.group, &account.groups);
            command.env("HOME", account.home);
        }
    }
    let child = (command.envs(process.environment.iter().cloned()).spawn())
        .map_err(|error| explain(&error, process.role))
        .context(|| format!("cannot run {program:?}"))?;
    Ok((Pid::from_child(&child), ends))
}

fn invalid(error: Error) -> Error {
    error.with_kind(ErrorKind::Invalid)
}

/// Why `exec` failed, with a kind that tells the host so.
fn explain(cause: &io::Error, role: Role) -> Error {
    let error = Error::new(cause);
    let (kind, error) = match (cause.kind(), role) {
        (io::ErrorKind::NotFound, _) => (
            ErrorKind::NotFound,
            error.help("it must be in the guest's root, as must its interpreter or dynamic loader; a script needs LF line ends"),
        ),
        (io::ErrorKind::PermissionDenied, Role::Runtime) => (
            ErrorKind::PermissionDenied,
            error.help("a function is an ordinary user, so run chmod -R a+rX on its files, and chmod a+x on this one"),
        ),
        (io::ErrorKind::PermissionDenied, _) => (ErrorKind::PermissionDenied, error),
        _ if cause.raw_os_error() == Some(libc::ENOEXEC) => (
            ErrorKind::Unsupported,
            error.help("it must be a program for Linux on x86-64, or a script that begins with #!"),
        ),
        _ => (ErrorKind::Unsupported, error),
    };
    error.with_kind(kind)
}

fn lead_session(command: &mut Command, has_terminal: bool) {
    let lead = move || {
        process::setsid()?;
        if has_terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(lead) };
}

fn become_user(command: &mut Command, user: u32, group: u32, groups: &[u32]) {
    let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw).collect();
    let change = move || {
        set_thread_groups(&groups)?;
        set_thread_gid(Gid::from_raw(group))?;
        Ok(set_thread_uid(Uid::from_raw(user))?)
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(change) };
}

fn attach_streams(command: &mut Command, streams: Streams) -> io::Result<Ends> {
    let ((their_stdin, stdin), (stdout, their_stdout)) = match streams.terminal {
        Some(size) => {
            let (ours, theirs) = open_terminal(size)?;
            let input = (theirs.try_clone()?, Some(ours.try_clone()?));
            (input, (ours, theirs))
        }
        None if streams.has_stdin => (pipe().map(|it| (it.0, Some(it.1)))?, pipe()?),
        None => ((File::open("/dev/null")?, None), pipe()?),
    };
    let (stderr, their_stderr) = match streams.merge_stderr {
        true => (None, their_stdout.try_clone()?),
        false => pipe().map(|it| (Some(it.0), it.1))?,
    };
    // Opening /dev/stdout checks the permissions afresh, and the process may become any user.
    for end in [&their_stdin, &their_stdout, &their_stderr] {
        end.set_permissions(Permissions::from_mode(0o666))?;
    }
    (command.stdin(their_stdin).stdout(their_stdout)).stderr(their_stderr);
    Ok(Ends {
        stdin,
        stdout,
        stderr,
    })
}

fn pipe() -> io::Result<(File, File)> {
    let (reader, writer) = io::pipe()?;
    Ok((OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}

fn open_terminal(size: WindowSize) -> io::Result<(File, File)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = File::from(pty::openpt(flags)?);
    pty::unlockpt(&ours)?;
    let theirs = File::from(pty::ioctl_tiocgptpeer(&ours, flags)?);
    let mut settings = termios::tcgetattr(&theirs)?;
    settings.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    resize(&ours, size)?;
    Ok((ours, theirs))
}

pub fn resize(terminal: &File, size: WindowSize) -> io::Result<()> {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(termios::tcsetwinsize(terminal, size)?)
}
