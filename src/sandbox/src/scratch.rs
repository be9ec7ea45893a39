//! The sparse disk that takes the changes to a guest's root.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use jumpjack_base::{MemorySize, TempFolder};
use jumpjack_error::{Context, Error, Result};
use jumpjack_image::cache;
use jumpjack_image::scratch::{SIZES_MIB, format};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

const MAKE_ROOM: &str =
    "point XDG_CACHE_HOME at a folder that has room, or give a smaller --scratch";
const DEFAULT_MIB: u32 = 16 << 10;
/// tmpfs and ramfs are memory, and 9p cannot open a file that has no name.
const UNFIT_FILE_SYSTEMS: [i64; 3] = [libc::TMPFS_MAGIC, 0x8584_58f6, 0x0102_1997];

/// A size that a scratch disk can have.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ScratchSize(u32);

impl ScratchSize {
    /// The nearest to `mib`.
    pub fn nearest(mib: u32) -> Self {
        Self(mib.clamp(*SIZES_MIB.start(), *SIZES_MIB.end()))
    }

    /// In mebibytes.
    pub fn mib(self) -> u32 {
        self.0
    }
}

impl FromStr for ScratchSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            MemorySize { mib } if SIZES_MIB.contains(&mib) => Ok(Self(mib)),
            _ => Err("give a size from 16M to 1T".into()),
        }
    }
}

/// A file with no name, so that it goes with the last process that has it open, however that ends.
pub struct Scratch(File);

impl Scratch {
    /// By default it is no larger than the room on the host, so that the guest is told when that is full.
    pub fn new(size: Option<ScratchSize>) -> Result<Self> {
        let (asked, least) = (size.map(|it| it.0), *SIZES_MIB.start());
        let largest = largest_file(asked.unwrap_or(least))?;
        let make = || {
            let file = (folders_on_disks().find_map(|it| tempfile::tempfile_in(it).ok()))
                .map_or_else(|| tempfile::tempfile_in(TempFolder::default_parent()), Ok)?;
            let mib =
                asked.unwrap_or_else(|| room_beside(&file).min(largest).clamp(least, DEFAULT_MIB));
            format(&file, mib).map(|()| Self(file))
        };
        (make().context(|| "cannot make the scratch disk")).help(MAKE_ROOM)
    }

    /// By which another process of this user's can open it.
    pub fn path(&self) -> Result<PathBuf> {
        let own = fs::read_link("/proc/self").context(|| "cannot read /proc/self")?;
        Ok(Path::new("/proc")
            .join(own)
            .join(format!("fd/{}", self.0.as_raw_fd())))
    }
}

/// A folder for scratch disks that have names, as those need that are mounted into a jail.
pub struct ScratchFolder(TempFolder);

impl ScratchFolder {
    /// On a disk, if there is one to write to.
    pub fn new() -> Result<Self> {
        let make = |parent: &Path| TempFolder::under(parent, "scratch-");
        let folder = folders_on_disks().find_map(|it| make(&it).ok());
        (folder.map_or_else(|| make(&TempFolder::default_parent()), Ok))
            .map(Self)
            .help(MAKE_ROOM)
    }

    /// A disk with room for files of that size. Drop its name once the monitor has it open.
    pub fn make(&self, ScratchSize(room): ScratchSize) -> Result<TempPath> {
        // A sixteenth of the disk is its table of inodes, which grows in steps of 8 MiB.
        let mib = (room + room / 15 + 10).min(*SIZES_MIB.end());
        largest_file(mib)?;
        let make = || {
            self.0.restore()?;
            let file = NamedTempFile::new_in(self.0.path())?;
            format(file.as_file(), mib)?;
            Ok::<_, Error>(file.into_temp_path())
        };
        (make().context(|| "cannot make the scratch disk")).help(MAKE_ROOM)
    }
}

/// In MiB, and at least `needed`. Growing a file past it would end the process.
fn largest_file(needed: u32) -> Result<u32> {
    let largest = getrlimit(Resource::Fsize).current.map_or(u32::MAX, to_mib);
    if largest < needed {
        let cause = format!(
            "the scratch disk cannot be made: this process's files may have only {largest} MiB"
        );
        return Err(Error::new(cause).help("raise `ulimit -f`, or give a smaller --scratch"));
    }
    Ok(largest)
}

fn folders_on_disks() -> impl Iterator<Item = PathBuf> {
    let is_fit = |folder: &PathBuf| {
        rustix::fs::statfs(folder).is_ok_and(|it| !UNFIT_FILE_SYSTEMS.contains(&it.f_type))
    };
    let folders = cache::folder().into_iter().chain(["/var/tmp".into()]);
    folders.filter(is_fit)
}

/// In MiB.
fn room_beside(file: &File) -> u32 {
    rustix::fs::fstatvfs(file).map_or(u32::MAX, |it| {
        to_mib(it.f_bavail.saturating_mul(it.f_frsize))
    })
}

fn to_mib(bytes: u64) -> u32 {
    (bytes >> 20).try_into().unwrap_or(u32::MAX)
}
