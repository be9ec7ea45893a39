//! The emulated host's root: the real host's, read-only but for a few folders.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::{HostRoot, ROOT_SHARE, WRITABLE_SHARE};
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::modules;
use crate::mounts::{self, NEW_ROOT};

/// The real root with nothing mounted over it.
const REAL_ROOT: &str = "/real-root";

pub fn enter(root: &HostRoot) -> Result<()> {
    mount_share(ROOT_SHARE, REAL_ROOT.as_ref(), MountFlags::RDONLY, "loose")?;
    mounts::bind(REAL_ROOT.as_ref(), NEW_ROOT.as_ref())?;
    mounts::mount_system_folders(NEW_ROOT.as_ref())?;
    mounts::mount_memory(&under(NEW_ROOT, "/run"), "755")?;
    if let Some(folder) = &root.module_folder {
        let target = under(NEW_ROOT, modules::ON_DEMAND_FOLDER);
        mounts::bind(&under(REAL_ROOT, folder), &target)?;
        modules::answer_requests()?;
    }
    for (index, folder) in root.scratch_folders.iter().enumerate() {
        let layers = PathBuf::from(format!("/layers/{index}"));
        mounts::mount_overlay(&under(REAL_ROOT, folder), &under(NEW_ROOT, folder), &layers)?;
    }
    if let Some(folder) = &root.writable_folder {
        // With any cache, 9p shows a reader zeros where another process has since appended.
        mount_share(
            WRITABLE_SHARE,
            &under(NEW_ROOT, folder),
            MountFlags::empty(),
            "none",
        )?;
    }
    mounts::switch_root()?;
    raise_file_limit()?;
    for device in ["/dev/kvm", "/dev/net/tun"] {
        fs::set_permissions(device, Permissions::from_mode(0o666))
            .context(|| format!("the emulated host's kernel offers no {device}"))?;
    }
    Ok(())
}

/// To what systemd gives. virtiofsd keeps a descriptor for each file that its guest knows.
fn raise_file_limit() -> std::io::Result<()> {
    let limit = Rlimit {
        maximum: Some(512 << 10),
        ..getrlimit(Resource::Nofile)
    };
    Ok(setrlimit(Resource::Nofile, limit)?)
}

fn mount_share(tag: &str, target: &Path, flags: MountFlags, cache: &str) -> Result<()> {
    let options = format!("trans=virtio,version=9p2000.L,msize=512000,cache={cache}");
    mounts::mount("9p", tag, target, flags, &options)
}

fn under(root: &str, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    Path::new(root).join(path.strip_prefix("/").unwrap_or(path))
}
