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
const FOLDERS: Driver = ("CONFIG_VIRTIO_FS", "virtiofs");
const PCI: Driver = ("CONFIG_VIRTIO_PCI", "virtio_pci");
/// Without it the root is read-only.
const OVERLAY: Driver = ("CONFIG_OVERLAY_FS", "overlay");

/// The devices that not every guest has.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// A network card.
    pub network: bool,
    /// Shared folders.
    pub folders: bool,
    /// More devices than fit on MMIO.
    pub pci: bool,
}

pub fn has_overlay(kernel: &KernelFacts, modules: &[Module]) -> bool {
    kernel.built_in.contains(OVERLAY.0) || modules.iter().any(|it| it.name == OVERLAY.1)
}

fn not_built_in(kernel: &KernelFacts, drivers: &[Driver]) -> Vec<&'static str> {
    let lacking = drivers.iter().filter(|it| !kernel.built_in.contains(it.0));
    lacking.map(|(_, module)| *module).collect()
}

fn needed_modules(kernel: &KernelFacts, needs: Needs) -> Result<Vec<&'static str>> {
    if !kernel.built_in.contains("CONFIG_BLK_DEV_INITRD") {
        return Err(
            Error::new("it cannot take an initramfs").help("build it with CONFIG_BLK_DEV_INITRD=y")
        );
    }
    let mut names = not_built_in(kernel, &REQUIRED);
    for (is_needed, driver) in [
        (needs.network, NETWORK),
        (needs.folders, FOLDERS),
        (needs.pci, PCI),
    ] {
        names.extend(not_built_in(kernel, is_needed.then_some(driver).as_slice()));
    }
    Ok(names)
}

pub fn check_built_in(kernel: &KernelFacts, needs: Needs) -> Result<()> {
    match needed_modules(kernel, needs)?.join(", ") {
        names if names.is_empty() => Ok(()),
        names => Err(
            Error::new(format!("it needs modules, which are not signed: {names}"))
                .with_kind(ErrorKind::Unsupported)
                .help("publish a kernel that has them built in, as from kernels/build microvm"),
        ),
    }
}

/// Reads the modules from `named_folder`, else from where the kernel's package installs them.
pub fn modules_for(
    kernel: &KernelFacts,
    named_folder: Option<&Path>,
    needs: Needs,
) -> Result<Vec<Module>> {
    let (mut names, optional) = (
        needed_modules(kernel, needs)?,
        not_built_in(kernel, &[OVERLAY]),
    );
    if names.is_empty() && optional.is_empty() {
        return Ok(Vec::new());
    }
    let installed =
        || Path::new("/lib/modules").join(kernel.release.as_deref().unwrap_or("RELEASE"));
    let path = named_folder.map_or_else(installed, PathBuf::from);
    let folder = ModuleFolder::scan(&path);
    let help = "name the folder of this kernel's modules with --modules, or use a kernel that has them built in, as from kernels/build microvm";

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
