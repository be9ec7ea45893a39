//! The kernel of a guest that the launcher boots.

use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Result};

use super::{drivers, for_run};
use crate::modules::Module;
use crate::places;

#[derive(Clone, Copy, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Randomization {
    /// The strongest that the kernel allows
    Auto,
    /// The kernel's addresses as linked
    None,
    /// Random virtual and physical bases
    Kaslr,
    /// Random bases, and the functions in random order
    Fgkaslr,
}

impl Randomization {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::None => "none",
            Self::Kaslr => "kaslr",
            Self::Fgkaslr => "fgkaslr",
        }
    }
}

/// The kernel that is `named`, or the default, made ready; and the modules that init must load for it.
pub fn with_modules(
    named: Option<&Path>,
    modules: Option<&Path>,
    has_network: bool,
) -> Result<(PathBuf, Vec<Module>)> {
    let named = named.map_or_else(|| places::GUEST_KERNEL.find(), |path| Ok(path.into()))?;
    let kernel = for_run(&named, &places::cache()?)?;
    let modules = drivers::modules_for(&kernel, modules, has_network)
        .context(|| format!("cannot run on the kernel {named:?}"))?;
    Ok((kernel.path.canonicalize()?, modules))
}
