//! Cutting this process off from the host's descriptors, network and files.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jumpjack_error::{Context, Result};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount_bind_recursive, mount_change,
    mount_remount, unmount,
};
use rustix::process::{chdir, pivot_root};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

const NEEDS_PRIVILEGES: &str =
    "the jailer needs CAP_SYS_ADMIN, and cannot run in a chroot or straight on an initramfs";

/// An open folder would be a way out of the jail. Nothing may have been opened yet.
pub fn close_inherited_descriptors() -> Result<()> {
    let listed = fs::read_dir("/proc/self/fd")
        .context(|| "cannot list the open files in /proc/self/fd")
        .help("mount /proc")?;
    let number = |entry: io::Result<fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok();
    let open: Vec<RawFd> = listed.filter_map(number).collect();
    for descriptor in open.into_iter().filter(|&it| it > libc::STDERR_FILENO) {
        // SAFETY: nothing in this process owns it. The listing's own is closed already.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}

pub fn join_network(path: &Path) -> Result<()> {
    let join = || -> io::Result<()> {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        Ok(move_into_link_name_space(
            file.as_fd(),
            Some(LinkNameSpaceType::Network),
        )?)
    };
    join()
        .context(|| format!("cannot join the network namespace \"{}\"", path.display()))
        .help("make it with `ip netns add NAME`, and give /var/run/netns/NAME")
}

/// Makes `root` all that this process can see.
pub fn enter(root: &Path) -> Result<()> {
    let enter = || -> io::Result<()> {
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)?;
        // What the caller mounts into the jail later still arrives, and nothing goes the other way.
        mount_change(
            "/",
            MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
        )?;
        mount_bind_recursive(root, root)?;
        // This also lifts nodev and noexec, which /run and /tmp often have.
        mount_remount(root, MountFlags::BIND | MountFlags::NOSUID, "")?;
        chdir(root)?;
        // The old root ends up on top of the new one, so it needs no folder of its own.
        pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        Ok(chdir("/")?)
    };
    enter()
        .context(|| format!("cannot enter the jail \"{}\"", root.display()))
        .help(NEEDS_PRIVILEGES)
}

/// The next child becomes the first process of a new namespace.
pub fn new_pid_namespace() -> Result<()> {
    unshare(UnshareFlags::NEWPID)
        .context(|| "cannot make a PID namespace")
        .help(NEEDS_PRIVILEGES)
}

fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe, and no caller does that.
    Ok(unsafe { unshare_unsafe(namespaces) }?)
}
