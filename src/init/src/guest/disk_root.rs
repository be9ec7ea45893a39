//! A microVM's root: its read-only disk, made as writable as the kernel allows.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use jumpjack_error::{Context, Result};
use rustix::mount::{MountFlags, mount_remount};

use crate::mounts::{self, NEW_ROOT};
use crate::system::await_device;

const DEVICE: &str = "/dev/vda";
const DISK: &str = "/disk";
const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "sys", "tmp"];

/// Calls `furnish` in the new root, while at least its top folder is writable.
pub fn enter<T>(furnish: impl FnOnce() -> Result<T>) -> Result<T> {
    let has_overlay = switch_to_disk(MountFlags::empty(), true)?;
    if !Path::new("/tmp").exists() {
        mounts::mount_memory("/tmp".as_ref(), "1777")?;
    }
    let furnished = furnish()?;
    if !has_overlay {
        mount_remount("/", MountFlags::RDONLY, "").map_err(io::Error::from)?;
    }
    Ok(furnished)
}

/// For an untrusted image: afterwards only a fresh `/tmp` is writable, and its devices are inert.
/// An overlay slows every file down, so there is one only if `furnish` needs it.
pub fn enter_read_only(wants_overlay: bool, furnish: impl FnOnce() -> Result<()>) -> Result<()> {
    let inert = MountFlags::NODEV | MountFlags::NOSUID;
    switch_to_disk(inert, wants_overlay)?;
    mounts::mount_memory("/tmp".as_ref(), "1777")?;
    furnish()?;
    Ok(
        mount_remount("/", MountFlags::BIND | MountFlags::RDONLY | inert, "")
            .map_err(io::Error::from)?,
    )
}

/// Says whether the root is an overlay.
fn switch_to_disk(flags: MountFlags, wants_overlay: bool) -> Result<bool> {
    await_device(|| fs::metadata(DEVICE)).context(|| "the root disk did not appear")?;
    mounts::mount(
        "ext4",
        DEVICE,
        DISK.as_ref(),
        MountFlags::RDONLY | flags,
        "",
    )
    .context(|| "the root image is damaged, as e2fsck may confirm")?;
    let has_overlay =
        wants_overlay && fs::read_to_string("/proc/filesystems")?.contains("\toverlay\n");
    if has_overlay {
        mounts::mount_overlay(DISK.as_ref(), NEW_ROOT.as_ref(), "/layers".as_ref())?;
    } else {
        mirror_disk()?;
    }
    // From here on, the image's absolute links lead where it means them to.
    mounts::switch_root()?;
    mounts::mount_system_folders("/".as_ref())?;
    Ok(has_overlay)
}

/// Repeats the disk's top level in memory, where the mount points that it lacks can be made.
fn mirror_disk() -> Result<()> {
    mounts::mount_memory(NEW_ROOT.as_ref(), "755")?;
    for entry in fs::read_dir(DISK)? {
        let entry = entry?;
        if MOUNT_POINTS.iter().any(|name| entry.file_name() == *name) {
            continue;
        }
        let target = Path::new(NEW_ROOT).join(entry.file_name());
        if entry.file_type()?.is_symlink() {
            symlink(fs::read_link(entry.path())?, target)?;
        } else {
            mounts::bind(&entry.path(), &target)?;
        }
    }
    Ok(())
}
