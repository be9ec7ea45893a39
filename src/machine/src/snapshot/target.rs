//! A file that the caller named for a snapshot. It is written in place, so it keeps its owner, its
//! links and its open descriptors, and needs no second file beside it.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jumpjack_base::InputFile;
use jumpjack_error::{Context, Error, Result};

use crate::file_lock::{FileId, has_only_readers};
use crate::{Access, FileLock};

/// A snapshot holds every secret of its guest.
pub(super) const PRIVATE: u32 = 0o600;
pub(super) const CHECK_THE_PLACE: &str = "name a file that you can write to, on a disk with room";

/// Who else is reading a file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Readers {
    None,
    /// Programs that take no lock, such as a page server.
    Others,
    /// Guests, whose lock has kept ours out.
    Guests,
}

pub(super) struct Target {
    pub path: PathBuf,
    pub file: Arc<File>,
    pub readers: Readers,
    /// Where it was made, for as long as a failure is to remove it.
    created: Option<PathBuf>,
    _lock: Option<FileLock>,
}

impl Target {
    /// Opens or makes it, unless it is one of `drives`. `mapped` is the guest's own memory file.
    pub fn open(path: &Path, drives: &[FileId], mapped: Option<&FileLock>) -> Result<Self> {
        Self::try_open(path, drives, mapped)
            .context(|| cannot_write(path))
            .help(CHECK_THE_PLACE)
    }

    fn try_open(path: &Path, drives: &[FileId], mapped: Option<&FileLock>) -> Result<Self> {
        let old = fs::metadata(path).ok();
        let id = old.as_ref().map(FileId::of);
        if old.is_some_and(|old| !old.is_file()) {
            return Err(Error::new("it is not a regular file"));
        }
        if id.is_some_and(|id| drives.contains(&id)) {
            return Err(Error::new("it is one of the guest's drives").help("name another file"));
        }
        let mapped = mapped.filter(|lock| id.is_some() && FileId::of_open(lock.file()) == id);
        // Before it is opened for writing, which would hide the readers.
        let is_read = match mapped {
            Some(lock) => has_only_readers(lock.file()),
            None => InputFile::open(path).is_ok_and(|file| has_only_readers(&file.into())),
        };
        let file = File::options()
            .read(true)
            .write(true)
            .create(id.is_none())
            .mode(PRIVATE)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(path)
            .map(Arc::new)?;
        let take = || FileLock::take(file.clone(), Access::Write);
        let (lock, readers) = match mapped.map_or_else(take, FileLock::upgrade) {
            Ok(lock) if is_read => (Some(lock), Readers::Others),
            Ok(lock) => (Some(lock), Readers::None),
            Err(Access::Read) => (None, Readers::Guests),
            Err(Access::Write) => return Err(being_written()),
        };
        let is_ours = id.is_none() && lock.is_some() && file.metadata()?.len() == 0;
        Ok(Self {
            created: is_ours.then(|| fs::canonicalize(path).unwrap_or_else(|_| path.into())),
            path: path.into(),
            file,
            readers,
            _lock: lock,
        })
    }

    pub fn is_new(&self) -> bool {
        self.created.is_some()
    }

    /// Has `work` change the file, and names the file in any error.
    pub fn change(&self, work: impl FnOnce(&File) -> std::io::Result<()>) -> Result<()> {
        work(&self.file)
            .and_then(|()| self.created.as_deref().map_or(Ok(()), sync_folder_of))
            .context(|| cannot_write(&self.path))
            .help(CHECK_THE_PLACE)
    }

    /// From now on, a failure leaves a new file where it is.
    pub fn keep(&mut self) {
        self.created = None;
    }

    pub fn in_use(&self) -> Error {
        Error::new("a guest or another program is reading it")
            .context(cannot_write(&self.path))
            .help("name a new file")
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if let Some(path) = &self.created {
            let _ = fs::remove_file(path);
        }
    }
}

pub(super) fn sync_folder_of(path: &Path) -> std::io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}

pub(super) fn cannot_write(path: &Path) -> String {
    format!("cannot write \"{}\"", path.display())
}

pub(super) fn being_written() -> Error {
    Error::new("it is being written already, as a snapshot or as a drive")
        .help("give the state file and the memory file of each snapshot a path of its own")
}
