//! Private temporary folders that go away however their owner ends.
//!
//! Dropping one removes it. After SIGKILL, a janitor process does so at once. If that is killed too,
//! the folder's lock is free, and the next process to make a folder beside it sweeps it away.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use jumpjack_error::{Context, Result};
use rustix::fs::{Mode, OFlags};

use crate::path_from_env;

/// It is made after the lock is taken, so a folder without it is being made, or is not ours. It lists
/// the folder's [cgroups](TempFolder::adopt_cgroups), each followed by a NUL.
const MARK: &str = ".jumpjack-state";
/// `read` returns when the pipe closes, which not even SIGKILL can prevent. A folder with cgroups is
/// left to the sweep, because their processes may not have ended yet.
const JANITOR: &str = r#"read -r _; [ -s "$1/$2" ] || command -p rm -rf -- "$1""#;
/// The types of ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS and F2FS. Any other may be shared with hosts that
/// do not see a folder's lock.
const LOCAL_FILE_SYSTEMS: [i64; 7] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x794c_7630,
    0x2fc1_2fc1,
    0xf2f5_2010,
];

/// A folder that only its owner can enter.
pub struct TempFolder {
    path: PathBuf,
    lock: Mutex<File>,
    /// The content of [`MARK`].
    cgroups: Vec<u8>,
    janitor: Option<Child>,
    sweep: Option<JoinHandle<()>>,
}

impl TempFolder {
    /// The start of each one's name.
    pub const PREFIX: &str = "jumpjack-";

    /// `$TMPDIR`, else `/tmp`.
    pub fn default_parent() -> PathBuf {
        path_from_env("TMPDIR").unwrap_or_else(|| "/tmp".into())
    }

    /// Makes one in the default parent. That may have many entries, so a thread sweeps it.
    pub fn new() -> Result<Self> {
        let mut folder = Self::create(&Self::default_parent(), "")
            .help("point TMPDIR at a folder that you can write to")?;
        let parent = folder.path.with_file_name("");
        folder.sweep = thread::Builder::new().spawn(move || sweep(&parent)).ok();
        Ok(folder)
    }

    /// Sweeps `parent`, and makes one there with `label` in its name.
    pub fn under(parent: &Path, label: &str) -> Result<Self> {
        sweep(parent);
        Self::create(parent, label)
    }

    fn create(parent: &Path, label: &str) -> Result<Self> {
        let create = || {
            let folder = tempfile::Builder::new()
                .prefix(&format!("{}{label}", Self::PREFIX))
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(parent.canonicalize()?)?;
            io::Result::Ok(Self {
                lock: lock(folder.path(), &[])?.into(),
                cgroups: Vec::new(),
                // On a host without a shell, the sweep is enough.
                janitor: start_janitor(folder.path()).ok(),
                sweep: None,
                path: folder.keep(),
            })
        };
        create().context(|| format!("cannot make a folder in {parent:?}"))
    }

    /// Its absolute path, free of links.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a file into it, and returns that file's path.
    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::write(&path, bytes).context(|| format!("cannot write {path:?}"))?;
        Ok(path)
    }

    /// Has these cgroups, and those directly below them, removed with the folder.
    pub fn adopt_cgroups(&mut self, cgroups: &[PathBuf]) -> Result<()> {
        for cgroup in cgroups {
            (self.cgroups).extend(cgroup.as_os_str().as_bytes().iter().chain(b"\0"));
        }
        self.write(MARK, &self.cgroups).map(drop)
    }

    /// Makes it again if it has been removed. It never uses one that another has put in its place.
    pub fn restore(&self) -> Result<()> {
        let mut held = crate::lock(&self.lock);
        let mut restore = || {
            let identity = |status: fs::Metadata| (status.dev(), status.ino());
            if self.path.symlink_metadata().map(identity).ok() != Some(identity(held.metadata()?)) {
                self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
                DirBuilder::new().mode(0o700).create(&self.path)?;
                *held = lock(&self.path, &self.cgroups)?;
            }
            io::Result::Ok(())
        };
        restore().context(|| format!("cannot make the lost folder {:?} again", self.path))
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        let _ = self.sweep.take().map(JoinHandle::join);
        remove(&self.path, &self.cgroups);
        if let Some(janitor) = &mut self.janitor {
            let _ = janitor.kill().and_then(|()| janitor.wait());
        }
    }
}

fn lock(folder: &Path, cgroups: &[u8]) -> io::Result<File> {
    let lock = File::open(folder)?;
    // Where a folder cannot be locked, no sweep can lock it either.
    let _ = lock.lock();
    fs::write(folder.join(MARK), cgroups).map(|()| lock)
}

fn start_janitor(folder: &Path) -> io::Result<Child> {
    Command::new("/bin/sh")
        .args(["-c", JANITOR, "jumpjack-janitor"])
        .args([folder, MARK.as_ref()])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // This keeps it clear of a signal that ends our whole group.
        .process_group(0)
        .spawn()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// A cgroup that still holds a process stays.
fn remove(folder: &Path, cgroups: &[u8]) {
    for cgroup in cgroups.split(|&byte| byte == 0).filter(|it| !it.is_empty()) {
        let cgroup = Path::new(OsStr::from_bytes(cgroup));
        for cgroup in children(cgroup).chain([cgroup.into()]) {
            let _ = fs::remove_dir(cgroup);
        }
    }
    let _ = fs::remove_dir_all(folder);
}

/// Removes the folders whose owners have ended. `parent` may be open to all, so only this user's count.
fn sweep(parent: &Path) {
    if !rustix::fs::statfs(parent).is_ok_and(|it| LOCAL_FILE_SYSTEMS.contains(&it.f_type)) {
        return;
    }
    let remove_if_abandoned = |path: &Path| {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        if folder.metadata()?.uid() == rustix::process::geteuid().as_raw() {
            let cgroups = fs::read(path.join(MARK))?;
            folder.try_lock()?;
            remove(path, &cgroups);
        }
        io::Result::Ok(())
    };
    for path in children(parent) {
        let name = path.file_name().unwrap_or_default().as_bytes();
        if name.starts_with(TempFolder::PREFIX.as_bytes()) {
            let _ = remove_if_abandoned(&path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_removes_only_marked_folders_whose_owner_is_gone() {
        let parent = tempfile::tempdir().unwrap();
        let at = |name| parent.path().join(name);
        for name in ["jumpjack-left", "jumpjack-unmarked", "group/inner"] {
            fs::create_dir_all(at(name)).unwrap();
        }
        fs::write(
            at("jumpjack-left").join(MARK),
            at("group").as_os_str().as_bytes(),
        )
        .unwrap();
        let living = TempFolder::under(parent.path(), "").unwrap();
        drop(TempFolder::under(parent.path(), "").unwrap());
        let mut left: Vec<_> = children(parent.path()).collect();
        left.sort_by_key(|path| path.ends_with("jumpjack-unmarked"));
        assert_eq!(left, [living.path(), &at("jumpjack-unmarked")]);
    }

    #[test]
    fn the_janitor_removes_it_when_its_pipe_closes() {
        let mut folder = TempFolder::new().unwrap();
        folder.janitor.take().unwrap().wait().unwrap();
        assert!(!folder.path().exists());
    }
}
