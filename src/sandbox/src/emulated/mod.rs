//! The emulated host: a QEMU whose KVM works, and that runs commands of this host.

mod apt;
mod bridge;
mod emulator;
mod hand_off;
pub mod host_kernel;
mod host_modules;
mod qemu;

use std::env;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

pub use bridge::{Bridge, Bridged, Offers};
pub use emulator::Emulator;
pub use hand_off::{HandOff, Task, received};
use host_kernel::HostKernel;
use jumpjack_base::TempFolder;
use jumpjack_error::Result;
use jumpjack_image::cache;
use jumpjack_init::protocol::{
    BootOptions, Drive, HostRoot, Network, Process, Root, Setup, disk_device,
};

use crate::folders::SharedFolders;
use crate::initramfs;
use crate::kernel::Needs;
use crate::session::{Forward, Session};
use crate::vm::Vm;

/// Folders that the emulated host mounts afresh, hiding the real ones.
const REPLACED_FOLDERS: [&str; 2] = ["/run", "/dev/shm"];

/// The settings of an emulated host.
#[derive(Default)]
pub struct EmulatedHost {
    /// Its processors.
    pub cpus: u8,
    /// Its memory.
    pub memory_mib: u32,
    /// Whether its clock counts instructions.
    pub counts_instructions: bool,
    /// The one folder whose changes reach the real host. The command starts there.
    pub writable_folder: Option<PathBuf>,
    /// Files that must be visible even if they lie in a replaced folder.
    pub needed_files: Vec<PathBuf>,
    /// TCP ports that lead to its loopback.
    pub forwards: Vec<Forward>,
    /// Sockets of the real host's that a [`Bridge`] can reach from there.
    pub offers: Option<Offers>,
    /// Images of the real host's. As disks, they take writes without their folders being shared.
    pub disks: Vec<Disk>,
    /// Without one, it has no network card.
    pub card: Option<Card>,
    /// Folders of the real host's, on virtio-fs.
    pub folders: SharedFolders,
}

/// A disk of the emulated host.
pub struct Disk {
    image: PathBuf,
    is_read_only: bool,
    /// Whether its content has to outlive the run.
    is_kept: bool,
}

/// Its network card.
pub struct Card {
    wire: Wire,
    mtu: i32,
}

/// The real host's end of that card.
pub enum Wire {
    /// An open TAP.
    Tap(OwnedFd),
    /// A datagram socket, with a frame in each message.
    Socket(OwnedFd),
}

impl EmulatedHost {
    /// Runs `command` there as a [`Session`], with our environment. QEMU's own files go in `folder`.
    pub fn run(self, command: Vec<OsString>, folder: TempFolder) -> Result<u8> {
        let emulator = Emulator::get()?;
        let needs = Needs {
            network: self.card.is_some(),
            folders: !self.folders.is_empty(),
            pci: true,
        };
        let kernel = HostKernel::get(!self.disks.is_empty(), needs)?;
        let options = BootOptions {
            uses_serial_port: true,
            is_traced: false,
        };
        initramfs::write(folder.path(), options, &kernel.modules)?;
        let temporary = folder.path().parent().expect("a new folder has a parent");
        let mut environment: Vec<_> = env::vars_os().collect();
        if self.is_shared(temporary) {
            // A shared folder can hold no sockets.
            environment.push(("TMPDIR".into(), "/dev/shm".into()));
        }
        let qemu = qemu::command(&emulator, &self, &kernel, folder.path());
        let socket = folder.path().join(qemu::SOCKET);
        let session = Session {
            setup: self.setup(temporary, kernel.module_folder),
            process: Process {
                command,
                environment,
                folder: self.writable_folder.map(Into::into),
                ..Process::default()
            },
            forwards: self.forwards,
            offers: self.offers,
            time_limit: None,
            helpers: self.folders.serve(folder.path())?,
            boot_files: Some(folder),
        };
        session.run(|| Vm::emulated_host(qemu, &socket))
    }

    fn is_shared(&self, path: &Path) -> bool {
        self.writable_folder.iter().any(|it| path.starts_with(it))
    }

    /// `temporary` is a folder of the real host's in which the command may make temporary files.
    fn setup(&self, temporary: &Path, module_folder: Option<PathBuf>) -> Setup {
        let mut scratch_folders: Vec<_> = Path::new("/tmp").canonicalize().into_iter().collect();
        // A `jumpjack run` in there needs a cache that it can write to.
        let cache = cache::folder().ok().and_then(|it| it.canonicalize().ok());
        let wanted = cache.into_iter().chain([temporary.into()]);
        scratch_folders.extend(wanted.filter(|folder| !self.is_shared(folder)));
        let is_hidden = |file: &&PathBuf| REPLACED_FOLDERS.iter().any(|it| file.starts_with(it));
        let hidden_files = self.needed_files.iter().filter(is_hidden);
        scratch_folders.extend(hidden_files.filter_map(|file| Some(file.parent()?.to_owned())));
        let drives = self.disks.iter().enumerate().map(|(index, disk)| Drive {
            device: disk_device(index),
            is_read_only: disk.is_read_only,
            mount_point: None,
        });
        Setup {
            root: Root::Host(HostRoot {
                scratch_folders: outermost(scratch_folders)
                    .into_iter()
                    .map(Into::into)
                    .collect(),
                writable_folder: self.writable_folder.clone().map(Into::into),
                module_folder: module_folder.map(Into::into),
            }),
            drives: drives.collect(),
            shares: self.folders.shares(),
            network: self.card.as_ref().map(|card| Network {
                mtu: card.mtu,
                ..Network::default()
            }),
            ..Setup::default()
        }
    }
}

/// Drops each folder that lies in another.
fn outermost(mut folders: Vec<PathBuf>) -> Vec<PathBuf> {
    folders.sort();
    folders.dedup_by(|later, earlier| later.starts_with(earlier));
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_folders_need_no_mount_of_their_own() {
        let folders = ["/tmp/a", "/tmp", "/tmp-2", "/tmp", "/run/a"].map(PathBuf::from);
        assert_eq!(
            outermost(folders.into()),
            ["/run/a", "/tmp", "/tmp-2"].map(PathBuf::from)
        );
    }
}
