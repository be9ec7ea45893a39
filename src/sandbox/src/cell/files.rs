//! The files that monitors boot from. Each is held open, so that one which is lost can be made again.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use jumpjack_base::lock;
use jumpjack_base::output::{PRIVATE, fill_atomically};
use jumpjack_error::{Context, Result};
use jumpjack_image::{cache, copy_sparsely};

#[derive(Default)]
pub struct HeldFiles {
    by_path: Mutex<HashMap<PathBuf, Weak<Mutex<Held>>>>,
    copies: AtomicU64,
}

/// The file is let go with the last of these.
pub struct HeldFile {
    _held: Arc<Mutex<Held>>,
}

struct Held {
    file: File,
    /// Whether a monitor can be given the file's own path.
    is_readable: bool,
    is_in_cache: bool,
    /// In the cells' folder. It takes the file's place for good.
    copy: Option<PathBuf>,
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = self.copy.take().map(fs::remove_file);
    }
}

impl HeldFiles {
    /// A jail's user gets a copy of a file that not everyone may read.
    pub fn hold(&self, path: &Path, is_jailed: bool) -> Result<HeldFile> {
        let mut all = lock(&self.by_path);
        if let Some(_held) = all.get(path).and_then(Weak::upgrade) {
            return Ok(HeldFile { _held });
        }
        let file = File::open(path).context(|| format!("cannot open {path:?}"))?;
        let cache = cache::folder().ok().and_then(|it| it.canonicalize().ok());
        let _held = Arc::new(Mutex::new(Held {
            is_readable: !is_jailed || file.metadata()?.permissions().mode() & 0o004 != 0,
            is_in_cache: cache.is_some_and(|cache| path.starts_with(cache)),
            file,
            copy: None,
        }));
        all.retain(|_, it| it.strong_count() > 0);
        all.insert(path.into(), Arc::downgrade(&_held));
        Ok(HeldFile { _held })
    }

    /// Where a monitor finds the file `path`. If it is held, that may take a copy in `folder`.
    pub fn place_of(&self, path: &Path, folder: &Path) -> Result<PathBuf> {
        let Some(held) = lock(&self.by_path).get(path).and_then(Weak::upgrade) else {
            return Ok(path.into());
        };
        let mut held = lock(&held);
        // On the emulated host, only opening a file shows that the real one has lost it.
        let is_there = |it: &Path| File::open(it).is_ok();
        // The cache is the better place, since the folder is often in memory, and small.
        let is_put_back = || held.is_in_cache && copy(&held.file, path).is_ok();
        match &held.copy {
            Some(copy) if is_there(copy) => return Ok(copy.clone()),
            None if held.is_readable && (is_there(path) || is_put_back()) => return Ok(path.into()),
            _ => {}
        }
        let spare = folder.join(format!("copy-{}", self.copies.fetch_add(1, Relaxed)));
        copy(&held.file, &spare)
            .context(|| format!("cannot copy {path:?}, which is lost or private"))
            .help("start the server again, or give it a --state-dir that has room")?;
        Ok(held.copy.insert(spare).clone())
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
