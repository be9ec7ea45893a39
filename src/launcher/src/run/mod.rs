//! `jumpjack run`: a command in a fresh microVM.

mod boot;
mod config;
pub mod drives;
pub mod network;
mod root_watch;
mod seed;
pub mod tap;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::job::{self, Job};

use crate::emulate::{self, Disk, EMULATED_HOST_MIB, Emulation, Tap};
use crate::image::Image;
use crate::kernel::Randomization;
use crate::memory_size::MemorySize;
use crate::scratch::Scratch;
use crate::terminal::say;
use crate::trace::Report;
use crate::{initramfs, kernel, kvm, places};
pub use boot::Boot;
use drives::{Drive, DriveOption};
use network::{NetworkOptions, Uplink};
use root_watch::RootWatch;
use seed::Seed;
pub use seed::SeedOptions;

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

/// What the guest is given of the host's.
struct Attachments {
    root: Image,
    drives: Vec<Drive>,
    uplink: Option<Uplink>,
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
        let attached = Attachments {
            drives: drives::open_all(&self.drive, &root.disk)?,
            uplink: self.network.open()?,
            root,
        };
        self.report.check()?;
        let seed = self.seed()?;
        let own_kvm = kvm::check();

        let scratch = Scratch::new()?;
        scratch.write(
            initramfs::FILE,
            &initramfs::build(&self.job(&attached), &modules),
        )?;
        scratch.write(
            config::FILE,
            config::build(&self, seed.as_ref(), &kernel, &attached, own_kvm.is_err())?.as_bytes(),
        )?;
        let boot = Boot {
            monitor,
            folder: scratch.path().to_owned(),
            program: self.command[0].clone(),
            trace: self.is_traced(),
            report: self.report.clone(),
        };
        let status = match own_kvm {
            Ok(()) => {
                let has_user_devices = attached.uplink.is_some() || !attached.drives.is_empty();
                // The monitor opens the TAP by its name.
                drop(attached.uplink);
                boot.run(Some(scratch), has_user_devices)
            }
            Err(reason) => self.boot_emulated(boot, kernel, attached, &reason),
        };
        root_watch.end().and(status)
    }

    fn is_traced(&self) -> bool {
        self.trace || self.report.is_asked_for()
    }

    fn root(&self) -> Result<Image> {
        let named = self
            .rootfs
            .clone()
            .map_or_else(|| places::GUEST_ROOT.find(), Ok)?;
        Image::of(&named).context(|| format!("cannot use {named:?} as the root"))
    }

    /// Unless the user asks for it, the seed is left to the monitor and exists nowhere else.
    fn seed(&self) -> Result<Option<Seed>> {
        let given = self.seed.given()?;
        if !self.show_seed {
            return Ok(given);
        }
        let seed = given.map_or_else(Seed::fresh, Ok)?;
        say(format_args!("jumpjack: seed {}", seed.digits()));
        Ok(Some(seed))
    }

    /// The host's environment stays out of the guest, but for the kind of terminal.
    fn job(&self, attached: &Attachments) -> Job {
        let named = |text: &String| (!text.is_empty()).then(|| text.replace('\0', "\\0"));
        let settings = &attached.root.settings;
        let user = self.user.clone().or_else(|| named(&settings.user));
        let mut environment = vec![("PATH".into(), GUEST_PATH.into())];
        environment.extend(user.is_none().then(|| ("HOME".into(), "/root".into())));
        environment.extend(
            attached
                .root
                .environment()
                .map(|(name, value)| (name.into(), value.into())),
        );
        environment.extend(env::var_os("TERM").map(|kind| ("TERM".into(), kind)));
        // The root is the first disk.
        let drives = attached
            .drives
            .iter()
            .zip(1..)
            .map(|(drive, index)| job::Drive {
                device: job::disk_device(index),
                is_read_only: drive.is_read_only,
                mount_point: drive.mount_point.clone(),
            });
        Job {
            command: self.command.clone(),
            environment,
            user,
            working_folder: (self.workdir.clone())
                .or_else(|| named(&settings.working_dir).map(Into::into)),
            drives: drives.collect(),
            network: attached.uplink.as_ref().map(|it| it.guest.clone()),
            is_traced: self.is_traced(),
            ..Job::default()
        }
    }

    fn boot_emulated(
        &self,
        mut boot: Boot,
        kernel: PathBuf,
        attached: Attachments,
        reason: &Error,
    ) -> Result<u8> {
        let launcher = emulate::announce_fallback(reason)?;
        let needed_files = vec![
            kernel,
            attached.root.disk.clone(),
            launcher.clone(),
            boot.monitor.clone(),
        ];
        let disks = attached.drives.iter().map(|drive| Disk {
            image: drive.path.clone(),
            is_read_only: drive.is_read_only,
        });
        // The user's folder is not shared for the sake of one file.
        let outbox = (self.report.trace_output.as_ref().map(|_| Scratch::new())).transpose()?;
        let trace_output = outbox.as_ref().map(|it| it.path().join("trace.json"));
        boot.report.trace_output.clone_from(&trace_output);
        let emulation = Emulation {
            cpus: 1,
            memory: MemorySize {
                mib: self.memory.mib.saturating_add(EMULATED_HOST_MIB),
            },
            counts_instructions: false,
            command: boot.into_command(launcher),
            writable_folder: outbox.as_ref().map(|it| it.path().to_owned()),
            needed_files,
            forwards: Vec::new(),
            disks: disks.collect(),
            tap: attached.uplink.map(|Uplink { tap, .. }| Tap {
                file: tap.file,
                mtu: tap.mtu,
            }),
        };
        let status = emulation.run()?;
        if let Some(document) = trace_output.and_then(|path| std::fs::read(path).ok()) {
            self.report.save(&document)?;
        }
        Ok(status)
    }
}
