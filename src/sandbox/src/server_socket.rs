//! The Unix socket of one of our NBD servers.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use jumpjack_base::with_short_path;
use jumpjack_error::{Context, Error, ErrorKind, Result};

/// Its name is removed when this is dropped.
pub(crate) struct ServerSocket {
    pub path: PathBuf,
    /// Since another may take its name.
    inode: u64,
}

impl ServerSocket {
    /// It replaces a socket that nobody listens on, and nothing else.
    pub fn listen(path: &Path, mode: u32) -> Result<(Self, UnixListener)> {
        let listen = || {
            if let Ok(status) = path.symlink_metadata() {
                let answer = with_short_path(path, UnixStream::connect).map_err(|it| it.kind());
                if !status.file_type().is_socket()
                    || answer.err() != Some(io::ErrorKind::ConnectionRefused)
                {
                    return Err(Error::new("another server or a file has that name")
                        .with_kind(ErrorKind::Busy)
                        .help("choose another path"));
                }
                fs::remove_file(path)?;
            }
            let listener = with_short_path(path, UnixListener::bind)
                .help("choose a path in a local folder that you can write to")?;
            fs::set_permissions(path, Permissions::from_mode(mode))?;
            let (path, inode) = (path.into(), path.metadata()?.ino());
            Ok((Self { path, inode }, listener))
        };
        listen().context(|| format!("cannot listen on {path:?}"))
    }

    pub fn is_reachable(&self) -> bool {
        self.path.metadata().is_ok_and(|it| it.ino() == self.inode)
    }
}

impl Drop for ServerSocket {
    fn drop(&mut self) {
        if self.is_reachable() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
