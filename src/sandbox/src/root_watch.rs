//! Keeping writers from a root that is used where it lies, and noticing those that take no lock.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::FileLock;

use crate::drives;

/// A lock on a root image, and its state when that was taken.
pub struct RootWatch {
    file: File,
    version: [i64; 3],
    _lock: FileLock,
}

fn version(file: &File) -> Result<[i64; 3]> {
    let status = file.metadata()?;
    Ok([
        status.size().cast_signed(),
        status.mtime(),
        status.mtime_nsec(),
    ])
}

impl RootWatch {
    /// Takes the lock.
    pub fn begin(disk: &Path) -> Result<Self> {
        let begin = || {
            let file = File::open(disk)?;
            Ok::<_, Error>(Self {
                _lock: drives::lock(file.try_clone()?, true)?,
                version: version(&file)?,
                file,
            })
        };
        begin().context(|| format!("cannot use {disk:?} as the root"))
    }

    /// Fails if the image has been written to meanwhile.
    pub fn end(self) -> Result<()> {
        if version(&self.file)? == self.version {
            return Ok(());
        }
        Err(
            Error::new("the root was written to during the run, so its result may be wrong")
                .help("run it again; to change a root that is in use, rename a new file over it"),
        )
    }
}
