//! Which randomization a boot gets. It is never less than was asked for, and never off in silence.

use std::path::Path;

use jumpjack_error::{Error, Result};
use jumpjack_rando::Mode;

use crate::BootSource;

/// What the user asked for, once the command line has had its say.
pub(super) struct Request {
    /// `None` asks for the strongest that the kernel allows.
    mode: Option<Mode>,
    has_seed: bool,
}

impl Request {
    pub fn new(source: &BootSource, has_nokaslr: bool) -> Result<Self> {
        let mode = match source.randomization {
            Some(mode @ (Mode::Kaslr | Mode::Fgkaslr)) if has_nokaslr => {
                return Err(Error::new(format!(
                    "randomization is \"{mode}\", but boot_args has nokaslr"
                ))
                .help("take nokaslr out, or use \"randomization\": \"none\""));
            }
            None if has_nokaslr => {
                log::warn!("the kernel is not randomized, because boot_args has nokaslr");
                Some(Mode::None)
            }
            mode => mode,
        };
        Ok(Self {
            mode,
            has_seed: source.seed.is_some(),
        })
    }

    pub fn limit(&self) -> Mode {
        self.mode.unwrap_or(Mode::Fgkaslr)
    }

    /// The mode in force for a kernel that `allows` so much, for the reason given.
    pub fn grant(&self, kernel: &Path, allows: Mode, shortfall: Shortfall) -> Result<Mode> {
        let (name, Shortfall { why, help }) = (kernel.display(), shortfall);
        let mode = match self.mode {
            Some(Mode::Fgkaslr) if allows < Mode::Fgkaslr => {
                return Err(
                    Error::new(format!("cannot randomize functions of \"{name}\": {why}"))
                        .help(help),
                );
            }
            Some(mode) if allows < mode => {
                return Err(Error::new(format!("cannot randomize \"{name}\": {why}")).help(help));
            }
            Some(mode) => mode,
            None if allows == Mode::None => {
                log::warn!("the kernel \"{name}\" is not randomized: {why}; {help}");
                allows
            }
            None => allows,
        };
        if mode == Mode::None && self.has_seed {
            log::warn!("randomization_seed has no effect, because the kernel is not randomized");
        }
        Ok(mode)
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
    pub const OWN_LOADER: Self = Self {
        why: "it is a bzImage, which its own loader randomizes",
        help: "use \"randomization\": \"kaslr\", or build a kernel with kernels/build",
    };
}
