//! The monitor's configuration file. Its relative paths are in the scratch folder.

use std::path::Path;

use jumpjack_error::{Error, Result};
use jumpjack_init::job::{RELAYED_TAP, disk_device};
use serde_json::{Value, json};

use super::seed::Seed;
use super::{Attachments, Options};
use crate::emulate::emulator;
use crate::initramfs;

pub const FILE: &str = "config.json";
pub const VSOCK_SOCKET: &str = "vsock";

/// A panic or a reboot ends the monitor at once. The console takes only errors, because each of
/// its bytes costs an exit from the guest, and there is no keyboard to spend time probing for.
const BOOT_ARGS: &str = "console=ttyS0 quiet reboot=k panic=-1 \
                         i8042.noaux i8042.nomux i8042.nokbd swiotlb=noforce noreplace-smp";

pub fn build(
    options: &Options,
    seed: Option<&Seed>,
    kernel: &Path,
    attached: &Attachments,
    is_emulated: bool,
) -> Result<String> {
    let extra_words = options.boot_args.as_deref().unwrap_or_default();
    let workarounds = emulator::guest_args(is_emulated)?;
    let mut boot_source = json!({
        "kernel_image_path": text(kernel)?,
        "initrd_path": initramfs::FILE,
        "boot_args": format!("{BOOT_ARGS}{workarounds} {extra_words}").trim_end(),
        "randomization": options.randomization.name(),
        // Init then restricts /proc/kallsyms to root.
        "expose_symbols": true,
    });
    if let Some(seed) = seed {
        boot_source["randomization_seed"] = seed.digits().into();
    }
    let mut config = json!({
        "boot-source": boot_source,
        "drives": drives(attached, is_emulated)?,
        "machine-config": { "vcpu_count": options.cpus, "mem_size_mib": options.memory.mib },
        "vsock": { "guest_cid": 3, "uds_path": VSOCK_SOCKET },
    });
    if let Some(uplink) = &attached.uplink {
        config["network-interfaces"] = json!([{
            "iface_id": "eth0",
            "host_dev_name": if is_emulated { RELAYED_TAP } else { &uplink.tap.name },
            "guest_mac": uplink.guest_mac(),
        }]);
    }
    Ok(config.to_string())
}

fn drives(attached: &Attachments, is_emulated: bool) -> Result<Vec<Value>> {
    // Not the root device: init mounts it, once it has loaded the drivers. The launcher holds the locks.
    let mut drives = vec![json!({
        "drive_id": "root",
        "path_on_host": text(&attached.root.disk)?,
        "is_root_device": false,
        "is_read_only": true,
        "shared": true,
    })];
    for (index, drive) in attached.drives.iter().enumerate() {
        // The emulated host has the user's images as disks of its own.
        let disk = disk_device(index);
        drives.push(json!({
            "drive_id": format!("drive{}", index + 1),
            "path_on_host": text(if is_emulated { &disk } else { &drive.path })?,
            "is_root_device": false,
            "is_read_only": drive.is_read_only,
            "shared": true,
        }));
    }
    Ok(drives)
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::new(format!(
            "the path {path:?} is not UTF-8, as the monitor's JSON must be"
        ))
        .help("rename the file or its folder")
    })
}
