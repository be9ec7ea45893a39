//! `jumpjack emulate`: a command of this host, on an emulated host whose KVM works.

mod apt;
pub mod emulator;
pub mod host_kernel;
mod host_modules;
mod qemu;

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::job::{Drive, Job, Machine, Network, disk_device};

use crate::memory_size::MemorySize;
use crate::scratch::{self, Scratch};
use crate::session::{Forward, Hypervisor, PortPair, Session};
use crate::terminal::say;
use crate::{initramfs, places};
use emulator::Emulator;
use host_kernel::HostKernel;

/// Folders that the emulated host mounts afresh, hiding the real ones.
const REPLACED_FOLDERS: [&str; 2] = ["/run", "/dev/shm"];

/// What the emulated host needs for itself, beside its microVMs.
pub const EMULATED_HOST_MIB: u32 = 768;

/// Says why a command goes on there, and gives the launcher's path for its second half.
pub fn announce_fallback(reason: &Error) -> Result<PathBuf> {
    say(format_args!(
        "jumpjack: using the emulated host, which is slow: {reason}"
    ));
    env::current_exe().context(|| "cannot find the jumpjack program")
}

#[derive(clap::Args)]
pub struct Options {
    /// Processors of the emulated host
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=32))]
    cpus: u8,
    /// Its memory, such as 512M or 2G; only what it touches is taken from this host
    #[arg(long, value_name = "SIZE", default_value = "4G")]
    memory: MemorySize,
    /// Lead 127.0.0.1:HOST here to 127.0.0.1:GUEST there; may be repeated
    #[arg(long, value_name = "PORT|HOST:GUEST")]
    forward: Vec<PortPair>,
    /// Have its clock count 1 ns for each instruction, so that timings there repeat
    #[arg(long, conflicts_with = "cpus")]
    count_instructions: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    pub fn run(self) -> Result<u8> {
        let folder = env::current_dir().context(|| "cannot find the current folder")?;
        if folder == Path::new("/") {
            return Err(Error::new(
                "the current folder is /, so all of this host would be writable",
            )
            .help("change to the folder that the command is to write to"));
        }
        let emulation = Emulation {
            cpus: self.cpus,
            memory: self.memory,
            counts_instructions: self.count_instructions,
            command: self.command,
            writable_folder: Some(folder),
            needed_files: Vec::new(),
            forwards: self
                .forward
                .into_iter()
                .map(Forward::bind)
                .collect::<Result<_>>()?,
            disks: Vec::new(),
            tap: None,
        };
        emulation.run()
    }
}

/// A command, and the emulated host for it.
pub struct Emulation {
    pub cpus: u8,
    pub memory: MemorySize,
    pub counts_instructions: bool,
    pub command: Vec<OsString>,
    /// The one folder whose changes reach the real host.
    pub writable_folder: Option<PathBuf>,
    /// Files that must be visible even if they lie in a replaced folder.
    pub needed_files: Vec<PathBuf>,
    pub forwards: Vec<Forward>,
    pub disks: Vec<Disk>,
    /// Without one, there is no network card.
    pub tap: Option<Tap>,
}

/// An image of the real host's. As a disk it takes writes without its folder being shared.
pub struct Disk {
    pub image: PathBuf,
    pub is_read_only: bool,
}

/// An open TAP of the real host's.
pub struct Tap {
    pub file: File,
    pub mtu: i32,
}

impl Emulation {
    pub fn run(self) -> Result<u8> {
        self.run_in(Scratch::new()?)
    }

    /// QEMU's own files go in `scratch`.
    pub fn run_in(self, scratch: Scratch) -> Result<u8> {
        let emulator = Emulator::get()?;
        let kernel = HostKernel::get(!self.disks.is_empty(), self.tap.is_some())?;
        let temporary = scratch.path().parent().expect("a new folder has a parent");
        let job = self.job(temporary, kernel.module_folder.clone());
        scratch.write(initramfs::FILE, &initramfs::build(&job, &kernel.modules))?;
        let session = Session {
            hypervisor: Hypervisor::Qemu,
            command: qemu::command(&emulator, &self, &kernel, scratch.path()),
            listener: scratch::listen_in(scratch.path(), qemu::SOCKET)?,
            boot_files: Some(scratch),
            program: self.command[0].clone(),
            forwards: self.forwards,
            has_user_devices: self.tap.is_some() || !self.disks.is_empty(),
        };
        session.run()
    }

    /// `temporary` is the real host's folder for temporary files.
    fn job(&self, temporary: &Path, module_folder: Option<PathBuf>) -> Job {
        let mut environment: Vec<_> = env::vars_os().collect();
        let mut scratch_folders: Vec<_> = Path::new("/tmp").canonicalize().into_iter().collect();
        let is_shared = |path: &Path| self.writable_folder.iter().any(|it| path.starts_with(it));
        // A `jumpjack run` in there needs a cache that it can write to.
        let cache = places::cache().ok().and_then(|it| it.canonicalize().ok());
        scratch_folders.extend(cache.filter(|cache| !is_shared(cache)));
        if is_shared(temporary) {
            // It is shared with the real host, and so is no place for sockets.
            environment.push(("TMPDIR".into(), "/dev/shm".into()));
        } else {
            scratch_folders.push(temporary.to_owned());
        }
        let is_hidden = |file: &&PathBuf| REPLACED_FOLDERS.iter().any(|it| file.starts_with(it));
        let hidden_files = self.needed_files.iter().filter(is_hidden);
        scratch_folders.extend(hidden_files.filter_map(|file| Some(file.parent()?.to_owned())));
        let drives = self.disks.iter().enumerate().map(|(index, disk)| Drive {
            device: disk_device(index),
            is_read_only: disk.is_read_only,
            mount_point: None,
        });
        Job {
            machine: Machine::EmulatedHost,
            command: self.command.clone(),
            environment,
            scratch_folders: outermost(scratch_folders),
            writable_folder: self.writable_folder.clone(),
            drives: drives.collect(),
            module_folder,
            network: self.tap.as_ref().map(|tap| Network {
                mtu: tap.mtu,
                ..Network::default()
            }),
            ..Job::default()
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
