//! A microVM's settings, in the API's own types.

use std::borrow::Cow;
use std::path::PathBuf;

use jumpjack_api::Description;
use jumpjack_api::bodies::{
    BalloonBody, CacheType, DriveBody, InterfaceBody, SharedFolderBody, VsockBody,
};
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_init::protocol::{Share, disk_device};
use jumpjack_nbd::Uri;
use serde::{Deserialize, Serialize};

use crate::kernel::Randomization;
use crate::network::Uplink;

/// The vsock device's socket, in the monitor's folder.
pub const VSOCK_SOCKET: &str = "vsock";

pub(crate) const SCRATCH_ID: &str = "scratch";

/// A panic or a reboot ends the monitor at once. The console takes only errors, because each of
/// its bytes costs an exit from the guest, and there is no keyboard to spend time probing for.
const BOOT_ARGS: &str =
    "quiet reboot=k panic=-1 i8042.noaux i8042.nomux i8042.nokbd swiotlb=noforce noreplace-smp";

/// Whether a guest has a serial console.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Console {
    /// Its last lines are kept, to explain a failure.
    Kept,
    /// It has none, since a panic's trace would give the layout away.
    Absent,
}

/// A microVM that init can run in. Relative paths are in the monitor's folder.
#[derive(Clone, Serialize, Deserialize)]
pub struct VmConfig {
    /// The monitor's config file. It may hold a seed.
    pub description: Description,
    /// Whether the monitor serves [its API](crate::Vm::api).
    pub has_api: bool,
    /// Whether the devices are on PCI, which has room for more than MMIO.
    pub has_pci: bool,
    /// The places in the list of the drives whose paths are sockets of NBD servers.
    pub served: Vec<usize>,
    pub(crate) console: Console,
}

impl VmConfig {
    /// One with vsock and no other device, and without an API.
    pub fn new(kernel: PathBuf, initramfs: PathBuf, console: Console) -> Self {
        let mut description = Description::default();
        let serial = match console {
            Console::Kept => "console=ttyS0",
            Console::Absent => "8250.nr_uarts=0",
        };
        let source = &mut description.boot_source;
        (source.kernel_image_path, source.initrd_path) = (kernel, Some(initramfs));
        source.boot_args = Some(format!("{serial} {BOOT_ARGS}"));
        description.vsock = Some(VsockBody {
            guest_cid: 3,
            uds_path: VSOCK_SOCKET.into(),
            ..VsockBody::default()
        });
        Self {
            description,
            has_api: false,
            has_pci: false,
            served: Vec::new(),
            console,
        }
    }

    /// Sets the number of vCPUs and the memory.
    pub fn set_size(&mut self, vcpus: u8, memory_mib: u32) {
        let machine = &mut self.description.machine_config;
        (machine.vcpu_count, machine.mem_size_mib) = (vcpus.into(), memory_mib.into());
    }

    /// Sets how the kernel's layout is randomized.
    pub fn set_randomization(&mut self, mode: Randomization) {
        self.description.boot_source.randomization = Some(mode.name().into());
    }

    /// Has the guest give back to the host the memory that it frees.
    pub fn return_free_memory(&mut self) {
        self.description.balloon = Some(BalloonBody {
            amount_mib: 0,
            deflate_on_oom: false,
            stats_polling_interval_s: 0,
            free_page_hinting: false,
            free_page_reporting: true,
        });
    }

    /// Appends words to the kernel's command line.
    pub fn add_boot_args(&mut self, words: &str) {
        if let Some(line) = self.boot_args() {
            *line = format!("{line} {words}").trim_end().into();
        }
    }

    pub(crate) fn boot_args(&mut self) -> Option<&mut String> {
        self.description.boot_source.boot_args.as_mut()
    }

    /// Adds the next disk. The first is the root, which init mounts once it has loaded the drivers.
    pub fn add_drive(&mut self, image: PathBuf, is_read_only: bool) -> &mut DriveBody {
        let drives = &mut self.description.drives;
        drives.push(DriveBody {
            drive_id: match drives.len() {
                0 => "root".into(),
                number => format!("drive{number}"),
            },
            path_on_host: Some(image),
            is_read_only: Some(is_read_only),
            ..DriveBody::default()
        });
        drives.last_mut().expect("one was added")
    }

    /// Adds the [scratch disk](crate::Scratch) as the next disk, and returns its device in the guest.
    pub fn add_scratch(&mut self, path: PathBuf) -> String {
        let device = disk_device(self.description.drives.len());
        let drive = self.add_drive(path, false);
        (drive.drive_id, drive.shared) = (SCRATCH_ID.into(), Some(true));
        drive.cache_type = Some(CacheType::Unsafe);
        device
    }

    /// Gives the guest its network card.
    pub fn set_uplink(&mut self, uplink: &Uplink) {
        self.description.network_interfaces.clear();
        self.add_card(uplink.tap.clone(), uplink.guest_mac());
    }

    /// Adds the next network card.
    pub fn add_card(&mut self, tap: String, guest_mac: Option<String>) {
        let cards = &mut self.description.network_interfaces;
        cards.push(InterfaceBody {
            iface_id: format!("eth{}", cards.len()),
            host_dev_name: tap,
            guest_mac,
            ..InterfaceBody::default()
        });
    }

    /// Adds a folder, whose [server](crate::folders::SharedFolders::serve) listens in the monitor's folder.
    pub fn add_share(&mut self, share: &Share) {
        self.description.shared_folders.push(SharedFolderBody {
            id: share.tag.clone(),
            socket: share.tag.clone().into(),
        });
    }

    /// Those of the drives' NBD servers.
    pub fn sockets(&self) -> impl Iterator<Item = &PathBuf> {
        (self.served.iter()).flat_map(|&place| &self.description.drives[place].path_on_host)
    }

    /// The files that the monitor opens, each with a name of its own.
    pub(crate) fn files(&mut self) -> impl Iterator<Item = (&str, &mut PathBuf)> {
        let (boot_source, drives) = (
            &mut self.description.boot_source,
            &mut self.description.drives,
        );
        let boot = [
            ("kernel", Some(&mut boot_source.kernel_image_path)),
            ("initramfs", boot_source.initrd_path.as_mut()),
        ];
        let drives = (drives.iter_mut()).map(|it| (&*it.drive_id, it.path_on_host.as_mut()));
        (boot.into_iter().chain(drives)).filter_map(|(name, path)| Some((name, path?)))
    }

    /// The monitor's config file.
    pub(crate) fn to_json(&self) -> Result<Vec<u8>> {
        let mut description = Cow::Borrowed(&self.description);
        for &place in &self.served {
            let path = &mut description.to_mut().drives[place].path_on_host;
            let (export, socket) = (String::new(), path.take().unwrap_or_default());
            *path = Some(Uri { export, socket }.to_string().into());
        }
        serde_json::to_vec(&description).map_err(Error::new)
    }

    pub(crate) fn check_paths(&mut self) -> Result<()> {
        let Some((_, path)) = self.files().find(|(_, path)| path.to_str().is_none()) else {
            return Ok(());
        };
        let cause = format!("the path {path:?} is not UTF-8, as the monitor's JSON must be");
        Err((Error::new(cause).with_kind(ErrorKind::Invalid)).help("rename the file or its folder"))
    }
}
