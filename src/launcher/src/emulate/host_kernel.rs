//! The emulated host's kernel: one built for the purpose, else Debian's, fetched once.

use std::env::{self, VarError};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::prepare::unpack;
use jumpjack_rando::{BzImage, CommandLine, InputFile};

use crate::child::output_of;
use crate::kernel::output::{PUBLIC, write_whole};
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
const UNPACKED_IMAGE: &str = "vmlinux";

/// `no_timer_check`: that check measures time, and on a busy host fails for no fault of the timer.
const BOOT_ARGS: &str = "console=ttyS0 quiet panic=-1 no_timer_check";
const ARGS_VARIABLE: &str = "JUMPJACK_EMULATED_HOST_ARGS";
/// Linux takes 2047 bytes, and drops the rest without a word.
const MAX_ARGS_BYTES: usize = 1900;

pub struct HostKernel {
    pub image: PathBuf,
    pub modules: Vec<Module>,
    pub command_line: CommandLine,
}

impl HostKernel {
    pub fn get(has_disks: bool, has_network: bool) -> Result<Self> {
        let command_line = command_line()?;
        if let Ok(image) = places::HOST_KERNEL.find() {
            return Ok(Self {
                image,
                modules: Vec::new(),
                command_line,
            });
        }
        let folder = kept_folder()?;
        if !folder.exists() {
            fetch(&folder)
                .context(|| "cannot fetch a kernel for the emulated host")
                .help("run apt-get update, or build one with kernels/build host")?;
        }
        let way_out = format!("remove {folder:?} to fetch it again");
        let modules = read_modules(&folder, has_disks, has_network).help(&way_out)?;
        // The kernel's own loader takes seconds under emulation, and only KASLR needs it.
        let image = if command_line.has_flag("nokaslr") {
            unpacked_in(&folder).help(&way_out)?
        } else {
            folder.join(IMAGE)
        };
        Ok(Self {
            image,
            modules,
            command_line,
        })
    }
}

fn command_line() -> Result<CommandLine> {
    let refusal = |cause: &str| {
        Error::new(format!("{ARGS_VARIABLE} {cause}"))
            .help("set it to words for the emulated host's kernel, or unset it")
    };
    let words = match env::var(ARGS_VARIABLE) {
        Ok(words) => words,
        Err(VarError::NotPresent) => String::new(),
        Err(VarError::NotUnicode(_)) => return Err(refusal("is not UTF-8")),
    };
    if words.len() > MAX_ARGS_BYTES {
        let length = words.len();
        return Err(refusal(&format!(
            "has {length} bytes, and the limit is {MAX_ARGS_BYTES}"
        )));
    }
    Ok(CommandLine::new(format!("{BOOT_ARGS} {words}").trim_end()))
}

/// QEMU starts this at its PVH entry, which Debian's kernels have.
fn unpacked_in(folder: &Path) -> Result<PathBuf> {
    let path = folder.join(UNPACKED_IMAGE);
    if !path.exists() {
        let file = InputFile::open(folder.join(IMAGE))?;
        let payload = BzImage::read(&file)?.payload();
        let mut packed =
            vec![0; usize::try_from(payload.end - payload.start).expect("it has 64 bits")];
        file.read_at(&mut packed, payload.start)?;
        write_whole(&path, &unpack(&packed)?, PUBLIC)?;
    }
    Ok(path)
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
