//! Private temporary folders that go away however the launcher ends.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use jumpjack_error::{Context, Result};
use tempfile::TempDir;

/// Of the name of each.
pub const PREFIX: &str = "jumpjack-";

/// A folder that only its owner can enter, removed on drop or when the launcher is killed.
pub struct Scratch {
    folder: TempDir,
    janitor: Child,
}

impl Scratch {
    /// A new folder among the temporary files.
    pub fn new() -> Result<Self> {
        Self::under(&temporary_folder()).help("point TMPDIR at a folder that you can write to")
    }

    /// A new folder in `parent`, from where files can be renamed into place.
    pub fn under(parent: &Path) -> Result<Self> {
        let make = || {
            tempfile::Builder::new()
                .prefix(PREFIX)
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(parent.canonicalize()?)
        };
        let folder = make().context(|| format!("cannot make a folder in {parent:?}"))?;
        // Its `read` returns when the pipe closes, which not even SIGKILL can prevent. A group of
        // its own keeps it clear of the signal that ends us.
        let janitor = Command::new("/bin/sh")
            .args([
                "-c",
                r#"read -r _; command -p rm -rf -- "$1""#,
                "jumpjack-janitor",
            ])
            .arg(folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context(|| "cannot start /bin/sh")?;
        Ok(Self { folder, janitor })
    }

    /// The folder's absolute path, free of links.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Writes a file into the folder.
    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.path().join(name);
        std::fs::write(&path, bytes).context(|| format!("cannot write {path:?}"))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // `folder` removes itself next.
        let _ = self.janitor.kill();
        let _ = self.janitor.wait();
    }
}

/// `$TMPDIR`, else `/tmp`.
pub fn temporary_folder() -> PathBuf {
    let named = std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty());
    named.map_or_else(|| "/tmp".into(), PathBuf::from)
}

/// Listens on the socket `name` in `folder`.
pub fn listen_in(folder: &Path, name: &str) -> Result<UnixListener> {
    by_short_path(folder, name, UnixListener::bind)
        .context(|| format!("cannot make a socket in {folder:?}"))
        .help("point TMPDIR at a local folder")
}

/// Connects to the socket `name` in `folder`.
pub fn connect_in(folder: &Path, name: &str) -> io::Result<UnixStream> {
    by_short_path(folder, name, UnixStream::connect)
}

/// The folder's own path may be longer than a socket's can.
fn by_short_path<T>(folder: &Path, name: &str, open: fn(String) -> io::Result<T>) -> io::Result<T> {
    let handle = File::open(folder)?;
    open(format!("/proc/self/fd/{}/{name}", handle.as_raw_fd()))
}
