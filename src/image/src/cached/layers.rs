//! Downloading layers into the cache, where all images share them.
//!
//! A layer is a file named after its digest. Until it is whole and checked, its name ends in `.part`,
//! and the process that downloads it has it locked.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_registry::Repository;

use crate::blobs::Digest;
use crate::cache;

/// How often to look at a download that another process has.
const POLL: Duration = Duration::from_millis(50);
const MAKE_ROOM: &str = "make room there, or point XDG_CACHE_HOME at a larger disk";

pub struct Layers<'a> {
    folder: PathBuf,
    repository: &'a Repository,
    /// The files, whole or partial, that this pull has written to.
    written: Vec<PathBuf>,
}

impl<'a> Layers<'a> {
    pub fn of(repository: &'a Repository) -> Result<Self> {
        Ok(Self {
            folder: cache::LAYERS.make_private_folder()?,
            repository,
            written: Vec::new(),
        })
    }

    /// Gives the layer's file, checked and held. `reached` is told how many of its bytes are there.
    pub fn get(&mut self, digest: &Digest, size: u64, reached: impl Fn(u64)) -> Result<File> {
        let path = self.folder.join(digest.to_string().replace(':', "-"));
        let partial = path.with_added_extension("part");
        // A blocking lock could deadlock: its holder keeps the layer, and may want one of ours next.
        let mut file = loop {
            if let Some(whole) = intact(&path, digest) {
                return Ok(whole);
            }
            match claim(&partial).context(|| format!("cannot write {partial:?}"))? {
                Some(file) => break file,
                None => reached(partial.metadata().map_or(0, |it| it.len())),
            }
            std::thread::sleep(POLL);
        };
        // Another process may have finished it just before the claim.
        if let Some(whole) = intact(&path, digest) {
            fs::remove_file(&partial)?;
            return Ok(whole);
        }
        self.written.extend([partial.clone(), path.clone()]);
        let result =
            (self.download(&file, digest, size, reached)).and_then(|()| digest.verify(&mut file));
        if let Err(error) = result {
            if !may_pass(&error) || file.metadata()?.len() == 0 {
                fs::remove_file(&partial)?;
            }
            return Err(error);
        }
        fs::rename(&partial, &path)?;
        file.lock_shared()?;
        Ok(file)
    }

    fn download(
        &self,
        file: &File,
        digest: &Digest,
        size: u64,
        reached: impl Fn(u64),
    ) -> Result<()> {
        let there = file.metadata()?.len();
        if there >= size {
            return Ok(file.set_len(size)?);
        }
        reached(there);
        (self.repository).blob(&digest.to_string(), there..size, |offset, piece| {
            reached(offset + piece.len() as u64);
            (file.write_all_at(piece, offset))
                .context(|| format!("cannot write to {:?}", self.folder))
                .help(MAKE_ROOM)
        })
    }

    /// After a failure, keeps only what another try could use. Drop the layers' files first.
    pub fn tidy_after(self, failure: &Error) {
        for path in self.written.iter().filter(|_| !may_pass(failure)) {
            // What another pull holds stays, and the failure is what the user must hear of.
            let _ = cache::remove(path);
        }
    }
}

/// Whether the fault lies with the network, the login or the host, and not with the image.
fn may_pass(failure: &Error) -> bool {
    use ErrorKind::{Busy, Exhausted, PermissionDenied, TimedOut, Unavailable};
    [Busy, Exhausted, PermissionDenied, TimedOut, Unavailable].contains(&failure.kind())
}

/// A layer that was damaged in the cache counts as missing, and the download replaces it.
fn intact(path: &Path, digest: &Digest) -> Option<File> {
    let mut file = cache::hold(path).ok()?;
    digest.verify(&mut file).ok().map(|()| file)
}

/// Opens and locks a partial download, unless another process has it.
fn claim(path: &Path) -> io::Result<Option<File>> {
    let mut options = File::options();
    let file = (options.read(true).write(true).create(true)).open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        result => result?,
    }
    // Its last holder may have renamed or removed it.
    let ours = file.metadata()?.ino();
    Ok((path.metadata().is_ok_and(|it| it.ino() == ours)).then_some(file))
}
