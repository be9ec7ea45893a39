//! A microVM's root: its read-only disk, made as writable as the kernel allows.

use std::fs::{self, Permissions};
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use jumpjack_error::{Context, Result};
use jumpjack_init::function::SANDBOX_NAMES;
use jumpjack_init::protocol::{Root, Setup};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};

use crate::mounts::{self, NEW_ROOT};
use crate::system::await_device;
use crate::{etc, scratch};

const DEVICE: &str = "/dev/vda";
const DISK: &str = "/disk";
const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "sys", "tmp"];
const NO_DEVICES_OR_SETUID: MountFlags = MountFlags::NODEV.union(MountFlags::NOSUID);
/// A place for mounts that are needed only for a moment, once the new root is entered.
const STAGING: &str = "/dev/.jumpjack";

/// Calls `prepare` in the new root, while at least its top folder is writable.
pub fn enter<T>(setup: &Setup, prepare: impl FnOnce() -> Result<T>) -> Result<T> {
    let has_overlay = setup.scratch.is_some() || has_overlayfs()?;
    switch_to_disk(MountFlags::empty(), |disk, root| match &setup.scratch {
        Some(device) => scratch::mount_over(device, disk, root),
        None if has_overlay => mounts::mount_overlay(disk, root, "/layers".as_ref()),
        None => mirror(disk, root, &MOUNT_POINTS),
    })?;
    if !has_overlay {
        mounts::mount_memory("/tmp".as_ref(), "1777")?;
    } else if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    // Before `prepare` mounts the drives, so that nothing is written to one of them.
    supply_etc(setup, has_overlay)?;
    let prepared = prepare()?;
    if !has_overlay {
        mount_remount("/", MountFlags::RDONLY, "").map_err(io::Error::from)?;
    }
    Ok(prepared)
}

/// For an untrusted image: afterwards only a fresh `/tmp` is writable, and its devices do not open.
/// It gets no overlay, which would slow every file down.
pub fn enter_read_only(setup: &Setup) -> Result<()> {
    switch_to_disk(NO_DEVICES_OR_SETUID, |disk, root| {
        let state = setup.state.as_ref().map(|_| "state");
        mirror(disk, root, &[&MOUNT_POINTS, state.as_slice()].concat())?;
        setup
            .state
            .iter()
            .try_for_each(|it| crate::state::mount(it, root))?;
        if let Some(device) = &setup.task {
            mount_task(device, disk, root)?;
        }
        match &setup.scratch {
            Some(device) => scratch::mount_as_tmp(device, &root.join("tmp")),
            None => mounts::mount_memory(&root.join("tmp"), "1777"),
        }
    })?;
    supply_etc(setup, false)?;
    seal("/".as_ref())
}

/// Mounts a function's code on `var/task` of the mirror `root`. Anything but a folder on the way there
/// is replaced, so that no link of the image's can lead the mount elsewhere.
fn mount_task(device: &str, disk: &Path, root: &Path) -> Result<()> {
    let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|it| it.is_dir());
    let (var, task) = (root.join("var"), root.join("var/task"));
    if !is_folder(&var) {
        // It may be a link, a mounted file, or missing.
        let _ = unmount(&var, UnmountFlags::NOFOLLOW);
        let _ = fs::remove_file(&var);
        fs::create_dir(&var)?;
    } else if !is_folder(&task) {
        mirror(&disk.join("var"), &var, &["task"])?;
        fs::create_dir(&task)?;
        seal(&var)?;
    }
    await_device(|| fs::metadata(device)).context(|| "the code's disk did not appear")?;
    let flags = MountFlags::RDONLY | NO_DEVICES_OR_SETUID;
    mounts::mount("ext4", device, &task, flags, "").context(|| "the code's disk is damaged")
}

fn seal(mount_point: &Path) -> Result<()> {
    let flags = MountFlags::BIND | MountFlags::RDONLY | NO_DEVICES_OR_SETUID;
    Ok(mount_remount(mount_point, flags, "").map_err(io::Error::from)?)
}

fn has_overlayfs() -> Result<bool> {
    Ok(fs::read_to_string("/proc/filesystems")?.contains("\toverlay\n"))
}

/// `show` makes the second folder, the new root, from the first, where the disk is mounted.
fn switch_to_disk(flags: MountFlags, show: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<()> {
    await_device(|| fs::metadata(DEVICE)).context(|| "the root disk did not appear")?;
    let (disk, root) = (Path::new(DISK), Path::new(NEW_ROOT));
    mounts::mount("ext4", DEVICE, disk, MountFlags::RDONLY | flags, "")
        .context(|| "the root image is damaged, as e2fsck may confirm")?;
    show(disk, root)?;
    // From here on, the image's absolute links lead where it means them to.
    mounts::switch_root()?;
    mounts::mount_system_folders("/".as_ref())
}

fn supply_etc(setup: &Setup, is_writable: bool) -> Result<()> {
    let mut network = setup.network.clone().unwrap_or_default();
    if setup.root == Root::HardenedDisk {
        (network.hosts).extend(SANDBOX_NAMES.map(|name| (Ipv4Addr::LOCALHOST, name.into())));
    }
    let files = etc::Files::lacking(&network);
    let (folder, staging) = (Path::new(etc::FOLDER), Path::new(STAGING));
    if is_writable || files.is_empty() || !folder.exists() {
        return files.write();
    }
    if has_overlayfs()? {
        mounts::mount_overlay(folder, folder, staging)?;
    } else {
        mounts::bind(folder, staging)?;
        mirror(staging, folder, &[])?;
    }
    unmount(staging, UnmountFlags::DETACH).map_err(io::Error::from)?;
    fs::remove_dir(staging)?;
    files.write().and_then(|()| seal(folder))
}

/// Repeats the top level of `source` in memory, where names can be added.
fn mirror(source: &Path, target: &Path, left_out: &[&str]) -> Result<()> {
    mounts::mount_memory(target, "755")?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        if left_out.iter().any(|name| entry.file_name() == *name) {
            continue;
        }
        let target = target.join(entry.file_name());
        if entry.file_type()?.is_symlink() {
            symlink(fs::read_link(entry.path())?, target)?;
        } else {
            mounts::bind(&entry.path(), &target)?;
        }
    }
    Ok(())
}
