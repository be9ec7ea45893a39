//! The drives and the host's folders: mounted before the first process, and flushed after the main one.

use std::path::Path;
use std::{fs, io};

use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::{Setup, Share};
use rustix::mount::{self, MountFlags};

use crate::drives::{self, Writable};
use crate::scratch;

pub struct Storage {
    drives: Vec<Writable>,
    has_writable_share: bool,
    scratch: Option<String>,
}

impl Storage {
    /// A mount point may lie in another drive or folder, so the outer ones come first.
    pub fn set_up(setup: &Setup) -> Result<Self> {
        let mut disks: Vec<_> = setup.drives.iter().collect();
        let mut shares: Vec<_> = setup.shares.iter().collect();
        disks.sort_by_key(|drive| &drive.mount_point);
        shares.sort_by_key(|share| &share.mount_point);
        let (mut shares, mut drives) = (shares.into_iter().peekable(), Vec::new());
        for drive in disks {
            let is_before = |share: &&Share| Some(&share.mount_point) < drive.mount_point.as_ref();
            std::iter::from_fn(|| shares.next_if(is_before)).try_for_each(mount_share)?;
            drives.extend(drives::set_up(drive)?);
        }
        shares.try_for_each(mount_share)?;
        Ok(Self {
            drives,
            has_writable_share: setup.shares.iter().any(|share| !share.is_read_only),
            scratch: setup.scratch.clone(),
        })
    }

    /// The scratch disk's device.
    pub fn scratch(&self) -> Option<&str> {
        self.scratch.as_deref()
    }

    /// Whether any write outlives the guest.
    pub fn is_kept(&self) -> bool {
        self.has_writable_share || !self.drives.is_empty()
    }

    /// If it [is kept](Self::is_kept), all other processes must have ended. That is all that a folder
    /// needs: writes go to the host at once, and those to a mapping when it is unmapped.
    pub fn flush(&self) -> Result<()> {
        self.drives.iter().try_for_each(Writable::flush)?;
        let losses = self.scratch().and_then(scratch::Losses::of);
        losses.iter().try_for_each(scratch::Losses::check)
    }
}

fn mount_share(share: &Share) -> Result<()> {
    let folder = Path::new(&share.mount_point);
    (fs::create_dir_all(folder).context(|| format!("cannot make the mount point {folder:?}")))
        .help("choose a place that is a folder, or can become one")?;
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, share.is_read_only);
    (mount::mount(&share.tag, folder, "virtiofs", flags, None).map_err(io::Error::from))
        .context(|| format!("cannot mount the shared folder on {folder:?}"))
        .help("the kernel needs CONFIG_VIRTIO_FS")
}
