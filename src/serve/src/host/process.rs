//! What happens in a monitor's process before it becomes the monitor.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};
use rustix::process::{self, Signal};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// A command whose process is killed when the *thread* that spawns it ends. The runtime's workers
/// last as long as the server. A Ctrl-C does not reach it, and so leaves time for a drain.
pub fn tied(program: &Path) -> Command {
    let (mut command, server) = (Command::new(program), process::getpid());
    let tie = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let is_orphan = process::getppid() != Some(server);
        if is_orphan {
            Err(io::ErrorKind::Interrupted.into())
        } else {
            Ok(())
        }
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(tie) }
        .process_group(0)
        .env_clear();
    command
}

/// Shows each file, read-only, at its place. Only this process has those mounts, so none is ever left over.
pub fn isolate(
    command: &mut Command,
    files: &[(&Path, PathBuf)],
    keeps_network: bool,
) -> io::Result<()> {
    let text = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let binds = files
        .iter()
        .map(|(file, place)| Ok((text(file)?, text(place)?)));
    let binds = binds.collect::<io::Result<Vec<_>>>()?;
    // A network of its own also keeps the host's abstract sockets from it.
    let network = if keeps_network {
        UnshareFlags::empty()
    } else {
        UnshareFlags::NEWNET
    };
    let enter = move || {
        // SAFETY: only unsharing the table of descriptors is unsafe.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | network) }?;
        mount_change(
            c"/",
            MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
        )?;
        for (file, place) in &binds {
            mount_bind(file, place)?;
            mount_remount(
                place,
                MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID,
                c"",
            )?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

pub fn has_landlock() -> bool {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag, the call takes a null pointer and only gives a number.
    unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            0_usize,
            0_usize,
            ASK_VERSION,
        ) > 0
    }
}
