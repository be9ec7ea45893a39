//! Cache keys, which tell whether a file or a folder has been converted before.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use jumpjack_base::sparse::data_ranges;
use jumpjack_error::{Context, Error, Result};
use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

use crate::attributes_of;
use crate::progress::Progress;

const CHUNK: usize = 128 << 10;

fn walk(source: &Path) -> impl Iterator<Item = Result<(DirEntry, fs::Metadata)>> {
    let with_status = |entry: walkdir::Result<DirEntry>| {
        entry.and_then(|entry| entry.metadata().map(|status| (entry, status)))
    };
    let entries = WalkDir::new(source).sort_by_file_name().into_iter();
    entries.map(move |entry| with_status(entry).map_err(Error::new))
}

/// Changes when anything in `source` does. No file is read.
pub fn state_key(source: &Path) -> Result<String> {
    let mut hash = Sha256::new();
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
    }
    Ok(key_of(hash.finalize()))
}

/// The same for any copy of `source`. Owners, modes, times and attributes count only in a root.
pub fn content_key(source: &Path, is_root: bool, progress: &Progress) -> Result<String> {
    let (mut hash, mut first_names) = (Sha256::new(), HashMap::new());
    for (number, entry) in walk(source).enumerate() {
        let (entry, file) = entry?;
        let (path, length) = (entry.path(), file.is_file().then_some(file.len()));
        let unreadable = || format!("cannot read {path:?}");
        let name = path.strip_prefix(source).map_err(Error::new)?;
        hash.update(format!(
            "{name:?} {:?} {length:?}\n",
            fs::read_link(path).ok()
        ));
        if is_root {
            let first_name = match !file.is_dir() && file.nlink() > 1 {
                true => *(first_names.entry((file.dev(), file.ino()))).or_insert(number),
                false => number,
            };
            // Python compares a source's time with that in its compiled file.
            let time = file.is_file().then(|| (file.mtime(), file.mtime_nsec()));
            let status = (file.mode(), file.uid(), file.gid(), file.rdev(), time);
            let attributes = attributes_of(path).context(unreadable)?;
            hash.update(format!("{status:?} {first_name} {attributes:?}\n"));
        }
        if file.is_file() {
            add_bytes(&mut hash, path, file.len(), progress).context(unreadable)?;
        }
    }
    Ok(key_of(hash.finalize()))
}

/// Holes are not read, so two copies whose holes differ count as two.
fn add_bytes(
    hash: &mut Sha256,
    path: &Path,
    length: u64,
    progress: &Progress,
) -> std::io::Result<()> {
    let (file, mut buffer) = (File::open(path)?, vec![0; CHUNK.min(to_usize(length))]);
    for range in data_ranges(&file, length)? {
        hash.update(format!("{range:?}\n"));
        for offset in range.clone().step_by(CHUNK) {
            let bytes = &mut buffer[..CHUNK.min(to_usize(range.end - offset))];
            file.read_exact_at(bytes, offset)?;
            progress.advance(bytes.len());
            hash.update(bytes);
        }
    }
    Ok(())
}

fn to_usize(number: u64) -> usize {
    number.try_into().expect("it has 64 bits")
}

/// A name for a file of the cache.
pub fn key_of(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..20])
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn the_key_follows_an_edit_that_keeps_size_and_time() {
        let folder = tempfile::tempdir().unwrap();
        let (path, key) = (folder.path().join("file"), || {
            state_key(folder.path()).unwrap()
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
