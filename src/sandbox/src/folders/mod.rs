//! Folders of the host's that a guest mounts, by virtio-fs.

mod option;
mod owner;
mod virtiofsd;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_init::protocol::Share;
pub use option::FolderOption;
pub use owner::RootDisk;
use serde::{Deserialize, Serialize};
pub use virtiofsd::serve_containers;

use crate::drives::DriveOption;
use crate::helper::Helper;
use crate::places;

/// With the most drives and all other devices, they fill the emulated host's PCI bus.
const LIMIT: usize = 10;
/// Where the emulated host mounts them.
const RELAY_FOLDER: &str = "/run/folders";

/// Folders that have been checked.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SharedFolders {
    list: Vec<FolderOption>,
    pub(crate) virtiofsd: PathBuf,
    /// The guest's user and group to whom every file appears to belong.
    owner: [u32; 2],
}

impl SharedFolders {
    /// The files are to appear as root's.
    pub fn check(options: &[FolderOption], drives: &[DriveOption]) -> Result<Self> {
        if options.is_empty() {
            return Ok(Self::default());
        }
        if options.len() > LIMIT {
            return Err(
                Error::new(format!("{} shared folders are too many", options.len()))
                    .help(format!("give --volume at most {LIMIT} times")),
            );
        }
        let mut taken: BTreeSet<_> = drives.iter().flat_map(|it| &it.mount_point).collect();
        let mut list = Vec::new();
        for option in options {
            let FolderOption {
                path, mount_point, ..
            } = option;
            if !taken.insert(mount_point) {
                return Err(
                    Error::new(format!("two things are to be mounted on {mount_point:?}"))
                        .help("give each a folder of its own"),
                );
            }
            let path = real_folder(path).context(|| format!("cannot share {path:?}"))?;
            list.push(FolderOption {
                path,
                ..option.clone()
            });
        }
        Ok(Self {
            list,
            virtiofsd: places::virtiofsd()?,
            owner: [0, 0],
        })
    }

    /// Has the files appear as those of `USER[:GROUP]` in the ext4 image `root`. Otherwise that user
    /// could not write to them, and git would distrust them.
    pub fn give_to(&mut self, user: &str, root: RootDisk) -> Result<()> {
        if !self.is_empty() {
            self.owner = owner::find(user, root)?;
        }
        Ok(())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// For init. Each one's tag is also the name of its socket.
    pub fn shares(&self) -> Vec<Share> {
        let share = |(index, folder): (usize, &FolderOption)| Share {
            tag: tag(index),
            is_read_only: folder.is_read_only,
            mount_point: folder.mount_point.components().collect::<PathBuf>().into(),
        };
        self.list.iter().enumerate().map(share).collect()
    }

    /// Starts a server for each, with its socket in the private folder `sockets`.
    pub fn serve(&self, sockets: &Path) -> Result<Vec<Helper>> {
        let start = |(index, folder)| {
            virtiofsd::start(
                &self.virtiofsd,
                folder,
                self.owner,
                &sockets.join(tag(index)),
            )
        };
        self.list.iter().enumerate().map(start).collect()
    }

    /// Gives the same folders for the emulated host to mount, and has these name them there. The real
    /// host's servers then enforce all that they do without it.
    pub(crate) fn relay(&mut self) -> Self {
        let mut outer = self.clone();
        for (index, (outer, inner)) in outer.list.iter_mut().zip(&mut self.list).enumerate() {
            inner.path = Path::new(RELAY_FOLDER).join(index.to_string());
            outer.mount_point.clone_from(&inner.path);
        }
        outer
    }
}

fn tag(index: usize) -> String {
    format!("folder{index}")
}

fn real_folder(path: &Path) -> Result<PathBuf> {
    let path = path
        .canonicalize()
        .help("name a folder that exists; none is made for you")?;
    if !path.is_dir() {
        let error = Error::new("it is not a folder").with_kind(ErrorKind::Invalid);
        return Err(error.help("put the file in a folder, and share that"));
    }
    if path.to_str().is_none() {
        return Err(
            Error::new("its real path is not UTF-8, as virtiofsd demands").help("rename it"),
        );
    }
    fs::read_dir(&path).help("make it readable")?;
    Ok(path)
}
