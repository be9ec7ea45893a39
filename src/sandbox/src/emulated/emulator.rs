//! Which QEMU runs the emulated host, and the workarounds for its faults.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use jumpjack_base::path_from_env;
use jumpjack_error::{Context, Error, Result};
use jumpjack_image::cache::{self, EMULATED_HOST};

use super::apt::{self, Lists};
use crate::child::output_of;
use crate::places;
use crate::terminal::say;

/// The first version that needs none of the workarounds for an old QEMU.
const SOUND_VERSION: u32 = 10;
/// Names a QEMU to use, whatever its version.
const VARIABLE: &str = "JUMPJACK_QEMU";
/// The libraries that they need come with the system's own QEMU.
const PACKAGES: [&str; 4] = [
    "qemu-system-x86",
    "qemu-system-common",
    "qemu-system-data",
    "seabios",
];
const KEPT_FOLDER: &str = "qemu";
/// Says why the last download failed. While it is young, no run waits for the network again.
const FAILURE_FILE: &str = "no-newer-qemu";
const FAILURE_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

/// The software processor offers AMD-V with nested paging, whatever the real one is.
/// `check=off` drops the list of features that it lacks.
const PROCESSOR: &str = "EPYC,+svm,+npt,check=off";
/// An old QEMU reports sizes of XSAVE's areas that do not add up, and Linux 6.18 panics on those.
const OLD_PROCESSOR: &str = ",-xsave,-xsaveopt,-xsavec,-xgetbv1,-avx,-avx2,-fma,-f16c";

/// A QEMU.
pub struct Emulator {
    program: PathBuf,
    /// The folder that its packages were unpacked into, if it is not installed.
    root: Option<PathBuf>,
    version: String,
}

impl Emulator {
    /// The best one to be had. That may take a download, once.
    pub fn get() -> Result<Self> {
        let present = Self::present()?;
        if !present.is_replaceable() {
            return Ok(present);
        }
        let failure = EMULATED_HOST.path(FAILURE_FILE)?;
        let age = fs::metadata(&failure).and_then(|it| it.modified());
        if age.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < FAILURE_LIFETIME)) {
            return Ok(present);
        }
        match fetch() {
            Ok(()) => Self::present(),
            Err(error) => {
                say(format_args!(
                    "jumpjack: keeping to QEMU {}, which has no AVX and freezes more often: {error}",
                    present.version
                ));
                // Without the file, the next run only tries again.
                let _ = EMULATED_HOST.make_folder();
                let _ = fs::write(failure, error.to_string());
                Ok(present)
            }
        }
    }

    /// The best one that is on this host now.
    pub fn present() -> Result<Self> {
        if let Some(named) = path_from_env(VARIABLE) {
            return (Self::at(std::path::absolute(named)?, None)).help(&format!(
                "set {VARIABLE} to the path of qemu-system-x86_64, or unset it"
            ));
        }
        let installed = Self::at(places::qemu()?, None)?;
        match EMULATED_HOST.path(KEPT_FOLDER) {
            Ok(root) if installed.is_old() && cache::hold_until_exit(&root) => {
                Self::unpacked_in(&root).help(&format!("remove {root:?} to fetch it again"))
            }
            _ => Ok(installed),
        }
    }

    fn unpacked_in(root: &Path) -> Result<Self> {
        Self::at(root.join("usr/bin/qemu-system-x86_64"), Some(root.into()))
    }

    fn at(program: PathBuf, root: Option<PathBuf>) -> Result<Self> {
        let banner = output_of(Command::new(&program).arg("--version"))?;
        let version = (banner.strip_prefix("QEMU emulator version "))
            .and_then(|rest| rest.split_whitespace().next())
            .ok_or_else(|| Error::new(format!("{program:?} does not say that it is QEMU")))?;
        Ok(Self {
            version: version.to_owned(),
            program,
            root,
        })
    }

    fn is_old(&self) -> bool {
        let major = self.version.split('.').next();
        major.and_then(|it| it.parse::<u32>().ok()) < Some(SOUND_VERSION)
    }

    fn is_replaceable(&self) -> bool {
        self.is_old() && path_from_env(VARIABLE).is_none()
    }

    /// For `jumpjack doctor`.
    pub fn describe(&self) -> String {
        let (program, version) = (&self.program, &self.version);
        if self.is_replaceable() && apt::debian_mirror().is_ok() {
            format!("{program:?} is {version}; a newer one will be fetched when needed")
        } else {
            format!("{program:?} is {version}")
        }
    }

    /// Starts it with `cpus` processors for programs.
    pub(super) fn command(&self, cpus: u8) -> Command {
        let mut command = Command::new(&self.program);
        if let Some(root) = &self.root {
            command.env(
                "QEMU_MODULE_DIR",
                root.join("usr/lib/x86_64-linux-gnu/qemu"),
            );
            for firmware in ["usr/share/qemu", "usr/share/seabios"] {
                command.arg("-L").arg(root.join(firmware));
            }
        }
        let mut processor = PROCESSOR.to_owned();
        if self.is_old() {
            processor += OLD_PROCESSOR;
        }
        // It runs stale translations of code that another processor has patched. Its
        // single-threaded mode is no way out: there, nested guests hang the machine.
        if self.is_old() && cpus > 1 {
            say(format_args!(
                "warning: on several processors QEMU {} can crash the emulated host's kernel",
                self.version
            ));
        }
        let all_cpus = cpus + u8::from(needs_idle_cpu(cpus));
        command.args(["-cpu", &processor, "-smp", &all_cpus.to_string()]);
        command
    }
}

/// Whether the emulated host gets an extra first processor, on which no program runs.
///
/// Whenever any processor loads x87 state, QEMU rewrites a word of the first one's flags without a
/// lock (`cpu_clear_ignne`). That word also says whether nested paging is on, so a guest that is
/// entered or left just then corrupts its host.
pub fn needs_idle_cpu(cpus: u8) -> bool {
    cpus > 1
}

fn fetch() -> Result<()> {
    let destination = EMULATED_HOST.path(KEPT_FOLDER)?;
    apt::keep_once(KEPT_FOLDER, |work, kept| {
        let lists = Lists::backports(work)?;
        say(format_args!(
            "jumpjack: fetching a newer QEMU for the emulated host, once, into {destination:?}"
        ));
        lists.unpack(&PACKAGES, work, kept)?;
        let fetched = Emulator::unpacked_in(kept)?;
        if fetched.is_old() {
            return Err(Error::new(format!("Debian has only {}", fetched.version)));
        }
        Ok(())
    })
    .map(drop)
    .context(|| "cannot fetch a newer one")
}
