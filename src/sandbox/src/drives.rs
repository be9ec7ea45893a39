//! The user's drives: checking and locking images, and attaching volumes.

use std::fs::{File, TryLockError};
use std::io::{self, Seek};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_machine::{Access, FileLock};
use jumpjack_volume::{Home, Name};

use crate::volume::Attached;

/// With the most shared folders and all other devices, they fill the emulated host's PCI bus.
const LIMIT: usize = 14;
const SECTOR: u64 = 512;

/// `FILE[,ro][,mount=FOLDER]`, or `volume:NAME` in place of the file, in which two commas stand for one.
#[derive(Debug, Clone, PartialEq)]
pub struct DriveOption {
    file: PathBuf,
    volume: Option<Name>,
    is_read_only: bool,
    pub(crate) mount_point: Option<PathBuf>,
}

impl FromStr for DriveOption {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // No argument can hold a NUL.
        let marked = text.replace(",,", "\0");
        let mut fields = marked.split(',').map(|field| field.replace('\0', ","));
        let file = fields.next().unwrap_or_default();
        let mut drive = Self {
            volume: file.strip_prefix("volume:").map(str::parse).transpose()?,
            file: file.into(),
            is_read_only: false,
            mount_point: None,
        };
        for field in fields {
            match field.strip_prefix("mount=") {
                Some(folder) if drive.mount_point.is_none() => {
                    drive.mount_point = Some(mount_point(folder)?);
                }
                Some(_) => return Err("it has two mount points".into()),
                None if field == "ro" => drive.is_read_only = true,
                None => {
                    return Err(format!(
                        "{field:?} is neither ro nor mount=FOLDER; write a comma in a path as two"
                    ));
                }
            }
        }
        Ok(drive)
    }
}

pub(crate) fn mount_point(text: &str) -> Result<PathBuf, &'static str> {
    let path = Path::new(text);
    let climbs = path.components().any(|part| part == Component::ParentDir);
    if !path.is_absolute() || path.parent().is_none() || climbs {
        return Err("a mount point is a plain absolute path below /, such as /data");
    }
    Ok(path.into())
}

/// An image or a volume, which is kept from other users for as long as this lives.
pub struct Drive {
    /// An image's is absolute, and free of links. A volume's is its socket's name in the monitor's folder.
    pub path: PathBuf,
    /// Whether the guest may not write to it.
    pub is_read_only: bool,
    /// Where init mounts it.
    pub mount_point: Option<PathBuf>,
    /// Its primary, if it is a volume.
    pub volume: Option<Arc<Attached>>,
    _lock: Option<FileLock>,
}

impl Drive {
    /// Fails if a volume has failed a request, or cannot record its last state.
    pub fn end(self) -> Result<()> {
        let Some(primary) = self.volume.as_ref().map(|it| it.primary()) else {
            return Ok(());
        };
        let stopped = primary.stop();
        primary.first_failure().map_or(stopped, Err)
    }
}

/// Checks and locks them. `root` is the image of the guest's root, and `folder` the monitor's.
pub fn open_all(options: &[DriveOption], root: &Path, folder: &Path) -> Result<Vec<Drive>> {
    if options.len() > LIMIT {
        let count = options.len();
        return Err(Error::new(format!("{count} drives are too many"))
            .help(format!("give --drive at most {LIMIT} times")));
    }
    let (mut drives, mut volumes) = (Vec::new(), Vec::new());
    for (place, option) in options.iter().enumerate() {
        let earlier = || options[..place].iter();
        let is_taken =
            |folder: &&PathBuf| earlier().any(|it| it.mount_point.as_ref() == Some(folder));
        if let Some(folder) = option.mount_point.as_ref().filter(is_taken) {
            return Err(Error::new(format!("two drives have mount={folder:?}"))
                .help("give each a folder of its own"));
        }
        let Some(name) = &option.volume else {
            let drive = option.open(root);
            drives.push(drive.context(|| format!("cannot use {:?} as a drive", option.file))?);
            continue;
        };
        if earlier().any(|it| it.volume == option.volume) {
            return Err(
                Error::new(format!("two drives are volume \"{name}\"")).help("give it once")
            );
        }
        volumes.push((place, Home::find()?.open(name, None)?));
        drives.push(option.drive(format!("volume{place}").into(), None));
    }
    // Last, since it fences whoever has them now.
    for (place, volume) in volumes {
        let drive = &mut drives[place];
        drive.volume = Some(Attached::start(&volume, &folder.join(&drive.path))?.into());
    }
    Ok(drives)
}

