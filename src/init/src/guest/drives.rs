//! Mounting and flushing one of the user's drives.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::protocol::Drive;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};

use crate::system::await_device;

/// A writable drive. It is open from the start, so that no failed write goes unreported.
pub struct Writable {
    device: String,
    file: File,
}

/// Waits for it, and mounts it if it has a mount point.
pub fn set_up(drive: &Drive) -> Result<Option<Writable>> {
    let device = drive.device.clone();
    let file =
        await_device(|| File::open(&device)).context(|| format!("{device} did not appear"))?;
    if let Some(folder) = &drive.mount_point {
        mount_any(drive, folder.as_ref())
            .context(|| format!("cannot mount {device} on {folder:?}"))?;
    }
    Ok((!drive.is_read_only).then_some(Writable { device, file }))
}

impl Writable {
    /// Leaves every write in the user's file, and its file systems clean. All other processes must
    /// have ended.
    pub fn flush(&self) -> Result<()> {
        let mounts = fs::read("/proc/mounts").ok();
        let folders: Vec<_> =
            (mounts.iter().flat_map(|it| mount_points(it, &self.device))).collect();
        if mounts.is_none() || !folders.is_empty() {
            rustix::fs::sync();
        }
        (folders
            .iter()
            .try_for_each(|folder| close_file_system(folder)))
        .and_then(|()| self.file.sync_all())
        .context(|| format!("some writes to {} were lost", self.device))
    }
}

/// Tries each file system that the kernel has for disks.
fn mount_any(drive: &Drive, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mut flags = MountFlags::SILENT;
    flags.set(MountFlags::RDONLY, drive.is_read_only);
    let list = fs::read_to_string("/proc/filesystems")?;
    // The ext4 driver also goes by these names, under which it complains of newer features.
    let kinds: Vec<_> = (list.lines().filter_map(|line| line.strip_prefix('\t')))
        .filter(|kind| !matches!(*kind, "ext2" | "ext3" | "fuseblk"))
        .collect();
    for kind in &kinds {
        match mount::mount(&drive.device, folder, *kind, flags, c"") {
            Err(Errno::INVAL) => {}
            result => return Ok(result.map_err(io::Error::from)?),
        }
    }
    Err(Error::new(format!(
        "it holds no file system that this kernel reads ({}); mkfs.ext4 makes one",
        kinds.join(", ")
    )))
}

fn close_file_system(folder: &Path) -> io::Result<()> {
    // The command may have hidden it, or kept it busy. It has been synced all the same.
    if let Ok(top) = File::open(folder) {
        rustix::fs::syncfs(top)?;
        let _ = mount::mount_remount(folder, MountFlags::RDONLY, "");
    }
    Ok(())
}

/// Where `device` and its partitions are mounted, by us or by the command.
fn mount_points(mounts: &[u8], device: &str) -> impl Iterator<Item = PathBuf> {
    mounts.split(|byte| *byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|byte| *byte == b' ');
        (fields.next()?).strip_prefix(device.as_bytes())?;
        fields.next().map(unescape)
    })
}

/// Linux writes blanks and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(<[u8]>::split_first_chunk::<3>) {
        bytes.push((digits.iter()).fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}
