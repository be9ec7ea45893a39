//! Writing a file atomically: whole, or not at all.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};

/// The mode of a file that all may read, as far as the umask allows.
pub const PUBLIC: u32 = 0o666;
/// The mode of a file that holds a secret, such as a layout.
pub const PRIVATE: u32 = 0o600;

/// Replaces `path` only once all of `bytes` are on disk.
pub fn write_atomically(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    fill_atomically(path, mode, |mut file| file.write_all(bytes))
        .context(|| format!("cannot write \"{}\"", path.display()))
        .help("name a file in a folder that you can write to, and that has room")
}

/// Replaces `path` with a new file, once what `fill` has written to that is on disk.
pub fn fill_atomically(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&File) -> io::Result<()>,
) -> Result<()> {
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(Error::new("it exists and is not a regular file"));
    }
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    folder.metadata()?;
    let mut names = tempfile::Builder::new();
    (names.prefix(".jumpjack-")).permissions(Permissions::from_mode(mode));
    let fill = |file: &File| fill(file).and_then(|()| file.sync_all());
    // A file without a name leaves nothing behind when the process is killed.
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let nameless = rustix::fs::open(folder, flags, Mode::from_raw_mode(mode)).map(File::from);
    let named = match nameless.ok().filter(|file| by_descriptor(file).exists()) {
        Some(file) => {
            fill(&file)?;
            let (source, follow) = (by_descriptor(&file), AtFlags::SYMLINK_FOLLOW);
            let link = |name: &Path| Ok(linkat(CWD, &source, CWD, name, follow)?);
            names.make_in(folder, link)?.into_temp_path()
        }
        None => {
            let file = names.tempfile_in(folder)?;
            fill(file.as_file())?;
            file.into_temp_path()
        }
    };
    Ok(named.persist(path).map_err(|failure| failure.error)?)
}

fn by_descriptor(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
