//! The disk that takes the root's changes.

use std::fs;
use std::path::Path;

use jumpjack_error::{Context, Error, Result};
use rustix::mount::MountFlags;

use crate::mounts;
use crate::system::await_device;

const LAYERS: &str = "/scratch";

/// Shows `lower` at `target`, with changes going to `device`. Nothing there is ever synced.
pub fn mount_over(device: &str, lower: &Path, target: &Path) -> Result<()> {
    await_device(|| fs::metadata(device)).context(|| "the scratch disk did not appear")?;
    let (flags, options) = (MountFlags::empty(), "noinit_itable,noblock_validity");
    mounts::mount("ext4", device, LAYERS.as_ref(), flags, options)?;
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
pub fn check(device: &str) -> Result<()> {
    let name = device.trim_start_matches("/dev/");
    let count = fs::read(format!("/sys/fs/ext4/{name}/warning_count"));
    if count.is_ok_and(|it| it != b"0\n") {
        return Err(
            Error::new("writes to the scratch disk were lost, so the result may be wrong")
                .help("make room on the host's disk, or point XDG_CACHE_HOME at a larger one"),
        );
    }
    Ok(())
}
