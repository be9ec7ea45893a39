//! One member's copy: a sparse file in a data folder. Nothing about it is trusted, not even that it is a file.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, getrlimit};

use crate::cipher::Signer;
use crate::format::{Geometry, HEADERS, Header, PAGE, Page};
use crate::key::Key;
use crate::medium::Medium;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    /// Also makes the folder and the file, if they are missing.
    Create,
}

pub struct Copy {
    pub path: PathBuf,
    pub geometry: Geometry,
    medium: Medium,
    signer: Signer,
}

impl Copy {
    pub fn path_in(folder: &Path, key: &Key) -> PathBuf {
        folder.join(key.id() + ".pages")
    }

    pub fn open(folder: &Path, key: &Key, access: Access) -> Result<Self> {
        let (path, geometry) = (Self::path_in(folder, key), key.geometry());
        let file = open_file(&path, geometry.slots() * PAGE as u64, access);
        let medium = Medium(file.context(|| format!("cannot use {path:?}"))?);
        let signer = Signer::new(key, "header");
        Ok(Self {
            path,
            geometry,
            medium,
            signer,
        })
    }

    /// Keeps other members away, until it is unlocked or dropped.
    pub fn lock(&self) -> Result<()> {
        self.medium.0.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => {
                Error::from(error).context(format!("cannot lock {:?}", self.path))
            }
            TryLockError::WouldBlock => {
                Error::new(format!("another member is using {:?}", self.path))
                    .with_kind(ErrorKind::Busy)
                    .help("stop it, or give each member a data folder of its own")
            }
        })
    }

    pub fn unlock(&self) {
        // At worst, the lock lasts until the file is closed.
        let _ = self.medium.0.unlock();
    }

    /// False once the file has been deleted, or another has taken its name.
    pub fn is_in_place(&self) -> bool {
        let identity =
            |status: io::Result<fs::Metadata>| status.ok().map(|it| (it.dev(), it.ino()));
        identity(self.path.symlink_metadata()) == identity(self.medium.0.metadata())
    }

    /// The authentic ones, the newest first.
    pub fn headers(&self) -> Vec<Header> {
        let mut bytes = [0; 2 * PAGE];
        self.medium.read(&mut bytes, 0);
        let mut all: Vec<Header> =
            (bytes.chunks(PAGE).filter_map(|it| self.signer.verify(it))).collect();
        all.sort_by_key(|it| Reverse(it.root.stamp()));
        all
    }

    /// It leaves that of the flush before.
    pub fn write_header(&self, header: &Header) -> Result<()> {
        let mut bytes = self.signer.sign(header);
        bytes.resize(PAGE, 0);
        (self.write_slots(header.root.flush % HEADERS, &bytes)).map_err(|it| it.1)
    }

    /// The stretches of `pages` that lie side by side, each with its first slot. Empty pages lie nowhere.
    pub fn runs(&self, pages: &[Page]) -> Vec<(u64, Range<usize>)> {
        let mut runs: Vec<(u64, Range<usize>)> = Vec::new();
        for (at, page) in pages.iter().enumerate().filter(|it| !it.1.entry.is_empty()) {
            let slot = self.geometry.slot(page);
            match runs.last_mut() {
                Some((first, run)) if run.end == at && *first + run.len() as u64 == slot => {
                    run.end += 1
                }
                _ => runs.push((slot, at..at + 1)),
            }
        }
        runs
    }

    /// Whatever is in their slots.
    pub fn read(&self, pages: &[Page], sealed: &mut [u8]) {
        for (slot, run) in self.runs(pages) {
            self.medium
                .read(&mut sealed[bytes_of(run)], slot * PAGE as u64);
        }
    }

    /// A failure comes with the number of pages that were written before it.
    pub fn write_slots(&self, slot: u64, sealed: &[u8]) -> Result<(), (usize, Error)> {
        (self.medium.write(sealed, slot * PAGE as u64))
            .map_err(|(done, error)| (done / PAGE, self.failure(error)))
    }

    pub fn sync(&self) -> Result<()> {
        self.medium.sync().map_err(|error| self.failure(error))
    }

    fn failure(&self, error: io::Error) -> Error {
        (Error::from(error).context(format!("cannot write to {:?}", self.path)))
            .help("check its disk, and make room there")
    }
}

pub fn bytes_of(pages: Range<usize>) -> Range<usize> {
    pages.start * PAGE..pages.end * PAGE
}

/// A link of either kind could lead our writes into any file of the user's.
fn open_file(path: &Path, size: u64, access: Access) -> Result<File> {
    let folder = path.parent().expect("it is in one");
    let flags = match access {
        Access::Read => OFlags::RDONLY,
        Access::Write => OFlags::RDWR,
        Access::Create => fs::create_dir_all(folder).map(|()| OFlags::RDWR | OFlags::CREATE)?,
    };
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let not_plain = || {
        (Error::new("it is a link, or no regular file").with_kind(ErrorKind::Invalid))
            .help("put a plain copy in its place")
    };
    let file = match rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR) {
        Err(rustix::io::Errno::LOOP) => return Err(not_plain()),
        opened => File::from(opened.map_err(io::Error::from)?),
    };
    let status = file.metadata()?;
    if !status.is_file() || status.nlink() > 1 && access != Access::Read {
        return Err(not_plain());
    }
    // A write past the limit would end the process.
    if access != Access::Read
        && getrlimit(Resource::Fsize)
            .current
            .is_some_and(|it| it < size)
    {
        return Err(
            Error::new("it is larger than this process's files may be").help("raise `ulimit -f`")
        );
    }
    if access != Access::Read && status.len() < size {
        (file.set_len(size))
            .help("use a file system with sparse files of twice the volume's size")?;
        file.sync_all()?;
        for folder in folder.ancestors().take(2) {
            // A folder that cannot be opened was not made here.
            File::open(folder).map_or(Ok(()), |it| it.sync_all())?;
        }
    }
    Ok(file)
}
