//! Replacing a file so that, whenever the monitor is killed, its name holds the old bytes or the new.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};

const CHECK_THE_FOLDER: &str = "name a file in a folder that you can write to, on a disk with room";

/// A new file beside its target. It is removed unless it is committed.
pub(crate) struct Replacement {
    file: File,
    /// Always the same for one target, so that a killed monitor leaves one at most.
    partial: Option<PathBuf>,
    target: PathBuf,
}

impl Replacement {
    pub fn begin(path: &Path) -> Result<Self> {
        Self::create(path)
            .context(|| cannot_write(path))
            .help(CHECK_THE_FOLDER)
    }

    /// Committing one of two such files would remove the other.
    pub fn check_apart(paths: [&Path; 2]) -> Result<()> {
        let [one, other] = paths.map(|path| resolve(path).unwrap_or_else(|_| path.into()));
        if partial_of(&one) == other || partial_of(&other) == one {
            return Err(
                Error::new("one file's name is the other's with .partial added")
                    .help("give them other names"),
            );
        }
        Ok(())
    }

    fn create(path: &Path) -> Result<Self> {
        let target = resolve(path)?;
        let old = fs::metadata(&target).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::new("it is not a regular file"));
        }
        let partial = partial_of(&target);
        let mut file = open_alone(&partial)?;
        // A kill can leave the former memory file under this name, and a guest may be running from it.
        if file.metadata()?.len() > 0 {
            fs::remove_file(&partial)?;
            file = open_alone(&partial)?;
        }
        let new = Self {
            file,
            partial: Some(partial),
            target,
        };
        if let Some(old) = old {
            new.file.set_permissions(old.permissions())?;
        }
        Ok(new)
    }

    /// Has `fill` write the file, and waits until it is on the disk.
    pub fn write(&self, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        fill(&self.file)
            .and_then(|()| self.file.sync_data())
            .context(|| cannot_write(&self.target))
            .help(CHECK_THE_FOLDER)
    }

    /// Renames all the files before waiting for any, to keep them as close to one step as can be.
    /// If one cannot be renamed, those before it are put back.
    pub fn commit(mut files: Vec<Self>) -> Result<()> {
        for done in 0..files.len() {
            if let Err(error) = files[done].swap() {
                for new in &files[..done] {
                    let _ = new.exchange();
                }
                return Err(error)
                    .context(|| cannot_write(&files[done].target))
                    .help(
                        "a snapshot's files are replaced, so mount their folder and not the files",
                    );
            }
        }
        files.dedup_by(|one, other| one.target.parent() == other.target.parent());
        files.iter().try_for_each(|new| {
            let folder = File::open(new.target.parent().unwrap_or(&new.target));
            folder
                .and_then(|folder| folder.sync_all())
                .context(|| cannot_write(&new.target))
        })
    }

    /// Gives the new file the target's name. The old one, where it can be kept, takes the partial name.
    fn swap(&mut self) -> io::Result<()> {
        if self.exchange().is_err()
            && let Some(partial) = &self.partial
        {
            fs::rename(partial, &self.target)?;
            self.partial = None;
        }
        Ok(())
    }

    fn exchange(&self) -> io::Result<()> {
        let partial = self.partial.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let both = RenameFlags::EXCHANGE;
        Ok(renameat_with(CWD, partial, CWD, &self.target, both)?)
    }
}

fn partial_of(target: &Path) -> PathBuf {
    target.with_added_extension("partial")
}

fn open_alone(partial: &Path) -> Result<File> {
    let file = File::options()
        .write(true)
        .create(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(partial)?;
    // Another monitor may have committed this very file between the open and the lock.
    let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    let inode = file.metadata()?.ino();
    if is_taken || !fs::metadata(partial).is_ok_and(|now| now.ino() == inode) {
        return Err(Error::new("a snapshot is being written there already")
            .help("give the state file and the memory file of each snapshot a path of its own"));
    }
    Ok(file)
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if let Some(partial) = &self.partial {
            let _ = fs::remove_file(partial);
        }
    }
}

/// The file that `path` leads to through any links, whether or not it exists yet.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (fs::canonicalize(&path), fs::read_link(&path)) {
        (Err(error), Ok(next)) if error.kind() == io::ErrorKind::NotFound => {
            resolve(&path.with_file_name(next))
        }
        (Err(error), _) if error.kind() == io::ErrorKind::NotFound => Ok(path),
        (found, _) => found,
    }
}

pub(super) fn cannot_write(path: &Path) -> String {
    format!("cannot write \"{}\"", path.display())
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn prepare(path: &Path, text: &str) -> Replacement {
        let new = Replacement::begin(path).unwrap();
        new.write(|mut file| file.write_all(text.as_bytes()))
            .unwrap();
        new
    }

    #[test]
    fn the_old_file_stands_until_the_commit_and_nothing_is_left_over() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        fs::write(&path, "old").unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        drop(prepare(&path, "abandoned"));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

        fs::write(folder.path().join("state.partial"), "left by a kill").unwrap();
        let new = prepare(&path, "new");
        assert_eq!(fs::read(&path).unwrap(), b"old");
        Replacement::commit(vec![new]).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn a_file_is_put_back_when_the_next_cannot_be_renamed() {
        let folder = tempfile::tempdir().unwrap();
        let [memory, state] = ["memory", "state"].map(|name| folder.path().join(name));
        fs::write(&memory, "old").unwrap();
        let files = vec![prepare(&memory, "new"), prepare(&state, "new")];
        fs::remove_file(folder.path().join("state.partial")).unwrap();
        assert!(Replacement::commit(files).is_err());
        assert_eq!(fs::read(&memory).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn no_file_may_have_the_others_partial_name() {
        let check = |names: [&str; 2]| Replacement::check_apart(names.map(Path::new));
        assert!(check(["a", "a.partial"]).is_err() && check(["./a.partial", "a"]).is_err());
        assert!(check(["a", "b.partial"]).is_ok());
    }

    #[test]
    fn a_link_is_followed_and_one_file_has_one_writer() {
        let folder = tempfile::tempdir().unwrap();
        let [link, file] = ["link", "file"].map(|name| folder.path().join(name));
        symlink("file", &link).unwrap();
        let new = prepare(&link, "new");
        let refusal = Replacement::begin(&file).err().unwrap();
        assert!(refusal.to_string().contains("being written there already"));
        Replacement::commit(vec![new]).unwrap();
        assert!(link.is_symlink() && fs::read(&file).unwrap() == b"new");
    }
}
