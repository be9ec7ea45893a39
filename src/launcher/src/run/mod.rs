//! `jumpjack run`: a command in a fresh microVM.

mod boot;
mod command;
mod environment;
mod network;
mod root;

use std::fs;
use std::path::PathBuf;

pub use boot::Boot;
use command::CommandOptions;
use jumpjack_base::{MemorySize, TempFolder};
use jumpjack_error::{Error, Result};
use jumpjack_rando::Seed;
use jumpjack_sandbox::drives::{self, Drive, DriveOption};
use jumpjack_sandbox::emulated::{HandOff, Offers, Task};
use jumpjack_sandbox::folders::{FolderOption, SharedFolders};
use jumpjack_sandbox::kernel::{GuestKernel, Needs, Randomization};
use jumpjack_sandbox::network::Uplink;
use jumpjack_sandbox::protocol::{self, BootOptions, Process, Setup, User, disk_device};
use jumpjack_sandbox::terminal::say;
use jumpjack_sandbox::verified::SealedKernel;
use jumpjack_sandbox::{Console, Scratch, ScratchSize, VmConfig, initramfs, kvm, places};
use jumpjack_trace::Report;
use network::{Network, NetworkOptions};
use root::{Root, RootOptions};

use crate::seed::SeedOptions;

/// What MMIO has room for, beside the root, the scratch disk and vsock.
const MMIO_DEVICES: usize = 14;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    root: RootOptions,
    /// Share a folder of this host with the guest; may be repeated
    #[arg(short, long, value_name = "HOST:GUEST[:ro]")]
    volume: Vec<FolderOption>,
    #[command(flatten)]
    command: CommandOptions,
    #[command(flatten)]
    network: NetworkOptions,
    /// The room for changes to the root, which are lost at the end [default: 16G, or what is free]
    #[arg(long, value_name = "SIZE")]
    scratch: Option<ScratchSize>,
    /// A disk image or volume:NAME, as /dev/vdb, /dev/vdc and so on; write a comma in a path as two
    #[arg(long, value_name = "FILE[,ro][,mount=FOLDER]")]
    drive: Vec<DriveOption>,
    /// A prepared kernel, a vmlinux or a bzImage [default: the microvm kernel]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The kernel's modules, if its drivers are not built in [default: /lib/modules/RELEASE]
    #[arg(long, value_name = "FOLDER")]
    modules: Option<PathBuf>,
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
}

impl Options {
    /// What is quick to check comes before the root, which may have to be pulled.
    pub fn run(self) -> Result<u8> {
        jumpjack_sandbox::use_one_arena();
        let monitor = places::monitor()?;
        let variables = self.command.environment.variables()?;
        let mut folders = SharedFolders::check(&self.volume, &self.drive)?;
        self.report.check()?;
        let mut network = self.network.open()?;
        let needs = Needs {
            network: network.is_some(),
            folders: !folders.is_empty(),
            pci: self.drive.len() + self.volume.len() + usize::from(network.is_some())
                > MMIO_DEVICES,
        };
        let folder = TempFolder::new()?;
        let served = self.root.served(&folder)?;
        let (kernel, sealed) = self.kernel(served.as_ref(), needs)?;
        let scratch = self.scratch(&kernel)?;
        let root = served.map_or_else(|| self.root.file(), Ok)?;
        let drives = drives::open_all(&self.drive, root.path(), folder.path())?;
        let process = self.command.process(root.settings(), variables);
        if let User::Named(user) = &process.user {
            folders.give_to(user, root.disk())?;
        }

        let uplink = network.as_ref().map(Network::uplink);
        let mut config = self.config(kernel.path, &root, &drives, uplink)?;
        let mut setup = setup(&process, &drives, uplink);
        config.has_pci = needs.pci;
        setup.shares = folders.shares();
        setup.shares.iter().for_each(|it| config.add_share(it));
        if let Some(scratch) = &scratch {
            setup.scratch = Some(config.add_scratch(scratch.path()?));
        }
        let boot = Boot {
            monitor: monitor.into(),
            config,
            setup,
            process,
            time_limit: self.command.timeout,
            folders,
            trace: (self.trace || self.report.is_asked_for()).then(|| self.report.clone()),
            kernel: sealed,
        };
        let options = BootOptions {
            uses_serial_port: false,
            is_traced: boot.trace.is_some(),
        };
        initramfs::write(folder.path(), options, &kernel.modules)?;
        let status = match kvm::check() {
            Ok(()) => {
                match &mut network {
                    Some(Network::User(network)) => network.listen_in(folder.path())?,
                    // The monitor opens a TAP by its name.
                    _ => network = None,
                }
                let path = folder.path().to_owned();
                // The monitor needs the socket of a server to connect to it again.
                match boot.config.served.is_empty() {
                    true => boot.run(&path, Some(folder)),
                    false => boot.run(&path, None),
                }
            }
            Err(reason) => {
                let offers = Offers::default();
                root.offer(&offers);
                (drives.iter().flat_map(|it| &it.volume))
                    .for_each(|it| offers.add(it.socket(), it));
                self.hand_off(boot, offers, network.as_mut(), &folder, &reason)
            }
        };
        drop(network);
        // A volume's failure is the cause of the guest's.
        (drives.into_iter().try_for_each(Drive::end))
            .and(root.end())
            .and(status)
    }

