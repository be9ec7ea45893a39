//! One writer or many readers of a file, by the locks that QEMU takes on its images.
//!
//! Each user holds shared locks on a few bytes, which say what it does and what it forbids, and then
//! looks for those of others. They belong to the open file, so a descriptor for reading can take any.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, c_int};

use crate::check_call;

const READS: i64 = 100;
const WRITES: i64 = 101;
const FORBIDS_WRITES: i64 = 201;

/// What is done with a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Others may read it too.
    Read,
    /// Nobody else may use it.
    Write,
}

/// Tells one file from another, whatever their names.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct FileId(u64, u64);

impl FileId {
    pub fn of(status: &Metadata) -> Self {
        Self(status.dev(), status.ino())
    }

    pub fn of_open(file: &File) -> Option<Self> {
        file.metadata().ok().as_ref().map(Self::of)
    }
}

/// Holds a file until it is dropped.
pub struct FileLock {
    file: Arc<File>,
    on_drop: Option<Access>,
}

impl FileLock {
    /// Fails with the access of whoever is in the way.
    pub fn take(file: Arc<File>, access: Access) -> Result<Self, Access> {
        let on_drop = None;
        Self { file, on_drop }.raise(access)
    }

    /// For a file that the caller holds already, through another descriptor.
    pub(crate) fn take_again(file: Arc<File>, access: Access) -> Self {
        // Only a file system without locks refuses this, and that was said at the first.
        let _ = hold(&file, Some(access));
        let on_drop = None;
        Self { file, on_drop }
    }

    /// Makes a reader the writer, until the result is dropped.
    pub(crate) fn upgrade(&self) -> Result<Self, Access> {
        let (file, on_drop) = (self.file.clone(), Some(Access::Read));
        Self { file, on_drop }.raise(Access::Write)
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    fn raise(self, access: Access) -> Result<Self, Access> {
        // The first look spares others a claim that is bound to fail. The second settles a race.
        let attempt = || match rival(&self.file, access)? {
            None => hold(&self.file, Some(access)).and_then(|()| rival(&self.file, access)),
            found => Ok(found),
        };
        match attempt() {
            Ok(None) => Ok(self),
            Ok(Some(other)) => Err(other),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(Access::Write),
            Err(error) => {
                log::warn!("a file cannot be locked, so nothing keeps other writers away: {error}");
                Ok(self)
            }
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        let _ = hold(&self.file, self.on_drop);
    }
}

fn hold(file: &File, access: Option<Access>) -> io::Result<()> {
    for (byte, is_held) in [
        (READS, access.is_some()),
        (WRITES, access == Some(Access::Write)),
        (FORBIDS_WRITES, access.is_some()),
    ] {
        let kind = if is_held { F_RDLCK } else { F_UNLCK };
        on_byte(file, F_OFD_SETLK, kind, byte)?;
    }
    Ok(())
}

fn rival(file: &File, access: Access) -> io::Result<Option<Access>> {
    let is_held = |byte| on_byte(file, F_OFD_GETLK, F_WRLCK, byte).map(|kind| kind != F_UNLCK);
    if is_held(WRITES)? {
        return Ok(Some(Access::Write));
    }
    Ok((access == Access::Write && is_held(FORBIDS_WRITES)?).then_some(Access::Read))
}

/// Returns the kind of lock that Linux answers with.
fn on_byte(file: &File, command: c_int, kind: c_int, byte: i64) -> io::Result<c_int> {
    let mut lock = libc::flock {
        l_type: kind.try_into().expect("it is small"),
        l_whence: 0,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take this structure, and touch nothing else.
    check_call(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) })?;
    Ok(lock.l_type.into())
}

/// Whether `file`, which is open for reading, is open or mapped elsewhere, but nowhere for writing.
/// That finds programs which take no lock. Linux tells only the file's owner and root.
pub(crate) fn has_only_readers(file: &File) -> bool {
    try_lease(file, F_WRLCK).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        && try_lease(file, F_RDLCK).is_ok()
}

/// False only if Linux tells that `file` is nowhere open or mapped for writing. Where it does not tell,
/// a file that nobody has the right to write will do.
pub(crate) fn may_have_writers(file: &File) -> bool {
    try_lease(file, F_RDLCK).is_err_and(|error| {
        error.kind() == io::ErrorKind::WouldBlock
            || !file.metadata().is_ok_and(|it| it.permissions().readonly())
    })
}

fn try_lease(file: &File, kind: c_int) -> io::Result<()> {
    const F_SETSIG: c_int = linux_raw_sys::general::F_SETSIG.cast_signed();
    let control = |command, value: c_int| {
        // SAFETY: these commands take a number, and no pointer.
        check_call(unsafe { libc::fcntl(file.as_raw_fd(), command, value) }).map(drop)
    };
    // Whoever opens the file during the lease sends a signal, and the usual one is fatal.
    control(F_SETSIG, libc::SIGURG)?;
    control(libc::F_SETLEASE, kind)?;
    control(libc::F_SETLEASE, F_UNLCK)
}

#[cfg(test)]
mod tests {
    use super::Access::{Read, Write};
    use super::*;

    #[test]
    fn a_file_has_one_writer_or_many_readers() {
        let path = tempfile::NamedTempFile::new().unwrap();
        let take = |access| FileLock::take(File::open(&path).unwrap().into(), access);
        let (first, second) = (take(Read).unwrap(), take(Read).unwrap());
        assert_eq!([take(Write).err(), first.upgrade().err()], [Some(Read); 2]);
        drop(second);
        let writer = first.upgrade().unwrap();
        assert_eq!([take(Read).err(), take(Write).err()], [Some(Write); 2]);
        drop(writer);
        assert_eq!([take(Read).err(), take(Write).err()], [None, Some(Read)]);
        drop(first);
        assert!(take(Write).is_ok());
    }
}
