//! What can be told about a kernel from its image alone.

use std::path::Path;

use memchr::memmem;

use super::Vmlinux;
use crate::error::Result;

/// A kernel option that matters under this monitor.
#[derive(Debug, PartialEq, Eq)]
pub struct ConfigOption {
    /// Its name in the kernel's configuration.
    pub name: &'static str,
    /// What a guest needs it for.
    pub needed_for: &'static str,
    /// Text that only this option puts in the image. Few kernels carry their configuration.
    signature: &'static [u8],
}

const fn option(
    name: &'static str,
    needed_for: &'static str,
    signature: &'static [u8],
) -> ConfigOption {
    ConfigOption {
        name,
        needed_for,
        signature,
    }
}

/// The options that [`Facts`] looks for.
pub const OPTIONS: &[ConfigOption] = &[
    option("CONFIG_KVM_GUEST", "the paravirtual clock", b"kvm-clock\0"),
    option(
        "CONFIG_ACPI",
        "finding CPUs and devices, and poweroff",
        b"LNXSYSTM\0",
    ),
    option(
        "CONFIG_PCI",
        "starting ACPI, even with no PCI device",
        b"pci_bus\0",
    ),
    option(
        "CONFIG_X86_MPPARSE",
        "finding CPUs without ACPI",
        b"update_mptable\0",
    ),
    option("CONFIG_SERIAL_8250", "the console", b"serial8250\0"),
    option(
        "CONFIG_BLK_DEV_INITRD",
        "an initrd, and `jumpjack run`",
        b"TRAILER!!!\0",
    ),
    option(
        "CONFIG_DEVTMPFS",
        "/dev, and `jumpjack run`",
        b"kdevtmpfs\0",
    ),
    option(
        "CONFIG_VIRTIO_MMIO",
        "every virtio device",
        b"virtio-mmio\0",
    ),
    option(
        "CONFIG_VIRTIO_MMIO_CMDLINE_DEVICES",
        "finding virtio devices without ACPI",
        b"virtio-mmio-cmdline\0",
    ),
    option("CONFIG_VIRTIO_BLK", "drives", b"virtio_blk.queue_depth\0"),
    option("CONFIG_VIRTIO_NET", "networking", b"virtio_net.napi_tx\0"),
    option(
        "CONFIG_VIRTIO_VSOCKETS",
        "vsock, and `jumpjack run`",
        b"vmw_vsock_virtio_transport\0",
    ),
    option(
        "CONFIG_EXT4_FS",
        "the root of `jumpjack run`",
        b"ext4-rsv-conversion\0",
    ),
    option(
        "CONFIG_OVERLAY_FS",
        "a writable root in `jumpjack run`",
        b"trusted.overlay.\0",
    ),
    option(
        "CONFIG_VIRTIO_FS",
        "shared folders",
        b"virtio-fs: tag <%s> not found",
    ),
    option("CONFIG_VIRTIO_PCI", "devices on PCI", b"virtio-pci\0"),
    option(
        "CONFIG_PVPANIC_MMIO",
        "telling the monitor of a panic",
        b"pvpanic-mmio\0",
    ),
];

/// A kernel's release and built-in options.
#[derive(Debug)]
#[non_exhaustive]
pub struct Facts {
    /// As `uname -r` gives it.
    pub release: Option<String>,
    /// Those of [`OPTIONS`] that are built in; the others are modules or missing.
    pub built_in: Vec<&'static ConfigOption>,
}

impl Facts {
    /// Looks into a vmlinux, prepared or not, or a bzImage.
    pub fn read(path: &Path) -> Result<Self> {
        let kernel = Vmlinux::open(path)?;
        let is_built_in =
            |option: &&ConfigOption| memmem::find(&kernel.loaded, option.signature).is_some();
        Ok(Self {
            release: kernel.release(),
            built_in: OPTIONS.iter().filter(is_built_in).collect(),
        })
    }
}
