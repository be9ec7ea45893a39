//! One file or folder of the cache: its size, its last use, and the lock that shows it in use.

use std::fs::{self, DirEntry, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{Mode, OFlags};
use walkdir::WalkDir;

/// A folder is renamed to this before it is removed, so that a kill leaves no partial entry.
const REMAINS: &str = ".removed-";

/// It does not wait, whatever has taken an entry's place.
fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// Keeps an entry in the cache until the result is dropped. Fails if it is gone.
pub fn hold(path: &Path) -> io::Result<File> {
    let lock = open(path)?;
    lock.lock_shared()?;
    // The time only guides pruning, and the cache may be read-only.
    let _ = lock.set_modified(SystemTime::now());
    // It may have been removed before the lock was had.
    match path.metadata()?.ino() == lock.metadata()?.ino() {
        true => Ok(lock),
        false => Err(io::ErrorKind::NotFound.into()),
    }
}

/// Keeps an entry in the cache until this process ends. Says whether the entry is there.
pub fn hold_until_exit(path: &Path) -> bool {
    hold(path).map(std::mem::forget).is_ok()
}

pub fn children(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

pub fn is_locked(path: &Path) -> bool {
    open(path).is_ok_and(|file| file.try_lock().is_err())
}

/// A file or a folder of the cache.
pub struct Entry {
    /// Where it is.
    pub path: PathBuf,
    /// Its size on the disk.
    pub bytes: u64,
    /// The time since its last use.
    pub idle: Duration,
    /// Whether pruning must spare it.
    pub is_in_use: bool,
}

impl Entry {
    pub(super) fn at(path: PathBuf) -> Self {
        let statuses = |walk: WalkDir| walk.into_iter().flatten().flat_map(|it| it.metadata());
        let bytes = statuses(WalkDir::new(&path)).map(|it| it.blocks() * 512);
        // A script renews its lock file at each use, and a monitor reads a kernel in the folder.
        let used = |it: Metadata| {
            it.modified()
                .ok()
                .max(it.accessed().ok().filter(|_| it.is_file()))
        };
        let near = statuses(WalkDir::new(&path).max_depth(1));
        let last_use = (near.chain(script_lock(&path).metadata()).filter_map(used)).max();
        Self {
            bytes: bytes.sum(),
            idle: (last_use.and_then(|time| time.elapsed().ok())).unwrap_or_default(),
            is_in_use: is_locked(&path),
            path,
        }
    }

    pub(super) fn name_begins_with(&self, start: &str) -> bool {
        let name = self.path.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(start.as_bytes())
    }

    pub(super) fn is_remains(&self) -> bool {
        self.name_begins_with(REMAINS)
    }
}

/// Says whether it is gone, which it is not if it is held.
pub fn remove(path: &Path) -> io::Result<bool> {
    let lock = open(path)?;
    if lock.try_lock().is_err() {
        return Ok(false);
    }
    let status = lock.metadata()?;
    if status.is_dir() {
        let remains = path.with_file_name(format!("{REMAINS}{}", status.ino()));
        fs::rename(path, &remains)?;
        fs::remove_dir_all(remains)?;
    } else {
        fs::remove_file(path)?;
    }
    // Only the entries that scripts make have one.
    let _ = fs::remove_file(script_lock(path));
    Ok(true)
}

fn script_lock(path: &Path) -> PathBuf {
    path.with_added_extension("lock")
}
