//! Forgetting the earlier states of a source. It only frees room, so whatever fails is left.

use std::collections::HashSet;
use std::fs::{self, DirEntry};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use crate::cache::{self, KEEP_UNUSED, SOURCES, children};

/// An image of a source's earlier state stays this long, in case the change is undone.
const KEEP_OUTDATED: Duration = Duration::from_secs(600);

fn is_older(entry: &DirEntry, limit: Duration) -> bool {
    let modified = entry.metadata().and_then(|it| it.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|idle| idle > limit))
}

/// `family` begins the names of the notes on a source that has changed.
pub fn prune(images: &Path, family: &str) {
    let (mut wanted, mut outdated) = (HashSet::new(), HashSet::new());
    for note in children(&images.join(SOURCES)) {
        let is_ours = note.file_name().as_bytes().starts_with(family.as_bytes());
        let image = fs::read_to_string(note.path()).unwrap_or_default();
        let limit = if is_ours { KEEP_OUTDATED } else { KEEP_UNUSED };
        if is_older(&note, limit) || !images.join(&image).exists() {
            let _ = fs::remove_file(note.path());
            outdated.insert(image);
        } else {
            wanted.insert(image);
        }
    }
    for image in children(images) {
        let name = image.file_name().to_string_lossy().into_owned();
        if outdated.contains(&name) && !wanted.contains(&name) {
            let _ = cache::remove(&image.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn pruning_spares_what_a_run_or_a_server_may_still_want() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let images = [
            ("ours-fresh", Duration::ZERO, true),
            ("ours-old", KEEP_OUTDATED * 2, false),
            ("ours-served", KEEP_UNUSED * 2, true),
            ("other-old", KEEP_OUTDATED * 2, true),
            ("other-forgotten", KEEP_UNUSED * 2, false),
        ];
        fs::create_dir_all(folder.join(SOURCES)).unwrap();
        for (name, idle, _) in images {
            let note = folder.join(SOURCES).join(name);
            fs::create_dir(folder.join(name)).unwrap();
            fs::write(&note, name).unwrap();
            let note = File::open(note).unwrap();
            note.set_modified(SystemTime::now() - idle).unwrap();
        }
        let _served = cache::hold(&folder.join("ours-served")).unwrap();
        prune(folder, "ours");
        for (name, _, stays) in images {
            assert_eq!(folder.join(name).exists(), stays, "{name}");
        }
    }
}
