//! What init finds in the initramfs, and how the host has it set the guest up.
//!
//! Paths are `OsString`s, because serde refuses a `PathBuf` that is not UTF-8.

use std::ffi::OsString;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

/// The file of the initramfs that holds the [`BootOptions`], in postcard's encoding.
pub const BOOT_OPTIONS_FILE: &str = "options";
/// The folder of the initramfs whose modules are loaded, in the order of their names.
pub const MODULES_FOLDER: &str = "modules";
/// In [`HostRoot::module_folder`]: lines of a name that the kernel may ask for, and the modules to load for it.
pub const MODULE_INDEX: &str = "index";
/// The host's vsock port that a microVM's init connects to.
pub const VSOCK_PORT: u32 = 1;
/// The 9p tag of the real host's root.
pub const ROOT_SHARE: &str = "root";
/// The 9p tag of the real host's one writable folder.
pub const WRITABLE_SHARE: &str = "writable";
/// The emulated host's TAP that is bridged to the user's.
pub const RELAYED_TAP: &str = "relayed";

/// What init must know before it can reach the host.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootOptions {
    /// The host is behind a virtio serial port, and not vsock.
    pub uses_serial_port: bool,
    /// Init writes [markers](crate::marker).
    pub is_traced: bool,
}

/// The guest's file systems and network.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// Where the root comes from.
    pub root: Root,
    /// Under [`Root::Disk`]: the device whose folders `upper` and `work` take the root's changes.
    /// Without one, they are kept in memory. Under [`Root::HardenedDisk`], its `upper` is `/tmp`.
    pub scratch: Option<String>,
    /// Under [`Root::HardenedDisk`]: the device with a function's code, for `/var/task`.
    pub task: Option<String>,
    /// Under [`Root::HardenedDisk`]: a replica's `/state`.
    pub state: Option<StateFolder>,
    /// The user's disks.
    pub drives: Vec<Drive>,
    /// The host's folders.
    pub shares: Vec<Share>,
    /// The first network card. Under [`Root::Host`] it is only bridged to [`RELAYED_TAP`].
    pub network: Option<Network>,
    /// Under [`Root::Disk`]: working folders to make, which cannot be done later without overlayfs.
    pub folders: Vec<OsString>,
}

/// The folder of a replica's [state](crate::state).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateFolder {
    /// In bytes.
    pub limit: u32,
    /// The user and the group of all that is in it.
    pub owner: (u32, u32),
}

/// A guest's root file system.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Root {
    /// The first disk, made writable by an overlay.
    #[default]
    Disk,
    /// The first disk, for untrusted code: it is read-only, no process can gain privileges, and the
    /// kernel hides its layout from all but root.
    HardenedDisk,
    /// The real host's root, for the emulated host.
    Host(HostRoot),
    /// None but the roots of a pod's containers. The rest of the setup is not used.
    Pod(super::PodNetwork),
}

/// The parts of the real host's root that are more than read-only.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostRoot {
    /// Folders that take changes, but only in memory.
    pub scratch_folders: Vec<OsString>,
    /// The place of [`WRITABLE_SHARE`].
    pub writable_folder: Option<OsString>,
    /// The folder of the modules that are loaded on demand.
    pub module_folder: Option<OsString>,
}

/// A disk of the user's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drive {
    /// From [`disk_device`].
    pub device: String,
    /// Whether the device refuses writes.
    pub is_read_only: bool,
    /// Where init mounts it.
    pub mount_point: Option<OsString>,
}

/// A folder of the host's, on virtio-fs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The device's tag.
    pub tag: String,
    /// Whether the host refuses writes.
    pub is_read_only: bool,
    /// Where init mounts it.
    pub mount_point: OsString,
}

/// The device of a guest's disk, counting from 0.
pub fn disk_device(index: usize) -> String {
    let letter = ('a'..='z').nth(index).expect("no guest has more disks");
    format!("/dev/vd{letter}")
}

/// The settings of a network card.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// The MTU of the host's end.
    pub mtu: i32,
    /// Without one, the card is only brought up.
    pub address: Option<Ipv4Net>,
    /// The default route.
    pub gateway: Option<Ipv4Addr>,
    /// If there are any, they replace the root's.
    pub name_servers: Vec<Ipv4Addr>,
    /// Lines that follow those in `resolv.conf`.
    pub resolver_settings: String,
    /// Names to add to `/etc/hosts`.
    pub hosts: Vec<(Ipv4Addr, String)>,
}
