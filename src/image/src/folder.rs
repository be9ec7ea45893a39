//! Reading a root folder of the host into a draft.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{Seek, SeekFrom};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use jumpjack_error::{Context, Error, Result};
use libc::{S_IFLNK, S_IFREG};
use rustix::buffer::spare_capacity;
use rustix::fs::{lgetxattr, llistxattr, major, minor};
use rustix::io::Errno;
use walkdir::WalkDir;

use crate::draft::Draft;
use crate::progress::Progress;
use crate::tree::{Attributes, Node, NodeId, ROOT};
use jumpjack_base::sparse::data_ranges;

/// Linux's limit for an attribute, and for the list of a file's.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// The folder's own owner and mode are left out: a private one would lock the guest's users out.
pub fn read(root: &Path, draft: &mut Draft, progress: &Progress) -> Result<()> {
    let (mut folders, mut linked) = (vec![ROOT], HashMap::new());
    for entry in WalkDir::new(root).min_depth(1).sort_by_file_name() {
        let entry = entry.map_err(Error::new)?;
        folders.truncate(entry.depth());
        let mut add = || {
            let (status, name) = (entry.metadata().map_err(Error::new)?, entry.file_name());
            let identity = (status.dev(), status.ino());
            let node = match linked.get(&identity) {
                Some(&node) => node,
                None => add_node(entry.path(), &status, draft, progress)?,
            };
            if !status.is_dir() && status.nlink() > 1 {
                linked.insert(identity, node);
            }
            draft.count_memory(name.len())?;
            let folder = folders[entry.depth() - 1];
            draft
                .tree
                .name(folder, name.as_bytes(), node)
                .map(|()| node)
        };
        let node = add().context(|| format!("{:?}", entry.path()))?;
        folders.push(node);
    }
    Ok(())
}

fn add_node(
    path: &Path,
    status: &Metadata,
    draft: &mut Draft,
    progress: &Progress,
) -> Result<NodeId> {
    let mut node = Node::new(status.mode());
    node.owner = [status.uid(), status.gid()];
    let since_1970 = status.modified()?.duration_since(std::time::UNIX_EPOCH);
    node.modified = since_1970.unwrap_or(Duration::ZERO);
    node.device = [major(status.rdev()), minor(status.rdev())];
    node.attributes = attributes_of(path)?;
    if node.is(S_IFLNK) {
        node.target = fs::read_link(path)?.into_os_string().into_vec().into();
    } else if node.is(S_IFREG) && status.len() > 0 {
        // It may have become a link or a FIFO since it was listed.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let opened = File::options().read(true).custom_flags(flags).open(path);
        let mut file = opened.help("every file in the folder must be readable by you")?;
        node.data.length = status.len();
        for part in data_ranges(&file, status.len())? {
            file.seek(SeekFrom::Start(part.start))?;
            (draft.append_to(&mut node.data, part, progress.counting(&file)))
                .help("leave the folder alone while it is read")?;
        }
    }
    draft.add(node)
}

/// The extended attributes of a file of the host, or of a link itself.
pub fn attributes_of(path: &Path) -> std::io::Result<Attributes> {
    let mut names = Vec::with_capacity(MAX_ATTRIBUTE);
    match llistxattr(path, spare_capacity(&mut names)) {
        Ok(_) | Err(Errno::NOTSUP) => {}
        Err(errno) => return Err(errno.into()),
    }
    let with_value = |name: &[u8]| {
        let mut value = Vec::with_capacity(MAX_ATTRIBUTE);
        lgetxattr(path, OsStr::from_bytes(name), spare_capacity(&mut value))?;
        Ok((name.into(), value[..].into()))
    };
    let names = names.split(|&byte| byte == 0);
    names.filter(|it| !it.is_empty()).map(with_value).collect()
}
