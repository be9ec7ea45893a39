//! The emulated host's kernel: one that is named, else one built for the purpose, else Debian's,
//! fetched once.

use std::env::{self, VarError};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_base::output::{PUBLIC, write_atomically};
use jumpjack_base::{InputFile, path_from_env};
use jumpjack_error::{Context, Error, Result};
use jumpjack_image::cache::EMULATED_HOST;
use jumpjack_rando::prepare::unpack;
use jumpjack_rando::{BzImage, CommandLine};
use sha2::{Digest, Sha256};

use super::apt::{self, Lists};
use super::host_modules;
use crate::child::output_of;
use crate::kernel::Needs;
use crate::kernel::modules::{Module, ModuleFolder};
use crate::places;
use crate::terminal::say;

const META_PACKAGES: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];
/// Names a folder with `vmlinuz` and `modules` in it.
const KERNEL_VARIABLE: &str = "JUMPJACK_EMULATED_HOST_KERNEL";
/// Count this up when what is kept of a kernel changes.
const KEPT_FOLDER: &str = "debian-4";
const IMAGE: &str = "vmlinuz";
const UNPACKED_IMAGE: &str = "vmlinux";

/// `no_timer_check`: that check measures time, and on a busy host fails for no fault of the timer.
const BOOT_ARGS: &str = "console=ttyS0 quiet panic=-1 no_timer_check";
const ARGS_VARIABLE: &str = "JUMPJACK_EMULATED_HOST_ARGS";
/// Linux takes 2047 bytes, and drops the rest without a word.
const MAX_ARGS_BYTES: usize = 1900;

pub(super) struct HostKernel {
    pub image: PathBuf,
    pub modules: Vec<Module>,
    /// Holds the modules that are loaded on demand.
    pub module_folder: Option<PathBuf>,
    pub command_line: CommandLine,
}

impl HostKernel {
    pub fn get(has_disks: bool, needs: Needs) -> Result<Self> {
        let command_line = command_line()?;
        let folder = if let Some(named) = path_from_env(KERNEL_VARIABLE) {
            keep_named(&named)
                .context(|| format!("cannot use {named:?} as the emulated host's kernel"))
                .help(&format!(
                    "set {KERNEL_VARIABLE} to what kernels/debian SERIES --generic prints, or unset it"
                ))?
        } else if let Ok(image) = places::HOST_KERNEL.find() {
            return Ok(Self {
                image,
                modules: Vec::new(),
                module_folder: None,
                command_line,
            });
        } else {
            keep_debians()
                .context(|| "cannot fetch a kernel for the emulated host")
                .help("run apt-get update, or build one with kernels/build host")?
        };
        let way_out = format!("remove {folder:?} to fetch it again");
        let modules =
            host_modules::at_boot(&ModuleFolder::scan(&folder), has_disks, needs).help(&way_out)?;
        // The kernel's own loader takes seconds under emulation, and only KASLR needs it.
        let image = if command_line.has_flag("nokaslr") {
            unpacked_in(&folder).help(&way_out)?
        } else {
            folder.join(IMAGE)
        };
        Ok(Self {
            image,
            modules,
            module_folder: Some(folder.canonicalize()?),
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
        write_atomically(&path, &unpack(&packed)?, PUBLIC)?;
    }
    Ok(path)
}

/// The kernel that would be used, if there is one yet.
pub fn present() -> Option<PathBuf> {
    let image_in = |folder: PathBuf| Some(folder.join(IMAGE)).filter(|image| image.exists());
    (path_from_env(KERNEL_VARIABLE).and_then(image_in))
        .or_else(|| places::HOST_KERNEL.find().ok())
        .or_else(|| image_in(EMULATED_HOST.path(KEPT_FOLDER).ok()?))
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

fn keep_named(source: &Path) -> Result<PathBuf> {
    let image = fs::read(source.join(IMAGE)).context(|| format!("cannot read its {IMAGE}"))?;
    let hash = hex::encode(&Sha256::digest(&image)[..8]);
    apt::keep_once(&format!("{KEPT_FOLDER}-{hash}"), |_, kept| {
        fs::write(kept.join(IMAGE), &image)?;
        let modules = source.join("modules").canonicalize();
        host_modules::keep(&modules.context(|| "cannot find its modules")?, kept)
    })
}

fn keep_debians() -> Result<PathBuf> {
    let folder = EMULATED_HOST.path(KEPT_FOLDER)?;
    apt::keep_once(KEPT_FOLDER, |work, kept| {
        let package = debian_package()?;
        say(format_args!(
            "jumpjack: fetching {package} for the emulated host, once, into {folder:?}"
        ));
        let unpacked = work.join("unpacked");
        Lists::SYSTEM.unpack(&[&package], work, &unpacked)?;
        let release = package.trim_start_matches("linux-image-");
        fs::rename(
            unpacked.join(format!("boot/vmlinuz-{release}")),
            kept.join(IMAGE),
        )
        .context(|| format!("{package} holds no kernel"))?;
        host_modules::keep(&unpacked, kept)
    })
}
