//! A raw image or a block device of the host, or the null device as a drive of no size.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Error, Result};

use super::storage::{Completion, Engine, Operation, Place, Storage, Tag};
use crate::virtio::buffers::Buffers;

const NULL_DEVICE: u64 = libc::makedev(1, 3);
/// On a slow disk, the guest gets its answers after this and not after the whole queue.
const LONGEST_BATCH: Duration = Duration::from_millis(20);

/// `field` is the setting that asks for `read_only`.
pub(crate) fn open_image(path: &Path, read_only: bool, field: &str) -> Result<File> {
    // Without O_NONBLOCK a FIFO would hang the open.
    let file = File::options()
        .read(true)
        .write(!read_only)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path);
    file.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem if !read_only => {
            Error::from(error).help(format!("make it writable, or set {field}"))
        }
        _ => error.into(),
    })
}

pub(super) fn open(path: &Path, read_only: bool) -> Result<Storage> {
    let open = || {
        let mut file = open_image(path, read_only, "is_read_only")?;
        let status = file.metadata()?;
        let kind = status.file_type();
        let is_null = kind.is_char_device() && status.rdev() == NULL_DEVICE;
        if !kind.is_file() && !kind.is_block_device() && !is_null {
            return Err(Error::new("it is neither a file nor a block device"));
        }
        let (size, file) = (file.seek(io::SeekFrom::End(0))?, Arc::new(file));
        Ok(Storage {
            size,
            is_read_only: read_only,
            can_discard: false,
            lease: None,
            place: if is_null {
                Place::Nowhere
            } else {
                Place::File(file.clone())
            },
            new_engine: Arc::new(move || {
                Box::new(FileEngine {
                    file: file.clone(),
                    is_null,
                    queue: VecDeque::new(),
                    has_lost_writes: false,
                })
            }),
        })
    };
    open().help("give the path of a raw disk image")
}

/// It does one operation after another, with blocking calls.
struct FileEngine {
    file: Arc<File>,
    is_null: bool,
    queue: VecDeque<(Tag, Operation)>,
    /// Linux reports lost writes to one sync only, and the next would claim success.
    has_lost_writes: bool,
}

impl FileEngine {
    fn execute(&mut self, operation: Operation) -> io::Result<()> {
        let file = self.file.as_fd();
        match operation {
            Operation::Read { offset, buffers } => {
                transfer_all(offset, buffers.borrow(), |rest, at| {
                    rest.read_from(file, Some(at))
                })
            }
            Operation::Write { offset, buffers } => {
                transfer_all(offset, buffers.borrow(), |rest, at| {
                    rest.write_to(file, Some(at))
                })
            }
            Operation::Flush if self.is_null => Ok(()),
            Operation::Flush if self.has_lost_writes => {
                Err(io::Error::other("an earlier flush failed"))
            }
            Operation::Flush => {
                (self.file.sync_data()).inspect_err(|_| self.has_lost_writes = true)
            }
            Operation::Discard { .. } => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

fn transfer_all(
    mut offset: u64,
    mut buffers: Buffers,
    transfer: impl Fn(&mut Buffers, u64) -> io::Result<usize>,
) -> io::Result<()> {
    while !buffers.is_empty() {
        match transfer(&mut buffers, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => offset += length as u64,
        }
    }
    Ok(())
}

impl Engine for FileEngine {
    fn submit(&mut self, tag: Tag, operation: Operation) {
        self.queue.push_back((tag, operation));
    }

    fn complete(&mut self, completions: &mut Vec<Completion>) {
        let began = Instant::now();
        while let Some((tag, operation)) = self.queue.pop_front() {
            completions.push((tag, self.execute(operation)));
            if !self.queue.is_empty() && began.elapsed() >= LONGEST_BATCH {
                break;
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        (!self.queue.is_empty()).then(Instant::now)
    }
}
