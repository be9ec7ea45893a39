//! Removing images that nobody has wanted for long. It only frees space, so whatever fails is left.

use std::collections::HashSet;
use std::fs::{self, DirEntry, File};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use super::{DISK, SOURCES};

/// An image of a source's earlier state stays this long, for a run that is about to open it.
const KEEP_OUTDATED: Duration = Duration::from_secs(600);
/// Any image stays this long after its last use; its source may be gone.
const KEEP_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);
/// Where earlier releases kept the images of folders.
const FORMER_CACHE: &str = "folder-images";

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn is_older(entry: &DirEntry, limit: Duration) -> bool {
    let modified = entry.metadata().and_then(|it| it.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|idle| idle > limit))
}

/// `family` begins the names of the notes on a source that has changed.
pub fn prune(cache: &Path, family: &str) {
    let mut wanted = HashSet::from([SOURCES.to_owned()]);
    for note in entries(&cache.join(SOURCES)).chain(entries(&cache.with_file_name(FORMER_CACHE))) {
        let is_outdated = note.file_name().as_bytes().starts_with(family.as_bytes());
        if is_older(
            &note,
            if is_outdated {
                KEEP_OUTDATED
            } else {
                KEEP_UNUSED
            },
        ) {
            let _ = fs::remove_file(note.path());
        } else if note.path().starts_with(cache) {
            wanted.extend(fs::read_to_string(note.path()));
        }
    }
    for image in entries(cache) {
        // A server holds a lock on each of its images. A folder without a disk is being made.
        let disk = File::open(image.path().join(DISK)).ok();
        let is_free = disk.as_ref().is_some_and(|disk| disk.try_lock().is_ok());
        if is_free
            && !wanted.contains(&*image.file_name().to_string_lossy())
            && is_older(&image, KEEP_OUTDATED)
        {
            let _ = fs::remove_dir_all(image.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn pruning_spares_what_a_run_or_a_server_may_still_want() {
        let top = tempfile::tempdir().unwrap();
        let cache = top.path().join("images");
        let images = [
            ("ours-fresh", Duration::ZERO, true),
            ("ours-old", KEEP_OUTDATED * 2, false),
            ("ours-served", KEEP_UNUSED * 2, true),
            ("other-old", KEEP_OUTDATED * 2, true),
            ("other-forgotten", KEEP_UNUSED * 2, false),
        ];
        fs::create_dir_all(cache.join(SOURCES)).unwrap();
        for (name, idle, _) in images {
            let (image, note) = (cache.join(name), cache.join(SOURCES).join(name));
            fs::create_dir(&image).unwrap();
            fs::write(image.join(DISK), "").unwrap();
            fs::write(&note, name).unwrap();
            for path in [image, note] {
                File::open(path)
                    .unwrap()
                    .set_modified(SystemTime::now() - idle)
                    .unwrap();
            }
        }
        let served = File::open(cache.join("ours-served").join(DISK)).unwrap();
        served.lock_shared().unwrap();
        prune(&cache, "ours");
        for (name, _, stays) in images {
            assert_eq!(cache.join(name).exists(), stays, "{name}");
        }
    }
}
