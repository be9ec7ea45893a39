//! The modules that a kernel needs before init can reach its disk and the host.

use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result};

use super::modules::{Module, ModuleFolder};
use super::prepared::KernelFacts;

/// A configuration option, and the module that it makes when it is not built in.
type Driver = (&'static str, &'static str);

const REQUIRED: [Driver; 4] = [
    ("CONFIG_VIRTIO_MMIO", "virtio_mmio"),
    ("CONFIG_VIRTIO_BLK", "virtio_blk"),
    ("CONFIG_VIRTIO_VSOCKETS", "vmw_vsock_virtio_transport"),
    ("CONFIG_EXT4_FS", "ext4"),
];
const NETWORK: Driver = ("CONFIG_VIRTIO_NET", "virtio_net");
/// Without it the root is read-only.
const OPTIONAL: [Driver; 1] = [("CONFIG_OVERLAY_FS", "overlay")];

/// Reads the modules from `named_folder`, else from where the kernel's package installs them.
pub fn modules_for(
    kernel: &KernelFacts,
    named_folder: Option<&Path>,
    has_network: bool,
) -> Result<Vec<Module>> {
    if !kernel.built_in.contains("CONFIG_BLK_DEV_INITRD") {
        return Err(
            Error::new("it cannot take an initramfs").help("build it with CONFIG_BLK_DEV_INITRD=y")
        );
    }
    let not_built_in = |drivers: &[Driver]| -> Vec<&str> {
        let lacking = drivers.iter().filter(|it| !kernel.built_in.contains(it.0));
        lacking.map(|(_, module)| *module).collect()
    };
    let (mut names, optional) = (not_built_in(&REQUIRED), not_built_in(&OPTIONAL));
    if has_network {
        names.extend(not_built_in(&[NETWORK]));
    }
    if names.is_empty() && optional.is_empty() {
        return Ok(Vec::new());
    }
    let installed =
        || Path::new("/lib/modules").join(kernel.release.as_deref().unwrap_or("RELEASE"));
    let path = named_folder.map_or_else(installed, PathBuf::from);
    let folder = ModuleFolder::scan(&path);
    let help = "name the folder of this kernel's modules with --modules";

    let missing: Vec<_> = (names.iter().copied().filter(|it| !folder.has(it))).collect();
    if !missing.is_empty() {
        let cause = format!(
            "it needs modules that are not in {path:?}: {}",
            missing.join(", ")
        );
        return Err(Error::new(cause).with_kind(ErrorKind::NotFound).help(help));
    }
    names.extend(optional.into_iter().filter(|name| folder.has(name)));
    let modules = folder.read(&names).help(help)?;
    (modules.iter().try_for_each(|it| check_release(it, kernel))).help(help)?;
    Ok(modules)
}

fn check_release(module: &Module, kernel: &KernelFacts) -> Result<()> {
    match (module.release(), kernel.release.as_deref()) {
        (Some(theirs), Some(ours)) if theirs != ours => Err(Error::new(format!(
            "it is Linux {ours}, but the module {} is for {theirs}",
            module.name
        ))),
        _ => Ok(()),
    }
}
