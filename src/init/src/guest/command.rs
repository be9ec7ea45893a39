//! The command: its start, its signals and its end.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use jumpjack_init::account::Account;
use jumpjack_init::job::Job;
use jumpjack_init::wire::{Status, Streams, WindowSize};
use rustix::io::Errno;
use rustix::process::{self, Gid, Pid, Signal, Uid, WaitOptions};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::etc;

/// One side's ends of the command's standard streams.
pub struct Ends {
    pub stdin: File,
    pub stdout: File,
    /// Absent where it shares `stdout`.
    pub stderr: Option<File>,
}

/// Makes the standard streams, and returns init's ends and then the command's.
pub fn open_streams(streams: Streams) -> io::Result<(Ends, Ends)> {
    let ((their_stdin, our_stdin), (our_stdout, their_stdout)) = match streams.terminal {
        Some(size) => {
            let (ours, theirs) = open_terminal(size)?;
            ((theirs.try_clone()?, ours.try_clone()?), (ours, theirs))
        }
        None => (pipe()?, pipe()?),
    };
    let (our_stderr, their_stderr) = (!streams.merge_stderr).then(pipe).transpose()?.unzip();
    // Opening /dev/stdout checks the rights afresh, and the command may become any user.
    for end in [&their_stdin, &their_stdout]
        .into_iter()
        .chain(&their_stderr)
    {
        end.set_permissions(Permissions::from_mode(0o666))?;
    }
    Ok((
        Ends {
            stdin: our_stdin,
            stdout: our_stdout,
            stderr: our_stderr,
        },
        Ends {
            stdin: their_stdin,
            stdout: their_stdout,
            stderr: their_stderr,
        },
    ))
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

pub fn find_account(job: &Job) -> jumpjack_error::Result<Option<Account>> {
    let text = |name| String::from_utf8_lossy(&etc::read(name)).into_owned();
    let find = |user: &String| Account::find(user, &text("passwd"), &text("group"));
    job.user.as_ref().map(find).transpose()
}

/// Starts the command in a session of its own.
pub fn start(job: &Job, account: Option<Account>, ends: Ends) -> io::Result<Pid> {
    let (program, arguments) = job.command.split_first().ok_or(Errno::NOENT)?;
    let on_terminal = termios::isatty(&ends.stdin);
    let mut command = Command::new(program);
    let home = account.as_ref().map(|it| ("HOME", it.home.clone()));
    command
        .args(arguments)
        .env_clear()
        .envs(home)
        .envs(job.environment.iter().cloned())
        .stderr(ends.stderr.map_or_else(|| ends.stdout.try_clone(), Ok)?)
        .stdout(ends.stdout)
        .stdin(ends.stdin);
    let identity = account.map(|it| {
        let groups: Vec<_> = it.groups.into_iter().map(Gid::from_raw).collect();
        (Uid::from_raw(it.user), Gid::from_raw(it.group), groups)
    });
    let lead_session = move || {
        process::setsid()?;
        if on_terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if let Some((user, group, groups)) = &identity {
            set_thread_groups(groups)?;
            set_thread_gid(*group)?;
            set_thread_uid(*user)?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(lead_session) };
    Ok(Pid::from_child(&command.spawn()?))
}

pub fn signal(command: Pid, number: u8) {
    let Some(signal) = Signal::from_named_raw(number.into()) else {
        return;
    };
    // The command may just have ended.
    let _ = match signal {
        // A terminal sends these to the whole job.
        Signal::INT | Signal::QUIT | Signal::HUP => process::kill_process_group(command, signal),
        _ => process::kill_process(command, signal),
    };
}

pub fn kill_all() {
    // To Linux, "group 1" is every process but init. There may be none.
    let _ = process::kill_process_group(Pid::INIT, Signal::KILL);
}

/// Reaps orphans until the command ends. Then ends all that it left running, which would
/// otherwise hold its output open.
pub fn wait(command: Pid) -> io::Result<Status> {
    let status = loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == command => break status,
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    };
    kill_all();
    let byte = |number: i32| number.to_le_bytes()[0];
    Ok(match status.terminating_signal() {
        Some(signal) => Status::Killed(byte(signal)),
        None => Status::Exited(byte(status.exit_status().unwrap_or_default())),
    })
}
