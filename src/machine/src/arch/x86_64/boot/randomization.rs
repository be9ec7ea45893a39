//! Which randomization a boot gets. It is never less than was asked for, and never off in silence.

use std::path::Path;

use jumpjack_error::{Error, Result};
use jumpjack_rando::Mode;
use log::Level;

use crate::BootSource;

/// Lines for the log. They wait for the start, since a kernel that is loaded ahead may never run.
pub(crate) type Notes = Vec<(Level, String)>;

/// What the user asked for, once the command line has had its say.
pub(super) struct Request {
    /// `None` asks for the strongest that the kernel allows.
    mode: Option<Mode>,
    pub least: Mode,
    has_seed: bool,
    notes: Notes,
}

impl Request {
    pub fn new(source: &BootSource, has_nokaslr: bool) -> Result<Self> {
        let demanded = source.least_randomization;
        let shortfall = |cause: &str| {
            Error::new(format!("at least {demanded} is demanded, but {cause}")).help(
                "take that out, or else --randomization or jumpjack.randomization in boot_args",
            )
        };
        let mut notes = Notes::new();
        let mode = match source.randomization {
            Some(mode @ (Mode::Kaslr | Mode::Fgkaslr)) if has_nokaslr => {
                return Err(Error::new(format!(
                    "randomization is \"{mode}\", but boot_args has nokaslr"
                ))
                .help("take nokaslr out, or use \"randomization\": \"none\""));
            }
            Some(mode) if mode < demanded => {
                return Err(shortfall(&format!("randomization is \"{mode}\"")));
            }
            None if has_nokaslr && demanded > Mode::None => {
                return Err(shortfall("boot_args has nokaslr"));
            }
            None if has_nokaslr => {
                let note = "the kernel is not randomized, because boot_args has nokaslr";
                notes.push((Level::Error, note.into()));
                Some(Mode::None)
            }
            mode => mode,
        };
        Ok(Self {
            mode,
            least: mode.unwrap_or(demanded),
            has_seed: source.seed.is_some(),
            notes,
        })
    }

    pub fn limit(&self) -> Mode {
        self.mode.unwrap_or(Mode::Fgkaslr)
    }

    /// The mode in force for a kernel that `allows` so much, for the reason given.
    pub fn grant(
        mut self,
        kernel: &Path,
        allows: Mode,
        shortfall: Shortfall,
    ) -> Result<(Mode, Notes)> {
        let (name, Shortfall { why, help }) = (kernel.display(), shortfall);
        if allows < self.least {
            let what = match self.least {
                Mode::Fgkaslr => "functions of ",
                _ => "",
            };
            return Err(Error::new(format!("cannot randomize {what}\"{name}\": {why}")).help(help));
        }
        if (self.mode, allows) == (None, Mode::None) {
            // Some platforms log nothing less.
            let note = format!("the kernel \"{name}\" is not randomized: {why}; {help}");
            self.notes.push((Level::Error, note));
        }
        let mode = self.mode.unwrap_or(allows);
        if mode == Mode::None && self.has_seed {
            let note = "randomization_seed has no effect, because the kernel is not randomized";
            self.notes.push((Level::Warn, note.into()));
        }
        Ok((mode, self.notes))
    }
}

/// Why a kernel allows no more than it does, and the way out.
#[derive(Clone, Copy)]
pub(super) struct Shortfall {
    why: &'static str,
    help: &'static str,
}

impl Shortfall {
    pub const NO_TABLE: Self = Self {
        why: "it has no relocation table",
        help: "prepare it with `jumpjack kernel prepare`, or give its vmlinux.relocs as relocs_path",
    };
    pub const NO_PLAN: Self = Self {
        why: "it was not prepared from a build with function sections",
        help: "use \"randomization\": \"kaslr\", or build a kernel with kernels/build",
    };
    pub const FIXED_LOADER: Self = Self {
        why: "it was built without CONFIG_RANDOMIZE_BASE",
        help: "build it with that option, or build a kernel with kernels/build",
    };
    pub const PVH_ONLY: Self = Self {
        why: "it can be entered only by PVH, at the address that it was linked for",
        help: "accept that with \"randomization\": \"none\", or boot Linux",
    };
    pub const OWN_LOADER: Self = Self {
        why: "it is a bzImage, which its own loader randomizes",
        help: "use \"randomization\": \"kaslr\", or build a kernel with kernels/build",
    };
}
