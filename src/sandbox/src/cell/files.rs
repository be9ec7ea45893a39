//! The files that monitors boot from. Each is held open, so that one which is lost can be made again.

use std::collections::HashMap;
use std::fs::{DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use jumpjack_base::lock;
use jumpjack_base::output::{PRIVATE, fill_atomically};
use jumpjack_error::{Context, Result};
use jumpjack_image::{cache, copy_sparsely};

#[derive(Default)]
pub struct HeldFiles(HashMap<PathBuf, Mutex<Held>>);

struct Held {
    file: File,
    /// Where a monitor finds it now. `None` if that must be a copy, which is not made yet.
    place: Option<PathBuf>,
    is_in_cache: bool,
    /// The name of its copy in the cells' folder.
    copy_name: String,
}

impl HeldFiles {
    /// A jail's user gets a copy of a file that not everyone may read.
    pub fn hold(&mut self, path: &Path, is_jailed: bool) -> Result<()> {
        let file = File::open(path).context(|| format!("cannot open {path:?}"))?;
        let is_readable = !is_jailed || file.metadata()?.permissions().mode() & 0o004 != 0;
        let cache = cache::folder().ok().and_then(|it| it.canonicalize().ok());
        let held = Held {
            file,
            place: is_readable.then(|| path.into()),
            is_in_cache: cache.is_some_and(|cache| path.starts_with(cache)),
            copy_name: format!("copy-{}", self.0.len()),
        };
        self.0.entry(path.into()).or_insert(held.into());
        Ok(())
    }

    /// Where a monitor finds the file `path`. If it is held, that may take a copy in `folder`.
    pub fn place_of(&self, path: &Path, folder: &Path) -> Result<PathBuf> {
        let Some(mut held) = self.0.get(path).map(lock) else {
            return Ok(path.into());
        };
        // On the emulated host, only opening a file shows that the real one has lost it.
        if let Some(place) = held.place.as_ref().filter(|it| File::open(it).is_ok()) {
            return Ok(place.clone());
        }
        // The cache is the better place, since the folder is often in memory, and small.
        let was_in_cache = held.is_in_cache && held.place.as_deref() == Some(path);
        if was_in_cache && copy(&held.file, path).is_ok() {
            return Ok(path.into());
        }
        let spare = folder.join(&held.copy_name);
        copy(&held.file, &spare)
            .context(|| format!("cannot copy {path:?}, which is lost or private"))
            .help("start the server again, or give it a --state-dir that has room")?;
        Ok(held.place.insert(spare).clone())
    }
}

/// Whole or not at all, and readable by a jail's user.
fn copy(file: &File, to: &Path) -> Result<()> {
    (DirBuilder::new().recursive(true).mode(0o700)).create(to.with_file_name(""))?;
    fill_atomically(to, PRIVATE, |copy| {
        copy_sparsely(file, copy)?;
        copy.set_permissions(Permissions::from_mode(0o444))
    })
}
