//! The mounts from which both kinds of root are put together.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, chown, chroot, symlink};
use std::path::Path;

use jumpjack_error::{Context, Result};
use rustix::mount::{self, MountFlags};

/// Where the command's root is put together.
pub const NEW_ROOT: &str = "/new-root";

/// Mounts a file system, making the mount point if need be.
pub fn mount(
    kind: &str,
    source: &str,
    target: &Path,
    flags: MountFlags,
    options: &str,
) -> Result<()> {
    let attempt = || -> io::Result<()> {
        fs::create_dir_all(target)?;
        let options = CString::new(options)?;
        Ok(mount::mount(source, target, kind, flags, &*options)?)
    };
    attempt().context(|| format!("cannot mount {kind} on {target:?}"))
}

/// Mounts a tmpfs whose top has the octal `mode`.
pub fn mount_memory(target: &Path, mode: &str) -> Result<()> {
    let options = format!("mode={mode}");
    mount("tmpfs", "tmpfs", target, MountFlags::empty(), &options)
}

/// Shows the file or folder `source` at `target` too.
pub fn bind(source: &Path, target: &Path) -> Result<()> {
    let attempt = || -> io::Result<()> {
        if source.is_dir() {
            fs::create_dir_all(target)?;
        } else {
            fs::write(target, "")?;
        }
        Ok(mount::mount_bind(source, target)?)
    };
    attempt().context(|| format!("cannot bind {source:?} to {target:?}"))
}

/// Shows `lower` at `target`, with changes kept in memory. `layers` is a new folder to work in,
/// whose name needs no escaping in mount options; that of `lower` might.
pub fn mount_overlay(lower: &Path, target: &Path, layers: &Path) -> Result<()> {
    mount_memory(layers, "755")?;
    bind(lower, &layers.join("lower"))?;
    fs::create_dir(layers.join("work"))?;
    fs::create_dir(layers.join("upper"))?;
    stack(&layers.join("lower"), target, layers, "")
}

/// Shows `lower` at `target`, with changes going to the folders `upper` and `work` in `layers`.
pub fn stack(lower: &Path, target: &Path, layers: &Path, more_options: &str) -> Result<()> {
    // The overlay's top takes its owner and mode from the upper layer.
    let (upper, original) = (layers.join("upper"), fs::metadata(lower)?);
    chown(&upper, Some(original.uid()), Some(original.gid()))?;
    fs::set_permissions(&upper, original.permissions())?;
    let (lower, layers) = (lower.display(), layers.display());
    let options =
        format!("lowerdir={lower},upperdir={layers}/upper,workdir={layers}/work{more_options}");
    mount("overlay", "overlay", target, MountFlags::empty(), &options)
}

/// Mounts `proc`, `sys` and `dev` under `root`.
pub fn mount_kernel_folders(root: &Path) -> Result<()> {
    let flags = MountFlags::NOSUID;
    mount("proc", "proc", &root.join("proc"), flags, "")?;
    mount("sysfs", "sysfs", &root.join("sys"), flags, "")?;
    mount("devtmpfs", "devtmpfs", &root.join("dev"), flags, "")
}

/// Mounts all that programs expect under `root`, except `tmp`.
pub fn mount_system_folders(root: &Path) -> Result<()> {
    mount_kernel_folders(root)?;
    let (dev, flags) = (root.join("dev"), MountFlags::NOSUID);
    mount("devpts", "devpts", &dev.join("pts"), flags, "ptmxmode=666")?;
    mount_memory(&dev.join("shm"), "1777")?;
    symlink("/proc/self/fd", dev.join("fd"))?;
    for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), dev.join(name))?;
    }
    Ok(())
}

/// Makes [`NEW_ROOT`] the root. A bare chroot would not do: it rules out user namespaces.
pub fn switch_root() -> Result<()> {
    let attempt = || -> io::Result<()> {
        std::env::set_current_dir(NEW_ROOT)?;
        mount::mount_move(".", "/")?;
        chroot(".")?;
        std::env::set_current_dir("/")
    };
    attempt().context(|| "cannot switch to the new root")
}
