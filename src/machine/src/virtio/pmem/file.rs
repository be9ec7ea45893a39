//! The file behind a pmem device.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use jumpjack_error::{Context, Error, Result};

use crate::lock;
use crate::memory::{View, WINDOW_UNIT};
use crate::virtio::block::open_image;

/// A file or a block device of the host, which a guest can have as memory.
pub struct PmemFile {
    pub(crate) file: Arc<File>,
    pub(crate) is_read_only: bool,
    length: u64,
    /// Linux reports lost writes to one sync only, and the next would claim success.
    has_lost_writes: Mutex<bool>,
}

impl PmemFile {
    /// It is for writing too, unless `read_only`.
    pub fn open(path: &Path, read_only: bool) -> Result<Self> {
        let open = || {
            let mut file = open_image(path, read_only, "read_only")?;
            let kind = file.metadata()?.file_type();
            if !kind.is_file() && !kind.is_block_device() {
                return Err(Error::new("it is neither a file nor a block device"));
            }
            let length = file.seek(io::SeekFrom::End(0))?;
            if length == 0 {
                return Err(Error::new("it is empty"));
            }
            if !kind.is_file() && !read_only && !length.is_multiple_of(WINDOW_UNIT) {
                return Err(Error::new(
                    "its size is not a multiple of 2 MiB, so writes to its end would be lost",
                )
                .help("resize it, or set read_only"));
            }
            Ok(Self {
                file: Arc::new(file),
                is_read_only: read_only,
                length,
                has_lost_writes: Mutex::default(),
            })
        };
        (open().help("give the path of a raw image"))
            .context(|| format!("cannot use \"{}\"", path.display()))
    }

    /// What the guest sees.
    pub(super) fn size(&self) -> u64 {
        self.length.next_multiple_of(WINDOW_UNIT)
    }

    /// A file that the guest may write to first grows to that size, so that it keeps every write.
    pub(super) fn view(&self) -> Result<View<'_>> {
        let length = if self.is_read_only {
            self.length
        } else {
            self.size()
        };
        let now = (&*self.file).seek(io::SeekFrom::End(0))?;
        if now < self.length {
            return Err(
                Error::new("its file has shrunk since it was opened").help("put the device again")
            );
        }
        if now < length {
            (self.file.set_len(length))
                .context(|| "cannot extend its file to a multiple of 2 MiB")?;
        }
        Ok(View {
            file: &self.file,
            length,
            is_read_only: self.is_read_only,
        })
    }

    /// Returns once what the guest has stored is on the host's disk.
    pub(crate) fn sync(&self) -> io::Result<()> {
        let mut has_lost_writes = lock(&self.has_lost_writes);
        match (self.is_read_only, *has_lost_writes) {
            (true, _) => Ok(()),
            (_, true) => Err(io::Error::other("an earlier flush failed")),
            _ => self
                .file
                .sync_data()
                .inspect_err(|_| *has_lost_writes = true),
        }
    }
}
