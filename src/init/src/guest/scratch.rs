//! The disk that takes the root's changes, or a function's `/tmp`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use jumpjack_error::{Context, Error, Result};
use rustix::mount::MountFlags;

use crate::mounts;
use crate::system::await_device;

const LAYERS: &str = "/scratch";

fn mount(device: &str, flags: MountFlags) -> Result<()> {
    await_device(|| fs::metadata(device)).context(|| "the scratch disk did not appear")?;
    let options = "noinit_itable,noblock_validity";
    mounts::mount("ext4", device, LAYERS.as_ref(), flags, options)
}

/// Shows an empty folder of `device` at `target`, for any user to write in.
pub fn mount_as_tmp(device: &str, target: &Path) -> Result<()> {
    mount(device, MountFlags::NOSUID | MountFlags::NODEV)?;
    let folder = Path::new(LAYERS).join("upper");
    fs::set_permissions(&folder, Permissions::from_mode(0o1777))?;
    mounts::bind(&folder, target)
}

/// Shows `lower` at `target`, with changes going to `device`. Nothing there is ever synced.
pub fn mount_over(device: &str, lower: &Path, target: &Path) -> Result<()> {
    mount(device, MountFlags::empty())?;
    // That option came with Linux 5.10.
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let series: Vec<u32> = release.split('.').take(2).flat_map(str::parse).collect();
    let options = if series[..] < [5, 10][..] {
        ""
    } else {
        ",volatile"
    };
    mounts::stack(lower, target, LAYERS.as_ref(), options)
}

/// The disk is sparse, so the host may run out of room while the guest still sees some. No program is
/// told of that, since it happens in the background, but ext4 counts it.
pub struct Losses(File);

impl Losses {
    /// It stays open, so that a check after each of a function's calls is one system call.
    pub fn of(device: &str) -> Option<Self> {
        let name = device.trim_start_matches("/dev/");
        File::open(format!("/sys/fs/ext4/{name}/warning_count"))
            .ok()
            .map(Self)
    }

    pub fn check(&self) -> Result<()> {
        let mut first_digit = [b'0'];
        if self.0.read_at(&mut first_digit, 0).is_ok() && first_digit != [b'0'] {
            return Err(Error::new(
                "writes to the scratch disk were lost, so the result may be wrong",
            )
            .help("make room on the host's disk, or point XDG_CACHE_HOME at a larger one"));
        }
        Ok(())
    }
}
