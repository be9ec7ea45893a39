//! Telling whether a file or a folder has been seen before.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jumpjack_error::{Context, Error, Result};
use rustix::fs::{lgetxattr, llistxattr};
use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

pub const BLOCK: u64 = 4096;
/// Linux's limit for an attribute, and for the list of a file's.
const ATTRIBUTE: usize = 64 << 10;

/// What one walk tells without reading any file.
pub struct Survey {
    /// Changes when anything does.
    pub key: String,
    pub entries: u64,
    pub blocks: u64,
}

fn walk(source: &Path) -> impl Iterator<Item = Result<(DirEntry, fs::Metadata)>> {
    let with_status = |entry: walkdir::Result<DirEntry>| {
        entry.and_then(|entry| entry.metadata().map(|status| (entry, status)))
    };
    let entries = WalkDir::new(source).sort_by_file_name().into_iter();
    entries.map(move |entry| with_status(entry).map_err(Error::new))
}

impl Survey {
    pub fn of(source: &Path) -> Result<Self> {
        let (mut hash, mut entries, mut blocks) = (Sha256::new(), 0, 0);
        for entry in walk(source) {
            let (entry, file) = entry?;
            // The change time covers the content, mode, owner and attributes, and cannot be set back.
            let state = (
                file.ino(),
                file.len(),
                file.mode(),
                file.ctime(),
                file.ctime_nsec(),
            );
            hash.update(format!("{:?} {state:?}\n", entry.path()));
            entries += 1;
            // One more block for its share of the folder, its attributes and its extent tree.
            blocks += file.len().div_ceil(BLOCK) + 1;
        }
        Ok(Self {
            key: key_of(hash.finalize()),
            entries,
            blocks,
        })
    }
}

/// The same for any copy of `source`. Owners, modes, times and attributes count only in a root.
pub fn content_key(source: &Path, is_root: bool) -> Result<String> {
    let mut hash = Sha256::new();
    for entry in walk(source) {
        let (entry, file) = entry?;
        let (path, length) = (entry.path(), file.is_file().then_some(file.len()));
        let name = path.strip_prefix(source).map_err(Error::new)?;
        hash.update(format!(
            "{name:?} {:?} {length:?}\n",
            fs::read_link(path).ok()
        ));
        if is_root {
            // Python compares a source's time with that in its compiled file.
            let more = file.is_file().then(|| (file.mtime(), file.nlink()));
            let status = (file.mode(), file.uid(), file.gid(), file.rdev(), more);
            hash.update(format!("{status:?} {:?}\n", attributes(path)));
        }
        if file.is_file() {
            add_bytes(&mut hash, path).context(|| format!("cannot read {path:?}"))?;
        }
    }
    Ok(key_of(hash.finalize()))
}

fn add_bytes(hash: &mut Sha256, path: &Path) -> std::io::Result<()> {
    let mut file = BufReader::with_capacity(128 << 10, File::open(path)?);
    while let bytes @ [_, ..] = file.fill_buf()? {
        let count = bytes.len();
        hash.update(bytes);
        file.consume(count);
    }
    Ok(())
}

fn attributes(path: &Path) -> Vec<Vec<u8>> {
    let mut names = Vec::with_capacity(ATTRIBUTE);
    // A file system without attributes has none to tell apart.
    let _ = llistxattr(path, rustix::buffer::spare_capacity(&mut names));
    let with_value = |name: &[u8]| {
        let mut value = Vec::with_capacity(ATTRIBUTE);
        let _ = lgetxattr(
            path,
            std::ffi::OsStr::from_bytes(name),
            rustix::buffer::spare_capacity(&mut value),
        );
        [name, b"=", &value].concat()
    };
    names
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty())
        .map(with_value)
        .collect()
}

/// A name for a file of the cache.
pub fn key_of(bytes: impl AsRef<[u8]>) -> String {
    crate::hex(&Sha256::digest(bytes)[..20])
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn the_key_follows_an_edit_that_keeps_size_and_time() {
        let folder = tempfile::tempdir().unwrap();
        let (path, key) = (folder.path().join("file"), || {
            Survey::of(folder.path()).unwrap().key
        });
        let write = |text| {
            fs::write(&path, text).unwrap();
            File::open(&path)
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH)
                .unwrap();
        };
        write("one");
        let before = key();
        assert_eq!(key(), before);
        // File times move in ticks of the kernel's clock.
        std::thread::sleep(Duration::from_millis(20));
        write("two");
        assert_ne!(key(), before);
    }
}
