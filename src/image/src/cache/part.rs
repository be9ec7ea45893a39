//! The parts of the cache, and the bound of each.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jumpjack_base::{MemorySize, TempFolder, path_from_env, xdg_folder};
use jumpjack_error::{Context, Error, Result};

use super::entry::{self, Entry, children, is_locked};

pub const KEEP_UNUSED: Duration = Duration::from_secs(30 * DAY.as_secs());
const DAY: Duration = Duration::from_secs(24 * 3600);
const SIZE_VARIABLE: &str = "JUMPJACK_CACHE_SIZE";
const HELP: &str = "point XDG_CACHE_HOME at a folder that you can write to";
/// The folder among the images that holds the notes on their sources.
pub const SOURCES: &str = "sources";

/// The cache's path. It may not exist yet.
pub fn folder() -> Result<PathBuf> {
    xdg_folder("XDG_CACHE_HOME", ".cache")
        .ok_or_else(|| Error::new("there is no home folder for the cache").help(HELP))
}

/// Entries of one kind, which share a bound.
pub struct Part {
    /// As `jumpjack cache list` shows it.
    pub name: &'static str,
    folders: &'static [&'static str],
    gib: u64,
    /// Whether a plain `cache prune` spares it, because every later run would download or build it again.
    pub is_costly: bool,
}

/// Converted images.
pub const IMAGES: Part = Part {
    name: "images",
    folders: &["images"],
    gib: 20,
    is_costly: false,
};
/// The layers of pulled images, whole or partial. An image no longer needs them once it is converted.
pub const LAYERS: Part = Part {
    name: "layers",
    folders: &["layers"],
    gib: 10,
    is_costly: false,
};
/// The blocks of verified images, as far as they have been read.
pub const VERIFIED: Part = Part {
    name: "verified",
    folders: &["verified"],
    gib: 20,
    is_costly: false,
};
/// Prepared kernels.
pub const PREPARED: Part = Part {
    name: "prepared",
    folders: &["prepared"],
    gib: 2,
    is_costly: false,
};
/// The emulated host's kernels and QEMU.
pub const EMULATED_HOST: Part = Part {
    name: "emulated-host",
    folders: &["emulated-host"],
    gib: 2,
    is_costly: true,
};
/// What the scripts of a checkout fetch and build.
const BUILDS: Part = Part {
    name: "builds",
    folders: &[
        "apt", "kernels", "linux", "packages", "python", "roots", "tarballs", "tools",
    ],
    gib: 40,
    is_costly: true,
};
/// All of them.
pub const PARTS: [Part; 6] = [IMAGES, LAYERS, VERIFIED, PREPARED, EMULATED_HOST, BUILDS];

impl Part {
    /// The path of its entry `name`, which may not exist.
    pub fn path(&self, name: &str) -> Result<PathBuf> {
        Ok(folder()?.join(self.folders[0]).join(name))
    }

    /// Its folder, which is made if need be. The path is free of links.
    pub fn make_folder(&self) -> Result<PathBuf> {
        let folder = folder()?.join(self.folders[0]);
        (fs::create_dir_all(&folder).and_then(|()| folder.canonicalize()))
            .context(|| format!("cannot make {folder:?}"))
            .help(HELP)
    }

    /// As [`Part::make_folder`], and closed to other users, since an image may hold secrets.
    pub fn make_private_folder(&self) -> Result<PathBuf> {
        let folder = self.make_folder()?;
        if folder.metadata()?.permissions().mode() & 0o077 != 0 {
            fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
        }
        Ok(folder)
    }

    /// Makes the folder `name`, whole or not at all, unless it exists, and holds it until this process
    /// ends. `fill` gets a folder to work in and the one to fill. Says whether it was made.
    pub fn make_once(
        &self,
        name: &str,
        fill: impl FnOnce(&Path, &Path) -> Result<()>,
    ) -> Result<bool> {
        let destination = self.path(name)?;
        if entry::hold_until_exit(&destination) {
            return Ok(false);
        }
        let folder = self.make_folder()?;
        // Of several processes, one does the work and the others wait for it.
        let lock = File::open(&folder)?;
        lock.lock()?;
        if entry::hold_until_exit(&destination) {
            return Ok(false);
        }
        let work = TempFolder::under(&folder, "")?;
        let made = work.path().join("made");
        fs::create_dir(&made)?;
        fill(work.path(), &made)?;
        rustix::fs::syncfs(&lock).map_err(std::io::Error::from)?;
        fs::rename(made, &destination)?;
        Ok(entry::hold_until_exit(&destination))
    }

    /// Prunes it to its bound. Call it after adding an entry, while holding that. It only frees
    /// room, so a failure is worth no more than a warning.
    pub fn keep_in_bounds(&self) -> Result<()> {
        (folder().and_then(|cache| self.prune(&cache, self.bound()?).map(drop)))
            .context(|| "the cache was not pruned")
    }

    /// The most that it may hold, in bytes.
    pub fn bound(&self) -> Result<u64> {
        let Some(text) = path_from_env(SIZE_VARIABLE) else {
            return Ok(self.gib << 30);
        };
        let size = text.to_string_lossy().parse::<MemorySize>();
        let refusal = |help| Error::new(format!("{SIZE_VARIABLE} cannot be {text:?}")).help(help);
        size.map(|it| u64::from(it.mib) << 20).map_err(refusal)
    }