impl DriveOption {
    fn open(&self, root: &Path) -> Result<Drive> {
        let help = "name a raw disk image; to make one: truncate -s 1G FILE && mkfs.ext4 FILE";
        let path = self.file.canonicalize().help(help)?;
        let (status, root) = (path.metadata()?, root.metadata()?);
        // Before opening it, since a FIFO would wait for a writer.
        if !status.is_file() && !status.file_type().is_block_device() {
            return Err(Error::new("it is neither a file nor a block device").help(help));
        }
        if !self.is_read_only && (status.dev(), status.ino()) == (root.dev(), root.ino()) {
            return Err(Error::new("it is also the root, which is never changed")
                .help("add ,ro or give it a copy"));
        }
        let mut file = self.open_file(&path)?;
        match file.seek(io::SeekFrom::End(0))? {
            0 => Err(Error::new("it is empty").help(help)),
            size if size % SECTOR != 0 => Err(Error::new(format!(
                "its {size} bytes are not whole sectors, so the guest would miss the last ones"
            ))
            .help(format!("pad it with: truncate -s %{SECTOR} FILE"))),
            _ => Ok(self.drive(path, Some(lock(file, self.is_read_only)?))),
        }
    }

    fn drive(&self, path: PathBuf, _lock: Option<FileLock>) -> Drive {
        let (is_read_only, mount_point) = (self.is_read_only, self.mount_point.clone());
        Drive {
            path,
            is_read_only,
            mount_point,
            volume: None,
            _lock,
        }
    }

    fn open_file(&self, path: &Path) -> Result<File> {
        let writes = !self.is_read_only;
        let opened = File::options().read(true).write(writes).open(path);
        opened.or_else(|error| match error.kind() {
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem if writes => {
                Err(error).help("make it writable, or add ,ro")
            }
            _ => Err(error).help("make it readable"),
        })
    }
}

/// Locks an image here, since a lock that a monitor takes on the emulated host does not reach this one.
/// It takes that of `flock` too, for scripts.
pub fn lock(file: File, is_read_only: bool) -> Result<FileLock> {
    let (access, flock) = match is_read_only {
        true => (Access::Read, file.try_lock_shared()),
        false => (Access::Write, file.try_lock()),
    };
    let lock = FileLock::take(file.into(), access).ok();
    let is_taken = matches!(flock, Err(TryLockError::WouldBlock));
    lock.filter(|_| !is_taken).ok_or_else(|| {
        Error::new("it is in use, by this run, another guest or another program")
            .with_kind(ErrorKind::Busy)
            .help("an image can be shared only if every use of it is read-only, as with ,ro")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_commas_stand_for_one() {
        for (text, file, is_read_only, mount_point) in [
            ("a.img", "a.img", false, None),
            ("a,,ro", "a,ro", false, None),
            ("a,,,ro", "a,", true, None),
            ("ro,mount=/a,,b=c,ro", "ro", true, Some("/a,b=c")),
        ] {
            let expected = DriveOption {
                file: file.into(),
                volume: None,
                is_read_only,
                mount_point: mount_point.map(Into::into),
            };
            assert_eq!(text.parse(), Ok(expected));
        }
    }

    #[test]
    fn other_options_and_mount_points_are_refused() {
        for options in [
            "",
            "readonly",
            "mount=a",
            "mount=/",
            "mount=/a/..",
            "mount=/a,mount=/b",
        ] {
            let parsed = format!("a.img,{options}").parse::<DriveOption>();
            assert!(parsed.is_err(), "{options}");
        }
    }
}
