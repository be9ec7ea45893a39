//! The jail's folder. It may be left from an earlier monitor, which could have put anything there.
//!
//! So no link in it is followed, and each folder belongs to root until it is furnished.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid, chmodat, chownat, fchmod, fchown, makedev,
    mkdirat, mknodat, openat, unlinkat,
};
use rustix::io::Errno;

use crate::arguments::Settings;
use crate::program::Program;

const MISCELLANEOUS: u32 = 10;

pub struct Root {
    pub path: PathBuf,
    /// Empty until the monitor's process is known.
    pub pid_file: File,
}

impl Root {
    pub fn make(settings: &Settings, program: &Program) -> Result<Self> {
        let above = settings.base.join(&program.name).join(&settings.id);
        let make = || {
            fs::create_dir_all(&above)?;
            let path = above.canonicalize()?.join("root");
            warn_of_other_writers(&path);
            refuse_if_running(&path.join(&program.name))?;
            let pid_file = furnish(&Folder::claim(CWD, path.as_ref())?, settings, program)?;
            Ok::<_, Error>(Self { path, pid_file })
        };
        make()
            .context(|| format!("cannot make the jail \"{}\"", above.join("root").display()))
            .help("remove what is left of an earlier jail there, or give another --id or --chroot-base-dir")
    }
}

/// Whoever can rename a folder above the jail can lead root's work on it elsewhere.
fn warn_of_other_writers(root: &Path) {
    let is_open = |folder: &&Path| {
        let is_shared = |mode| mode & 0o022 != 0 && mode & libc::S_ISVTX == 0;
        folder
            .metadata()
            .is_ok_and(|it| it.uid() != 0 || is_shared(it.mode()))
    };
    if let Some(folder) = root.ancestors().skip(1).find(is_open) {
        eprintln!("warning: not only root can write to {folder:?}, which is above the jail");
    }
}

/// Linux lets nobody open a running program for writing.
fn refuse_if_running(monitor: &Path) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    match rustix::fs::open(monitor, flags, Mode::empty()) {
        Err(Errno::TXTBSY) => {
            Err(Error::new("a monitor is running in it")
                .help("give each microVM an --id of its own"))
        }
        _ => Ok(()),
    }
}

fn furnish(root: &Folder, settings: &Settings, program: &Program) -> Result<File> {
    let owner = (settings.uid, settings.gid);
    io::copy(
        &mut &program.file,
        &mut root.new_file(&program.name, 0o755)?,
    )?;
    let mut pid_name = program.name.clone();
    pid_name.push(".pid");
    let pid_file = root.new_file(&pid_name, 0o644)?;

    let run = Folder::claim(&root.0, "run".as_ref())?;
    let dev = Folder::claim(&root.0, "dev".as_ref())?;
    let net = Folder::claim(&dev.0, "net".as_ref())?;
    dev.new_device("kvm", (MISCELLANEOUS, 232), owner)?;
    dev.new_device("urandom", (1, 9), owner)?;
    net.new_device("tun", (MISCELLANEOUS, 200), owner)?;
    if let Some(minor) = userfaultfd_minor() {
        dev.new_device("userfaultfd", (MISCELLANEOUS, minor), owner)?;
    }
    for folder in [&net, &dev, &run, root] {
        fchown(&folder.0, Some(owner.0), Some(owner.1)).map_err(io::Error::from)?;
    }
    Ok(pid_file)
}

/// It differs from boot to boot, and older hosts have none.
fn userfaultfd_minor() -> Option<u32> {
    let list = fs::read_to_string("/proc/misc").ok()?;
    (list.lines()).find_map(|line| line.trim().strip_suffix(" userfaultfd")?.parse().ok())
}

struct Folder(OwnedFd);

impl Folder {
    fn claim(parent: impl AsFd, name: &OsStr) -> Result<Self> {
        let claim = || {
            match mkdirat(&parent, name, Mode::RWXU) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno),
            }
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let folder = openat(&parent, name, flags, Mode::empty())?;
            fchown(&folder, Some(Uid::ROOT), Some(Gid::ROOT))?;
            fchmod(&folder, Mode::RWXU)?;
            Ok(Self(folder))
        };
        claim().map_err(|errno| match errno {
            Errno::NOTDIR | Errno::LOOP => {
                Error::new(format!("{name:?} is a link or a file, not a folder"))
            }
            _ => about(name, errno),
        })
    }

    fn remove(&self, name: &OsStr) -> rustix::io::Result<()> {
        match unlinkat(&self.0, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            result => result,
        }
    }

    fn new_file(&self, name: &OsStr, mode: u32) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        (self.remove(name))
            .and_then(|()| openat(&self.0, name, flags, Mode::empty()))
            .and_then(|file| fchmod(&file, Mode::from_raw_mode(mode)).map(|()| file.into()))
            .map_err(|errno| about(name, errno))
    }

    fn new_device(
        &self,
        name: &str,
        (major, minor): (u32, u32),
        (uid, gid): (Uid, Gid),
    ) -> Result<()> {
        let (kind, number) = (FileType::CharacterDevice, makedev(major, minor));
        (self.remove(name.as_ref()))
            .and_then(|()| mknodat(&self.0, name, kind, Mode::empty(), number))
            .and_then(|()| chmodat(&self.0, name, Mode::RUSR | Mode::WUSR, AtFlags::empty()))
            .and_then(|()| {
                chownat(
                    &self.0,
                    name,
                    Some(uid),
                    Some(gid),
                    AtFlags::SYMLINK_NOFOLLOW,
                )
            })
            .map_err(|errno| about(name.as_ref(), errno))
    }
}

fn about(name: &OsStr, errno: Errno) -> Error {
    Error::new(io::Error::from(errno)).context(format!("{name:?}"))
}
