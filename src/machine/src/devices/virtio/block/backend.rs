//! Where a drive's bytes are.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use jumpjack_error::{Context, Error, Result};

use crate::Buffers;

const NULL_DEVICE: u64 = libc::makedev(1, 3);

/// The storage behind a drive. The device has checked that each transfer lies inside it.
pub trait BlockBackend: Send + Sync {
    /// Its size in bytes.
    fn size(&self) -> u64;

    /// Whether writes are refused.
    fn is_read_only(&self) -> bool;

    /// Fills all of `buffers` from `position` on.
    fn read(&self, position: u64, buffers: &mut Buffers) -> io::Result<()>;

    /// Stores all of `buffers` from `position` on.
    fn write(&self, position: u64, buffers: &mut Buffers) -> io::Result<()>;

    /// Returns once every finished write would survive a loss of power.
    fn flush(&self) -> io::Result<()>;

    /// The file of the host that holds its bytes, for the machine to lock.
    fn file(&self) -> Option<Arc<File>> {
        None
    }
}

/// A raw image file or a block device of the host, or the null device as a drive of no size.
#[derive(Debug)]
pub struct FileBackend {
    file: Arc<File>,
    is_null: bool,
    size: u64,
    read_only: bool,
    /// Linux reports lost writes to one sync only, and the next would claim success.
    has_lost_writes: AtomicBool,
}

impl FileBackend {
    /// Opens `path`, for writing too unless `read_only`.
    pub fn open(path: &Path, read_only: bool) -> Result<Self> {
        let open = || {
            // Without O_NONBLOCK a FIFO would hang the open; it changes nothing for storage.
            let file = File::options()
                .read(true)
                .write(!read_only)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(path);
            let mut file = file.or_else(|error| match error.kind() {
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem
                    if !read_only =>
                {
                    Err(error).help("make it writable, or set is_read_only")
                }
                _ => Err(error.into()),
            })?;
            let status = file.metadata()?;
            let kind = status.file_type();
            let is_null = kind.is_char_device() && status.rdev() == NULL_DEVICE;
            if !kind.is_file() && !kind.is_block_device() && !is_null {
                return Err(Error::new("it is neither a file nor a block device"));
            }
            Ok(Self {
                size: file.seek(io::SeekFrom::End(0))?,
                file: file.into(),
                is_null,
                read_only,
                has_lost_writes: AtomicBool::new(false),
            })
        };
        open()
            .context(|| format!("cannot use \"{}\"", path.display()))
            .help("give the path of a raw disk image")
    }
}

fn until_empty(
    mut position: u64,
    buffers: &mut Buffers,
    transfer: impl Fn(&mut Buffers, u64) -> io::Result<usize>,
) -> io::Result<()> {
    while !buffers.is_empty() {
        match transfer(buffers, position)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => position += length as u64,
        }
    }
    Ok(())
}

impl BlockBackend for FileBackend {
    fn size(&self) -> u64 {
        self.size
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn read(&self, position: u64, buffers: &mut Buffers) -> io::Result<()> {
        until_empty(position, buffers, |buffers, at| {
            buffers.read_from(self.file.as_fd(), Some(at))
        })
    }

    fn write(&self, position: u64, buffers: &mut Buffers) -> io::Result<()> {
        until_empty(position, buffers, |buffers, at| {
            buffers.write_to(self.file.as_fd(), Some(at))
        })
    }

    fn flush(&self) -> io::Result<()> {
        if self.is_null {
            return Ok(());
        }
        if self.has_lost_writes.load(Ordering::SeqCst) {
            return Err(io::Error::other("an earlier flush failed"));
        }
        self.file
            .sync_data()
            .inspect_err(|_| self.has_lost_writes.store(true, Ordering::SeqCst))
    }

    fn file(&self) -> Option<Arc<File>> {
        (!self.is_null).then(|| self.file.clone())
    }
}
