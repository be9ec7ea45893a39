//! Unix sockets whose paths are longer than a socket's address can hold.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

const MAX_PATH: usize = 107;

/// Calls `open` with `path`, or with a shorter way to it.
pub fn with_short_path<T>(path: &Path, open: fn(PathBuf) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path.as_os_str().len() > MAX_PATH => {
            let folder = File::open(folder)?;
            open(Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
        }
        _ => open(path.into()),
    }
}
