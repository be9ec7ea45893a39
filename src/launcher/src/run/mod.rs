//! `jumpjack run`: a command in a fresh microVM.

mod boot;
mod network;

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;

pub use boot::Boot;
use jumpjack_base::{MemorySize, TempFolder};
use jumpjack_error::{Context, Error, Result};
use jumpjack_image::Image;
use jumpjack_rando::Seed;
use jumpjack_sandbox::drives::{self, Drive, DriveOption};
use jumpjack_sandbox::emulated::{HandOff, Task};
use jumpjack_sandbox::kernel::{self, Randomization};
use jumpjack_sandbox::network::Uplink;
use jumpjack_sandbox::protocol::{self, BootOptions, Process, Setup, User, disk_device};
use jumpjack_sandbox::terminal::{say, warn};
use jumpjack_sandbox::{Console, RootWatch, VmConfig, initramfs, kvm, places};
use jumpjack_trace::Report;
use network::NetworkOptions;

use crate::seed::SeedOptions;

const GUEST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(clap::Args)]
pub struct Options {
    /// A prepared kernel, a vmlinux or a bzImage [default: the microvm kernel]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The kernel's modules, if its drivers are not built in [default: /lib/modules/RELEASE]
    #[arg(long, value_name = "FOLDER")]
    modules: Option<PathBuf>,
    /// A folder, a tar, a container image or an ext4 file; it is never changed [default: the BusyBox root]
    #[arg(long, value_name = "FOLDER|IMAGE")]
    rootfs: Option<PathBuf>,
    /// A disk image, as /dev/vdb, /dev/vdc and so on; write a comma in a path as two
    #[arg(long, value_name = "FILE[,ro][,mount=FOLDER]")]
    drive: Vec<DriveOption>,
    #[command(flatten)]
    network: NetworkOptions,
    /// Whom the command runs as, by name or number [default: the image's user, else root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Where it starts; it is made if need be [default: the image's working folder, else /]
    #[arg(short, long, value_name = "FOLDER")]
    workdir: Option<PathBuf>,
    /// Virtual processors
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=32))]
    cpus: u8,
    /// Memory, such as 512M or 2G
    #[arg(long, value_name = "SIZE", default_value = "512M")]
    memory: MemorySize,
    /// How the kernel's layout is randomized
    #[arg(long, value_name = "MODE", default_value = "auto")]
    randomization: Randomization,
    #[command(flatten)]
    seed: SeedOptions,
    /// Print the layout's seed on standard error
    #[arg(long)]
    show_seed: bool,
    /// Words to add to the kernel's command line
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    boot_args: Option<String>,
    /// Show where the time of the boot went, on standard error
    #[arg(long)]
    trace: bool,
    #[command(flatten)]
    report: Report,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, default_value = "/bin/sh")]
    command: Vec<OsString>,
}

impl Options {
    pub fn run(self) -> Result<u8> {
        let monitor = places::monitor()?;
        let (kernel, modules) = kernel::with_modules(
            self.kernel.as_deref(),
            self.modules.as_deref(),
            self.network.is_wanted(),
        )?;
        let root = self.root()?;
        let root_watch = RootWatch::begin(&root.disk)?;
        let drives = drives::open_all(&self.drive, &root.disk)?;
        let tap = self.network.open()?;
        self.report.check()?;

        let (uplink, process) = (tap.as_ref().map(|it| &it.0), self.process(&root));
        let boot = Boot {
            monitor: monitor.into(),
            config: self.config(kernel, &root, &drives, uplink)?,
            setup: setup(&process, &drives, uplink),
            process,
            trace: (self.trace || self.report.is_asked_for()).then(|| self.report.clone()),
        };
        let options = BootOptions {
            uses_serial_port: false,
            is_traced: boot.trace.is_some(),
        };
        let folder = TempFolder::new()?;
        folder.write(initramfs::FILE, &initramfs::build(options, &modules))?;
        let status = match kvm::check() {
            Ok(()) => {
                // The monitor opens the TAP by its name.
                drop(tap);
                let path = folder.path().to_owned();
                boot.run(&path, Some(folder))
            }
            Err(reason) => self.hand_off(boot, tap, &folder, &reason),
        };
        root_watch.end().and(status)
    }

