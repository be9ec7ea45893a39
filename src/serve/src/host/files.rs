//! The files that monitors boot from. Each is held open, so that one which is lost can be made again.

use std::collections::HashMap;
use std::fs::{DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use jumpjack_error::{Context, Result};
use tempfile::NamedTempFile;

use crate::Plan;

#[derive(Default)]
pub struct Files(HashMap<PathBuf, Held>);

struct Held {
    /// The name of its copy in the state folder.
    name: String,
    /// With where a monitor finds it now, unless that must be a copy.
    file: Mutex<(File, Option<PathBuf>)>,
}

impl Files {
    /// A jail's user gets a copy of any that not everyone may read.
    pub fn open(plan: &Plan, is_jailed: bool) -> Result<Self> {
        let disks = plan.functions.iter().map(|function| &function.disk);
        let hold = |(number, path): (usize, &PathBuf)| {
            let file = File::open(path).context(|| format!("cannot open {path:?}"))?;
            let is_readable = !is_jailed || file.metadata()?.permissions().mode() & 0o004 != 0;
            let held = Held {
                name: format!("copy-{number}"),
                file: (file, is_readable.then(|| path.clone())).into(),
            };
            Ok((path.clone(), held))
        };
        let paths = disks.chain([&plan.kernel, &plan.initramfs]).enumerate();
        paths.map(hold).collect::<Result<_>>().map(Self)
    }

    /// Where the plan's file `path` is to be had. That may take a copy.
    pub fn place_of(&self, path: &Path, cache: &Path, state: &Path) -> Result<PathBuf> {
        let held = &self.0[path];
        let (file, place) = &mut *held.lock();
        // On the emulated host, only opening a file shows that the real one has lost it.
        if let Some(place) = place.as_ref().filter(|place| File::open(place).is_ok()) {
            return Ok(place.clone());
        }
        // The state folder is often in memory, and small.
        let is_cached = place.as_deref() == Some(path) && path.starts_with(cache);
        if is_cached && copy(file, path).is_ok() {
            return Ok(path.into());
        }
        let spare = state.join(&held.name);
        (copy(file, &spare).context(|| format!("cannot copy {path:?}, which is lost or private")))
            .help("start the server again, or give it a --state-dir that has room")?;
        Ok(place.insert(spare).clone())
    }
}

/// Whole or not at all, and readable by a jail's user.
fn copy(file: &File, to: &Path) -> io::Result<()> {
    let folder = to.with_file_name("");
    (DirBuilder::new().recursive(true).mode(0o700)).create(&folder)?;
    let copy = NamedTempFile::new_in(folder)?;
    jumpjack_image::copy_sparsely(file, copy.as_file())?;
    (copy
        .as_file()
        .set_permissions(Permissions::from_mode(0o444)))
    .and_then(|()| copy.as_file().sync_all())?;
    Ok(copy.persist(to).map(drop)?)
}

impl Held {
    fn lock(&self) -> MutexGuard<'_, (File, Option<PathBuf>)> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
