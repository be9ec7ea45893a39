//! RAM that a vhost-user back end can map too.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use jumpjack_base::PhysRange;
use jumpjack_error::{Context, Error, Result};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Resource, getrlimit};

use super::Memory;
use crate::{HugePages, sparse};

/// A file in memory for all of the regions, laid out as a snapshot's is.
pub(super) fn create(size: u64, pages: HugePages) -> Result<File> {
    // Growing it past the limit would end the process.
    if getrlimit(Resource::Fsize)
        .current
        .is_some_and(|limit| limit < size)
    {
        return Err(Error::new(format!(
            "a vhost-user back end needs the guest's {} MiB in a file, and this process's files may not be so large",
            size >> 20
        ))
        .help("raise its fsize limit"));
    }
    let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    flags.set(
        MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB,
        pages == HugePages::Reserved,
    );
    let create = || {
        let file = File::from(memfd_create("guest_mem", flags)?);
        file.set_len(size)?;
        // A back end that cut the file short would crash the monitor.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        io::Result::Ok(file)
    };
    create().context(|| "cannot make memory to share with a vhost-user back end")
}

impl Memory {
    /// The file that holds the RAM, and each region with its offset there.
    pub fn for_sharing(&self) -> Option<(&File, Vec<(PhysRange, usize)>)> {
        let regions = self.regions.iter().map(|it| (it.guest.clone(), it.offset));
        Some((self.shared.as_ref()?, regions.collect()))
    }

    /// Reads a memory file in. A back end could not see the pages of a private mapping.
    pub(super) fn fill_from(&self, file: &File) -> io::Result<()> {
        const PIECE: usize = 256 << 10;
        let mut bytes = vec![0; PIECE];
        for Range { start, end } in sparse::data_ranges(file, self.size())? {
            for offset in (start..end).step_by(PIECE) {
                let bytes = &mut bytes[..PIECE.min(end - offset)];
                file.read_exact_at(bytes, offset as u64)?;
                if bytes.iter().any(|&byte| byte != 0) {
                    self.copy_in(offset, bytes);
                }
            }
        }
        Ok(())
    }
}