    fn root(&self) -> Result<Image> {
        let named = (self.rootfs.clone()).map_or_else(|| places::GUEST_ROOT.find(), Ok)?;
        let image = Image::of(&named).context(|| format!("cannot use {named:?} as the root"))?;
        image.warning.iter().for_each(warn);
        Ok(image)
    }

    /// Unless the user asks for it, the seed is left to the monitor and exists nowhere else.
    fn seed(&self) -> Result<Option<Seed>> {
        let given = self.seed.given()?;
        if !self.show_seed {
            return Ok(given);
        }
        let seed = given.map_or_else(Seed::from_os, Ok)?;
        say(format_args!(
            "jumpjack: seed {}",
            hex::encode(seed.reveal())
        ));
        Ok(Some(seed))
    }

    fn config(
        &self,
        kernel: PathBuf,
        root: &Image,
        drives: &[Drive],
        uplink: Option<&Uplink>,
    ) -> Result<VmConfig> {
        let mut config = VmConfig::new(kernel, initramfs::FILE.into(), Console::Kept);
        config.set_size(self.cpus, self.memory.mib);
        config.set_randomization(self.randomization);
        self.boot_args
            .iter()
            .for_each(|it| config.add_boot_args(it));
        let source = &mut config.description.boot_source;
        source.randomization_seed = self.seed()?.map(|seed| hex::encode(seed.reveal()).into());
        // Init then restricts /proc/kallsyms to root.
        source.expose_symbols = Some(true);
        let drives = drives.iter().map(|it| (&it.path, it.is_read_only));
        for (image, is_read_only) in [(&root.disk, true)].into_iter().chain(drives) {
            // We hold the locks.
            config.add_drive(image.clone(), is_read_only).shared = Some(true);
        }
        uplink.iter().for_each(|it| config.set_uplink(it));
        Ok(config)
    }

    /// The host's environment stays out of the guest, but for the kind of terminal.
    fn process(&self, root: &Image) -> Process {
        let named = |text: &String| (!text.is_empty()).then(|| text.replace('\0', "\\0"));
        let user = self.user.clone().or_else(|| named(&root.settings.user));
        let mut environment = vec![("PATH".into(), GUEST_PATH.into())];
        environment.extend(user.is_none().then(|| ("HOME".into(), "/root".into())));
        environment.extend(root.environment().map(|it| (it.0.into(), it.1.into())));
        environment.extend(env::var_os("TERM").map(|kind| ("TERM".into(), kind)));
        Process {
            command: self.command.clone(),
            environment,
            user: user.map_or(User::Root, User::Named),
            folder: (self.workdir.clone().map(Into::into))
                .or_else(|| named(&root.settings.working_dir).map(Into::into)),
            ..Process::default()
        }
    }

    fn hand_off(
        &self,
        mut boot: Boot,
        tap: Option<(Uplink, File)>,
        folder: &TempFolder,
        reason: &Error,
    ) -> Result<u8> {
        let mut hand_off = HandOff::announce(reason, self.memory.mib);
        hand_off.carry(&mut boot.config, tap)?;
        hand_off.host.needed_files.push(boot.monitor.clone().into());
        // The user's folder is not shared for the sake of the trace's one file.
        let outbox = (self.report.trace_output.as_ref().map(|_| TempFolder::new())).transpose()?;
        let trace_output = outbox.as_ref().map(|it| it.path().join("trace.json"));
        hand_off.host.writable_folder = outbox.as_ref().map(|it| it.path().into());
        if let Some(report) = &mut boot.trace {
            report.trace_output.clone_from(&trace_output);
        }
        let status = hand_off.run(Task::Run, &boot, folder)?;
        if let Some(document) = trace_output.and_then(|path| fs::read(path).ok()) {
            self.report.save(&document)?;
        }
        Ok(status)
    }
}

fn setup(process: &Process, drives: &[Drive], uplink: Option<&Uplink>) -> Setup {
    // The root is the first disk.
    let drives = drives
        .iter()
        .zip(1..)
        .map(|(drive, index)| protocol::Drive {
            device: disk_device(index),
            is_read_only: drive.is_read_only,
            mount_point: drive.mount_point.clone().map(Into::into),
        });
    Setup {
        root: protocol::Root::Disk,
        drives: drives.collect(),
        network: uplink.map(|it| it.guest.clone()),
        folders: process.folder.iter().cloned().collect(),
    }
}
