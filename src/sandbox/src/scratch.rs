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

const DEFAULT_MIB: u32 = 16 << 10;
/// tmpfs and ramfs are memory, and 9p cannot open a file that has no name.
const UNFIT_FILE_SYSTEMS: [i64; 3] = [libc::TMPFS_MAGIC, 0x8584_58f6, 0x0102_1997];

/// A size that a scratch disk can have.
#[derive(Debug, Clone, Copy)]
pub struct ScratchSize(u32);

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
        // Growing a file past this limit would end the process.
        let largest = getrlimit(Resource::Fsize).current.map_or(u32::MAX, to_mib);
        if largest < asked.unwrap_or(least) {
            let cause = format!(
                "the scratch disk cannot be made: this process's files may have only {largest} MiB"
            );
            return Err(Error::new(cause).help("raise `ulimit -f`, or give a smaller --scratch"));
        }
        let make = || {
            let file = on_a_disk()
                .map_or_else(|| tempfile::tempfile_in(TempFolder::default_parent()), Ok)?;
            let mib =
                asked.unwrap_or_else(|| room_beside(&file).min(largest).clamp(least, DEFAULT_MIB));
            format(&file, mib).map(|()| Self(file))
        };
        (make().context(|| "cannot make the scratch disk"))
            .help("point XDG_CACHE_HOME at a folder that has room, or give a smaller --scratch")
    }

    /// By which another process of this user's can open it.
    pub fn path(&self) -> Result<PathBuf> {
        let own = fs::read_link("/proc/self").context(|| "cannot read /proc/self")?;
        Ok(Path::new("/proc")
            .join(own)
            .join(format!("fd/{}", self.0.as_raw_fd())))
    }
}

fn on_a_disk() -> Option<File> {
    let is_fit = |folder: &PathBuf| {
        rustix::fs::statfs(folder).is_ok_and(|it| !UNFIT_FILE_SYSTEMS.contains(&it.f_type))
    };
    let folders = cache::folder().into_iter().chain(["/var/tmp".into()]);
    folders
        .filter(is_fit)
        .find_map(|folder| tempfile::tempfile_in(folder).ok())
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
