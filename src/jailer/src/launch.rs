//! The last step: becoming the jail's user, and then the monitor.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use jumpjack_error::{Context, Error, Result};
use rustix::process::{self, Resource, Rlimit};
use rustix::thread;
use rustix::time::{ClockId, clock_gettime};

use crate::arguments::Settings;
use crate::isolation;

/// In microseconds, for the monitor's metrics.
#[derive(Clone, Copy)]
pub struct StartTimes {
    clock: u128,
    cpu: u128,
}

impl StartTimes {
    pub fn now() -> Self {
        let read = |clock| {
            Duration::try_from(clock_gettime(clock))
                .unwrap_or_default()
                .as_micros()
        };
        Self {
            clock: read(ClockId::Monotonic),
            cpu: read(ClockId::ProcessCPUTime),
        }
    }
}

pub struct Launch<'a> {
    settings: &'a Settings,
    command: Command,
    started: StartTimes,
}

impl<'a> Launch<'a> {
    /// Call it outside the jail, which has no `/dev/null`.
    pub fn new(settings: &'a Settings, name: &OsStr, started: StartTimes) -> Result<Self> {
        let mut command = Command::new(Path::new("/").join(name));
        command.env_clear();
        if settings.daemonize {
            let null = || {
                File::options()
                    .read(true)
                    .write(true)
                    .open("/dev/null")
                    .context(|| "/dev/null")
            };
            command.stdin(null()?).stdout(null()?).stderr(null()?);
        }
        Ok(Self {
            settings,
            command,
            started,
        })
    }

    /// The monitor takes this process over, unless it needs one of its own.
    pub fn start(mut self, mut pid_file: File) -> Result<()> {
        let (settings, started) = (self.settings, self.started);
        let is_child = settings.daemonize || settings.new_pid_ns;
        let [own_cpu, parents_cpu] = match is_child {
            true => [0, StartTimes::now().cpu - started.cpu],
            false => [started.cpu, 0],
        };
        (self.command.args(["--id", &settings.id]))
            .args(["--start-time-us", &started.clock.to_string()])
            .args(["--start-time-cpu-us", &own_cpu.to_string()])
            .args(["--parent-cpu-time-us", &parents_cpu.to_string()])
            .args(&settings.monitor_arguments);
        let give_up_rights = giving_up_rights(settings, is_child)?;
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        unsafe { self.command.pre_exec(give_up_rights) };
        let mut record =
            |pid: u32| write!(pid_file, "{pid}").context(|| "cannot write the jail's .pid file");
        let failed = |error: io::Error| {
            Error::new(error)
                .context("cannot start the monitor in its jail")
                .help("check that each --resource-limit and --cgroup can be had and leaves it room")
        };
        if !is_child {
            record(std::process::id())?;
            return Err(failed(self.command.exec()));
        }
        if settings.new_pid_ns {
            isolation::new_pid_namespace()?;
        }
        let mut monitor = self.command.spawn().map_err(failed)?;
        record(monitor.id()).inspect_err(|_| drop(monitor.kill()))
    }
}

fn giving_up_rights(
    settings: &Settings,
    is_child: bool,
) -> io::Result<impl Fn() -> io::Result<()> + use<>> {
    let &Settings {
        uid,
        gid,
        daemonize,
        max_file_size,
        max_open_files,
        ..
    } = settings;
    // A change of user clears this signal, with which a caller makes sure that no monitor outlives it.
    let tie = process::parent_process_death_signal()?.filter(|_| !is_child);
    let parent = process::getppid();
    // When the leader of a terminal's session ends, as the jailer is about to, its children get SIGHUP.
    let needs_session = daemonize || is_child && leads_session();
    Ok(move || {
        for (resource, limit) in [
            (Resource::Fsize, max_file_size),
            (Resource::Nofile, Some(max_open_files)),
        ] {
            if limit.is_some() {
                process::setrlimit(
                    resource,
                    Rlimit {
                        current: limit,
                        maximum: limit,
                    },
                )?;
            }
        }
        if needs_session {
            process::setsid()?;
        }
        thread::set_thread_groups(&[])?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_thread_res_uid(uid, uid, uid)?;
        thread::set_no_new_privs(true)?;
        if tie.is_some() {
            process::set_parent_process_death_signal(tie)?;
            if process::getppid() != parent {
                return Err(rustix::io::Errno::SRCH.into());
            }
        }
        Ok(())
    })
}

/// rustix cannot express the 0 that stands for a leader outside this PID namespace.
fn leads_session() -> bool {
    // SAFETY: neither call takes a pointer.
    unsafe { libc::getsid(0) == libc::getpid() }
}