    /// Its entries, the least recently used first.
    pub fn entries(&self, cache: &Path) -> Vec<Entry> {
        let folders = self.folders.iter().map(|name| cache.join(name));
        let paths = (folders.clone().flat_map(|it| children(&it))).map(|it| it.path());
        let (mut locks, paths): (Vec<_>, Vec<_>) =
            paths.partition(|it| it.extension().is_some_and(|it| it == "lock"));
        locks.extend(folders.map(|it| it.with_added_extension("lock")));
        // A script locks only what it makes, and reads other entries meanwhile.
        let is_building = locks.iter().any(|lock| is_locked(lock));
        let defaults = default_files(cache);
        let describe = |path: PathBuf| {
            let is_default = (path.canonicalize())
                .is_ok_and(|path| defaults.iter().any(|file| file.starts_with(&path)));
            let mut entry = Entry::at(path);
            let is_unfinished = entry.name_begins_with(TempFolder::PREFIX) && entry.idle < DAY;
            entry.is_in_use |= is_building || is_default || is_unfinished;
            entry
        };
        let paths = paths.into_iter().filter(|it| !it.ends_with(SOURCES));
        let mut entries: Vec<_> = paths.map(describe).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.idle));
        entries
    }

    /// Removes what has long been unused, and then the least recently used, until the rest is within
    /// `bound`. Builds that were used today stay, since a script's caller may still need them. Returns what has gone.
    pub fn prune(&self, cache: &Path, bound: u64) -> Result<Vec<Entry>> {
        let (entries, mut removed) = (self.entries(cache), Vec::new());
        let mut total: u64 = entries.iter().map(|entry| entry.bytes).sum();
        for entry in entries.into_iter().filter(|entry| !entry.is_in_use) {
            let is_spared = self.name == BUILDS.name && entry.idle < DAY;
            let is_due = entry.idle > KEEP_UNUSED || entry.is_remains() || bound == 0;
            if !is_due && (total <= bound || is_spared) {
                continue;
            }
            let is_gone = match entry::remove(&entry.path) {
                Err(_) if !entry.path.exists() && !entry.is_remains() => true,
                result => result.context(|| format!("cannot remove {:?}", entry.path))?,
            };
            if is_gone {
                total -= entry.bytes;
                removed.push(entry);
            }
        }
        Ok(removed)
    }
}

/// The links at the top of the cache name the kernel and the root that are used by default.
fn default_files(cache: &Path) -> Vec<PathBuf> {
    let links = children(cache).filter(|it| it.file_type().is_ok_and(|it| it.is_symlink()));
    links.flat_map(|link| link.path().canonicalize()).collect()
}

#[cfg(test)]
mod tests {
    use std::fs::FileTimes;
    use std::time::SystemTime;

    use super::*;

    /// Each entry takes 1 MiB, and has been unused for so many days.
    fn cache_with(folder: &str, entries: &[(&str, u32)]) -> tempfile::TempDir {
        let cache = tempfile::tempdir().unwrap();
        fs::create_dir(cache.path().join(folder)).unwrap();
        for &(name, days) in entries {
            let (path, time) = (
                cache.path().join(folder).join(name),
                SystemTime::now() - DAY * days,
            );
            fs::write(&path, vec![1; 1 << 20]).unwrap();
            let times = FileTimes::new().set_accessed(time).set_modified(time);
            File::open(path).unwrap().set_times(times).unwrap();
        }
        cache
    }

    fn left_after(part: &Part, cache: &Path, bound: u64) -> String {
        part.prune(cache, bound).unwrap();
        let name = |entry: Entry| entry.path.file_name().unwrap().to_str().unwrap().to_owned();
        let mut names: Vec<_> = part.entries(cache).into_iter().map(name).collect();
        names.sort();
        names.join(" ")
    }

    #[test]
    fn the_least_recently_used_go_first_and_what_is_held_stays() {
        let entries = [
            ("ancient", 31),
            ("held", 40),
            ("new", 0),
            ("old", 2),
            ("older", 3),
        ];
        let cache = cache_with("prepared", &entries);
        let _held = entry::hold(&cache.path().join("prepared/held")).unwrap();
        let left = |bound| left_after(&PREPARED, cache.path(), bound);
        assert_eq!(left(u64::MAX), "held new old older");
        assert_eq!(left(7 << 19), "held new old");
        assert_eq!(left(1), "held");
    }

    #[test]
    fn the_default_kernel_and_a_running_build_are_spared() {
        let cache = cache_with("kernels", &[("default", 90), ("old", 2), ("today", 0)]);
        let at = |name| cache.path().join(name);
        std::os::unix::fs::symlink(at("kernels/default"), at("microvm")).unwrap();
        let build = File::create(at("kernels/next.lock")).unwrap();
        build.lock().unwrap();
        let left = |bound| left_after(&BUILDS, cache.path(), bound);
        assert_eq!(left(0), "default old today");
        build.unlock().unwrap();
        assert_eq!([left(1), left(0)], ["default today", "default"]);
    }
}
