//! A new memory file under the name of one that guests are running from. They keep the old one.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags, openat2, statx,
};
use rustix::io::Errno;

use super::target::{
    CHECK_THE_PLACE, PRIVATE, Target, being_written, cannot_write, sync_folder_of,
};
use crate::file_lock::FileId;

/// It is removed unless it is committed.
pub(super) struct Replacement {
    file: File,
    /// Always the same for one target, so that a killed monitor leaves one at most.
    partial: Option<PathBuf>,
    target: PathBuf,
}

impl Replacement {
    /// Fails if the caller would go on seeing the old file. It harms none of `protected`.
    pub fn begin(old: &Target, protected: &[FileId]) -> Result<Self> {
        Self::create(old, protected)
            .context(|| "guests or a page server are running from it, and it cannot be replaced")
            .context(|| cannot_write(&old.path))
            .help("name a new file")
    }

    fn create(old: &Target, protected: &[FileId]) -> Result<Self> {
        let status = old.file.metadata()?;
        let is_mounted = statx(&*old.file, "", AtFlags::EMPTY_PATH, StatxFlags::empty())
            .is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
        if is_descriptor(&old.path) {
            return Err(Error::new("it is named by a descriptor"));
        } else if status.nlink() != 1 {
            return Err(Error::new("it has other links"));
        } else if is_mounted {
            return Err(Error::new("it is a mount point"));
        }
        let target = fs::canonicalize(&old.path)?;
        let partial = target.with_added_extension("partial");
        if fs::metadata(&partial).is_ok_and(|it| protected.contains(&FileId::of(&it))) {
            return Err(Error::new("its name with .partial added is taken"));
        }
        let mut file = open_alone(&partial)?;
        // A kill has left it, and it may have other links by now.
        if file.metadata()?.len() > 0 {
            fs::remove_file(&partial)?;
            file = open_alone(&partial)?;
        }
        let new = Self {
            file,
            partial: Some(partial),
            target,
        };
        fchown(&new.file, Some(status.uid()), Some(status.gid()))?;
        new.file.set_permissions(status.permissions())?;
        Ok(new)
    }

    pub fn change(&self, work: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        work(&self.file)
            .context(|| cannot_write(&self.target))
            .help(CHECK_THE_PLACE)
    }

    pub fn commit(mut self) -> Result<()> {
        self.change(|_| (self.partial.iter()).try_for_each(|it| fs::rename(it, &self.target)))?;
        self.partial = None;
        self.change(|_| sync_folder_of(&self.target))
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if let Some(partial) = &self.partial {
            let _ = fs::remove_file(partial);
        }
    }
}

/// Whether `path` leads through a link in /proc to what a process has open.
pub(super) fn is_descriptor(path: &Path) -> bool {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS).err() == Some(Errno::LOOP)
}

fn open_alone(partial: &Path) -> Result<File> {
    let file = File::options()
        .write(true)
        .create(true)
        .mode(PRIVATE)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(partial)?;
    // Another monitor may have committed this very file between the open and the lock.
    let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    let inode = file.metadata()?.ino();
    if is_taken || !fs::metadata(partial).is_ok_and(|now| now.ino() == inode) {
        return Err(being_written());
    }
    Ok(file)
}
