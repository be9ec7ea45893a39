//! The one folder that a pod's guest sees of the host. Each root and volume is a mount in it.
//!
//! The mounts are in a namespace of their own, so none outlives the pod, and nobody who removes a
//! bundle can reach a volume through one. The folder itself is read-only to the guest, which could
//! otherwise plant a link where the next mount is to go.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use containerd_shim_protos::api::Mount;
use jumpjack_error::{Context, Result};
use jumpjack_sandbox::child;
use jumpjack_sandbox::protocol::RUNTIME;
use rustix::fs::{AtFlags, CWD, FileType, Mode, mkdirat, mknodat, unlinkat};
use rustix::mount::{
    self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::thread::UnshareFlags;

use super::{mounts, namespace};
use crate::spec::{Source, refusal};

const KERNEL_FILE_SYSTEMS: [i64; 4] = [
    libc::PROC_SUPER_MAGIC,
    libc::SYSFS_MAGIC,
    libc::CGROUP2_SUPER_MAGIC,
    libc::DEVPTS_SUPER_MAGIC,
];

/// A source's device and inode, and how it is mounted.
type Identity = (u64, u64, [bool; 3]);

pub struct Share {
    pub folder: PathBuf,
    namespace: File,
    /// The same folder, by a mount that only we have.
    writable: OwnedFd,
    entries: BTreeMap<String, Entry>,
    last: u64,
}

struct Entry {
    /// Containers that mount the same thing get the same entry, and so share its locks and sockets.
    identity: Option<Identity>,
    users: usize,
    is_folder: bool,
}

impl Share {
    /// Makes `folder`, with the program `runtime` in it.
    pub fn new(folder: PathBuf, runtime: PathBuf) -> Result<Self> {
        fs::create_dir(&folder)?;
        let mount_folder = || -> io::Result<_> {
            mount::mount_change(
                "/",
                MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
            )?;
            mount::mount("tmpfs", &folder, "tmpfs", MountFlags::empty(), c"mode=755")?;
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            let writable = mount::open_tree(CWD, &folder, flags)?;
            mount::mount_remount(&folder, MountFlags::BIND | MountFlags::RDONLY, "")?;
            // So virtiofsd, which makes a namespace of its own, sees later mounts.
            mount::mount_change(&folder, MountPropagationFlags::SHARED)?;
            Ok(writable)
        };
        let (namespace, writable) = namespace::apart(|| {
            namespace::unshare(UnshareFlags::NEWNS)?;
            let writable = mount_folder().context(|| "cannot mount the shared folder")?;
            Ok((namespace::current("mnt")?, writable))
        })?;
        let share = Self {
            folder,
            namespace,
            writable,
            entries: BTreeMap::new(),
            last: 0,
        };
        let source = Source {
            path: runtime,
            is_read_only: true,
            is_recursive: false,
            follows_mounts: false,
        };
        share.attach(RUNTIME, false, |target| {
            move_to(&mounts::copy_of(&source)?, target)
        })?;
        Ok(share)
    }

    /// The child starts where the folder has its mounts.
    pub fn show_to(&self, command: &mut Command) -> Result<()> {
        child::enter(command, self.namespace.try_clone()?.into());
        Ok(())
    }

    /// Gives the name of its entry.
    pub fn add(&mut self, source: &Source) -> Result<String> {
        let copy = mounts::copy_of(source)?;
        let status = copy.metadata()?;
        let way_out = "mount only files and folders, or use another runtime for this one";
        if !status.is_dir() && !status.is_file() {
            return Err(refusal("the host's devices, sockets or FIFOs", way_out));
        }
        let kind = rustix::fs::fstatfs(&copy).map_err(io::Error::from)?.f_type;
        let is_devices =
            status.is_dir() && fs::metadata("/dev").is_ok_and(|it| it.dev() == status.dev());
        let is_root =
            fs::metadata("/").is_ok_and(|it| (it.dev(), it.ino()) == (status.dev(), status.ino()));
        if KERNEL_FILE_SYSTEMS.contains(&kind) || is_devices || is_root {
            return Err(refusal(
                "the host's /proc, /sys or /dev, or its whole root",
                way_out,
            ));
        }
        let how = [
            source.is_read_only,
            source.is_recursive,
            source.follows_mounts,
        ];
        let identity = Some((status.dev(), status.ino(), how));
        if let Some((name, entry)) = self.entries.iter_mut().find(|it| it.1.identity == identity) {
            entry.users += 1;
            return Ok(name.clone());
        }
        self.insert(identity, status.is_dir(), |target| move_to(&copy, target))
    }

    /// As [`Share::add`], for what a snapshotter has made.
    pub fn add_root(&mut self, root: &Mount) -> Result<String> {
        match mounts::as_source(root) {
            Some(source) => self.add(&source),
            None => self.insert(None, true, |target| mounts::mount_root(root, target)),
        }
    }

    /// No name is used twice, since the guest may remember what it stood for.
    fn insert(
        &mut self,
        identity: Option<Identity>,
        is_folder: bool,
        mount: impl FnOnce(&Path) -> Result<()> + Send,
    ) -> Result<String> {
        self.last += 1;
        let name = self.last.to_string();
        self.attach(&name, is_folder, mount)?;
        self.entries.insert(
            name.clone(),
            Entry {
                identity,
                users: 1,
                is_folder,
            },
        );
        Ok(name)
    }

    fn attach(
        &self,
        name: &str,
        is_folder: bool,
        mount: impl FnOnce(&Path) -> Result<()> + Send,
    ) -> Result<()> {
        match is_folder {
            true => mkdirat(&self.writable, name, Mode::empty()),
            false => mknodat(
                &self.writable,
                name,
                FileType::RegularFile,
                Mode::empty(),
                0,
            ),
        }
        .map_err(io::Error::from)?;
        namespace::within(&self.namespace, || mount(&self.folder.join(name)))
            .inspect_err(|_| drop(self.unlink(name, is_folder)))
    }

    fn unlink(&self, name: &str, is_folder: bool) -> io::Result<()> {
        let flags = if is_folder {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        Ok(unlinkat(&self.writable, name, flags)?)
    }

    /// Ends one use of each entry, and gives those whose last that was.
    pub fn release(&mut self, names: &[String]) -> Result<Vec<String>> {
        let released = names
            .iter()
            .map(|name| Ok(self.release_one(name)?.then(|| name.clone())));
        // All are tried, even after one has failed.
        let released: Vec<_> = released.filter_map(Result::transpose).collect();
        released.into_iter().collect()
    }

    fn release_one(&mut self, name: &str) -> Result<bool> {
        let entry = self.entries.get_mut(name).expect("it has been added");
        entry.users -= 1;
        if entry.users > 0 {
            return Ok(false);
        }
        let (is_folder, path) = (entry.is_folder, self.folder.join(name));
        self.entries.remove(name);
        let unmount = || Ok(mount::unmount(path, UnmountFlags::DETACH).map_err(io::Error::from)?);
        namespace::within(&self.namespace, unmount).context(|| "cannot unmount a volume")?;
        self.unlink(name, is_folder)?;
        Ok(true)
    }
}

fn move_to(copy: &File, target: &Path) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    Ok(mount::move_mount(copy, "", CWD, target, flags).map_err(io::Error::from)?)
}
