//! Mounts for the shared folder: copies of the host's, and the roots that snapshotters describe.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{env, io};

use containerd_shim_protos::api::Mount;
use jumpjack_error::Result;
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, OpenTreeFlags};

use crate::spec::Source;

/// A copy that is attached nowhere. The host enforces that it is read-only, down to its last mount.
pub fn copy_of(source: &Source) -> io::Result<File> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, source.is_recursive);
    let copy = mount::open_tree(CWD, &source.path, flags)?;
    let read_only = if source.is_read_only {
        libc::MOUNT_ATTR_RDONLY
    } else {
        0
    };
    let attributes = libc::mount_attr {
        attr_set: read_only | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID,
        attr_clr: 0,
        // Never shared, or taking it away would unmount the host's.
        propagation: if source.follows_mounts {
            libc::MS_SLAVE
        } else {
            libc::MS_PRIVATE
        },
        userns_fd: 0,
    };
    let (flags, size) = (
        libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
        size_of_val(&attributes),
    );
    // SAFETY: the call reads the empty string and `size` bytes of the attributes, which outlive it.
    match unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            copy.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &attributes,
            size,
        )
    } {
        0 => Ok(copy.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// For a snapshotter whose roots are plain folders.
pub fn as_source(root: &Mount) -> Option<Source> {
    let has = |option| root.options.iter().any(|it| it == option);
    (root.type_ == "bind" || has("bind") || has("rbind")).then(|| Source {
        path: root.source.clone().into(),
        is_read_only: has("ro"),
        is_recursive: has("rbind"),
        follows_mounts: false,
    })
}

/// It changes the working folder.
pub fn mount_root(root: &Mount, target: &Path) -> Result<()> {
    let mut flags = MountFlags::NODEV | MountFlags::NOSUID;
    let mut data = Vec::new();
    for option in &root.options {
        if let Some(layers) = option.strip_prefix("lowerdir=") {
            let (folder, layers) = shorten(layers);
            env::set_current_dir(folder)?;
            data.push(format!("lowerdir={layers}"));
            continue;
        }
        match option.as_str() {
            "ro" => flags |= MountFlags::RDONLY,
            "noatime" => flags |= MountFlags::NOATIME,
            "rw" | "relatime" | "nodev" | "nosuid" => {}
            _ => data.push(option.clone()),
        }
    }
    let data = CString::new(data.join(",")).map_err(io::Error::from)?;
    Ok(mount::mount(&root.source, target, &root.type_, flags, &*data).map_err(io::Error::from)?)
}

/// A mount's options must fit a page, so the layers are named from the folder that has them all.
fn shorten(layers: &str) -> (PathBuf, String) {
    let paths: Vec<_> = layers.split(':').map(Path::new).collect();
    let has_all = |folder: &&Path| {
        paths
            .iter()
            .all(|it| it.starts_with(folder) && it != folder)
    };
    let folder = paths[0].ancestors().find(has_all).unwrap_or("/".as_ref());
    let short = |it: &&Path| it.strip_prefix(folder).unwrap_or(it).display().to_string();
    (
        folder.into(),
        paths.iter().map(short).collect::<Vec<_>>().join(":"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_are_named_from_their_common_folder() {
        assert_eq!(
            shorten("/s/12/fs:/s/1/fs"),
            ("/s".into(), "12/fs:1/fs".into())
        );
        assert_eq!(shorten("/s/1/fs"), ("/s/1".into(), "fs".into()));
    }
}
