//! The emulated host's kernel: one built for the purpose, else Debian's, fetched once.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_error::{Context, Error, Result};

use crate::child::output_of;
use crate::modules::{Module, ModuleFolder};
use crate::places;
use crate::scratch::Scratch;
use crate::terminal::say;

/// What the emulated host needs, where it is not built in. The cloud flavour has no 9p.
const MODULES: [&str; 7] = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "kvm_amd",
    "tun",
];
const DISK_MODULE: &str = "virtio_blk";
const NETWORK_MODULE: &str = "virtio_net";
const META_PACKAGES: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];
const CACHE_FOLDER: &str = "emulated-host";
/// Count this up when what is kept of the package changes.
const KEPT_FOLDER: &str = "debian-2";
const IMAGE: &str = "vmlinuz";

pub struct HostKernel {
    pub image: PathBuf,
    pub modules: Vec<Module>,
}

impl HostKernel {
    pub fn get(has_disks: bool, has_network: bool) -> Result<Self> {
        if let Ok(image) = places::HOST_KERNEL.find() {
            return Ok(Self {
                image,
                modules: Vec::new(),
            });
        }
        let folder = kept_folder()?;
        if !folder.exists() {
            fetch(&folder)
                .context(|| "cannot fetch a kernel for the emulated host")
                .help("run apt-get update, or build one with kernels/build host")?;
        }
        let modules = read_modules(&folder, has_disks, has_network)
            .help(&format!("remove {folder:?} to fetch it again"))?;
        Ok(Self {
            image: folder.join(IMAGE),
            modules,
        })
    }
}

/// The kernel that would be used, if there is one yet.
pub fn present() -> Option<PathBuf> {
    (places::HOST_KERNEL.find().ok())
        .or_else(|| Some(kept_folder().ok()?.join(IMAGE)).filter(|image| image.exists()))
}

/// The package that would be fetched.
pub fn debian_package() -> Result<String> {
    let behind = |meta| {
        let text = output_of(Command::new("apt-cache").args(["depends", meta])).ok()?;
        (text
            .lines()
            .filter_map(|line| line.trim().strip_prefix("Depends: ")))
        .find(|package| package.starts_with("linux-image-"))
        .map(str::to_owned)
    };
    META_PACKAGES.into_iter().find_map(behind).ok_or_else(|| {
        Error::new("apt does not have Debian's kernel")
            .help("on Debian, run apt-get update; elsewhere, build one with kernels/build host")
    })
}

fn kept_folder() -> Result<PathBuf> {
    Ok(places::cache()?.join(CACHE_FOLDER).join(KEPT_FOLDER))
}

fn read_modules(folder: &Path, has_disks: bool, has_network: bool) -> Result<Vec<Module>> {
    let modules = ModuleFolder::scan(folder);
    let names: Vec<_> = MODULES
        .into_iter()
        .chain(has_disks.then_some(DISK_MODULE))
        .chain(has_network.then_some(NETWORK_MODULE))
        .filter(|name| modules.has(name))
        .collect();
    modules.read(&names)
}

fn fetch(destination: &Path) -> Result<()> {
    let cache = places::cache_folder(CACHE_FOLDER)?;
    // Of several launchers, one downloads and the others wait for it.
    let lock = File::open(&cache)?;
    lock.lock()?;
    if destination.exists() {
        return Ok(());
    }
    let package = debian_package()?;
    say(format_args!(
        "jumpjack: fetching {package} for the emulated host, once, into {cache:?}"
    ));
    let scratch = Scratch::under(&cache)?;
    let unpacked = download(&package, scratch.path())?;

    let kept = scratch.path().join("kept");
    fs::create_dir(&kept)?;
    let release = package.trim_start_matches("linux-image-");
    fs::rename(
        unpacked.join(format!("boot/vmlinuz-{release}")),
        kept.join(IMAGE),
    )
    .context(|| format!("{package} holds no kernel"))?;
    for module in read_modules(&unpacked, true, true)? {
        fs::write(kept.join(format!("{}.ko", module.name)), module.image)?;
    }
    for entry in fs::read_dir(&kept)? {
        File::open(entry?.path())?.sync_all()?;
    }
    Ok(fs::rename(kept, destination)?)
}

/// Returns the folder of the package's files.
fn download(package: &str, folder: &Path) -> Result<PathBuf> {
    output_of(
        Command::new("apt-get")
            .args(["download", "-qq", package])
            .current_dir(folder),
    )?;
    let archive = fs::read_dir(folder)?.next();
    let archive = archive.ok_or_else(|| Error::new("apt-get downloaded nothing"))??;
    let unpacked = folder.join("unpacked");
    output_of(
        Command::new("dpkg-deb")
            .arg("--extract")
            .arg(archive.path())
            .arg(&unpacked),
    )?;
    Ok(unpacked)
}
