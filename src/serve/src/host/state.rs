//! A server's own folder. It is locked while the server lives, so the next one can tell what is left over.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use jumpjack_error::{Context, Result};

use super::cgroups;

const PREFIX: &str = "jumpjack-serve-";
/// It is made after the lock is taken. A folder without it is being made, or is none of ours.
const LOCKED_MARK: &str = ".jumpjack-state";
/// It is there if the server makes cgroups. Their parent is named after the folder.
const CGROUPS_MARK: &str = "cgroups";

/// A folder that only this user can enter. It is removed on drop, or else by the next server.
pub struct StateFolder {
    path: PathBuf,
    lock: Mutex<File>,
    has_cgroups: AtomicBool,
}

impl StateFolder {
    /// Makes one in `parent`, and removes those there that belong to no living server.
    pub fn claim(parent: &Path) -> Result<Self> {
        let claim = || {
            fs::create_dir_all(parent)?;
            let parent = parent.canonicalize()?;
            sweep(&parent);
            let mut names = tempfile::Builder::new();
            let folder = names
                .prefix(PREFIX)
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(&parent)?;
            std::io::Result::Ok(Self {
                lock: lock(folder.path())?.into(),
                path: folder.keep(),
                has_cgroups: false.into(),
            })
        };
        (claim().context(|| format!("cannot make a folder in {parent:?}")))
            .help("give --state-dir a local folder that you can write to")
    }

    /// Absolute, and free of links.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes it again if it has been removed. It never uses one that another has put in its place.
    pub(super) fn restore(&self) -> Result<()> {
        let mut held = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        let mut restore = || {
            let identity = |status: fs::Metadata| (status.dev(), status.ino());
            if self.path.symlink_metadata().map(identity).ok() != Some(identity(held.metadata()?)) {
                self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
                DirBuilder::new().mode(0o700).create(&self.path)?;
                *held = lock(&self.path)?;
                if self.has_cgroups.load(Relaxed) {
                    File::create(self.path.join(CGROUPS_MARK))?;
                }
            }
            std::io::Result::Ok(())
        };
        (restore().context(|| format!("cannot make the lost folder {:?} again", self.path)))
            .help("start the server again")
    }

    /// Gives the name of the cgroup above the sandboxes' own, which is removed with this folder.
    pub(super) fn claim_cgroup(&self) -> Result<PathBuf> {
        File::create(self.path.join(CGROUPS_MARK))?;
        self.has_cgroups.store(true, Relaxed);
        Ok(self.path.file_name().unwrap_or_default().into())
    }
}

impl Drop for StateFolder {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

fn lock(folder: &Path) -> std::io::Result<File> {
    let lock = File::open(folder)?;
    lock.lock()?;
    File::create_new(folder.join(LOCKED_MARK)).map(|_| lock)
}

fn remove(folder: &Path) {
    if folder.join(CGROUPS_MARK).exists() {
        cgroups::remove(folder.file_name().unwrap_or_default().as_ref());
    }
    let _ = fs::remove_dir_all(folder);
}

/// The parent may be open to all, so only this user's own folders are touched.
fn sweep(parent: &Path) {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| {
        entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(PREFIX.as_bytes())
    }) {
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let Ok(folder) = File::options()
            .read(true)
            .custom_flags(flags)
            .open(entry.path())
        else {
            continue;
        };
        let is_ours = folder
            .metadata()
            .is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
        if is_ours && entry.path().join(LOCKED_MARK).exists() && folder.try_lock().is_ok() {
            remove(&entry.path());
        }
    }
}