    fn scratch(&self, kernel: &GuestKernel) -> Result<Option<Scratch>> {
        if !kernel.has_overlay && self.scratch.is_some() {
            return Err(
                Error::new("the kernel has no overlayfs, so its root cannot take changes")
                    .help("leave --scratch out, or use a kernel with CONFIG_OVERLAY_FS"),
            );
        }
        (kernel.has_overlay.then(|| Scratch::new(self.scratch))).transpose()
    }

    /// A verified image's own comes before any other.
    fn kernel(
        &self,
        root: Option<&Root>,
        needs: Needs,
    ) -> Result<(GuestKernel, Option<SealedKernel>)> {
        if let Some(Root::Verified(image, _)) = root
            && let Some((kernel, sealed)) = image.kernel(needs)?
        {
            if self.kernel.is_some() || self.modules.is_some() {
                return Err(Error::new(format!(
                    "{} is signed with a kernel, and boots with no other",
                    image.address
                ))
                .help("leave --kernel and --modules out"));
            }
            return Ok((kernel, Some(sealed)));
        }
        let kernel = GuestKernel::get(self.kernel.as_deref(), self.modules.as_deref(), needs)?;
        Ok((kernel, None))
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
        root: &Root,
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
        let served = [root.is_served()]
            .into_iter()
            .chain(drives.iter().map(|it| it.volume.is_some()));
        config.served = (served
            .enumerate()
            .filter_map(|(place, it)| it.then_some(place)))
        .collect();
        let root = if root.is_served() {
            root::SOCKET.as_ref()
        } else {
            root.path()
        };
        let drives = drives.iter().map(|it| (&*it.path, it.is_read_only));
        for (image, is_read_only) in [(root, true)].into_iter().chain(drives) {
            // We hold the locks.
            config.add_drive(image.into(), is_read_only).shared = Some(true);
        }
        uplink.iter().for_each(|it| config.set_uplink(it));
        Ok(config)
    }

    fn hand_off(
        &self,
        mut boot: Boot,
        offers: Offers,
        network: Option<&mut Network>,
        folder: &TempFolder,
        reason: &Error,
    ) -> Result<u8> {
        let wire = network.map(Network::wire).transpose()?;
        let mut hand_off = HandOff::announce(reason, self.memory.mib);
        if let Some(kernel) = boot.kernel.take() {
            boot.config.description.boot_source.kernel_image_path = kernel.copy_into(folder)?;
        }
        hand_off.host.offers = (!boot.config.served.is_empty()).then_some(offers);
        hand_off.carry(&mut boot.config, wire)?;
        hand_off.carry_folders(&mut boot.folders);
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
        ..Setup::default()
    }
}
