//! A guest's kernel: preparing it once, and finding the modules that init must load for it.

mod drivers;
pub(crate) mod modules;
mod prepared;

use std::path::{Path, PathBuf};

pub use drivers::Needs;
use jumpjack_error::{Context, Result};
pub use modules::Module;
pub(crate) use prepared::{KernelFacts, prepare_afresh};

use crate::places;

/// How a kernel's layout is randomized.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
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
    /// As the monitor takes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::None => "none",
            Self::Kaslr => "kaslr",
            Self::Fgkaslr => "fgkaslr",
        }
    }
}

/// A kernel that init can run on.
pub struct GuestKernel {
    /// The prepared file.
    pub path: PathBuf,
    /// What init must load.
    pub modules: Vec<Module>,
    /// Whether its root can be made writable.
    pub has_overlay: bool,
}

impl GuestKernel {
    /// The one that is `named`, or the default. `modules` is the folder of its modules.
    pub fn get(named: Option<&Path>, modules: Option<&Path>, needs: Needs) -> Result<Self> {
        let named = named.map_or_else(|| places::GUEST_KERNEL.find(), |path| Ok(path.into()))?;
        let (kernel, facts) = prepared::get(&named)?;
        let modules = drivers::modules_for(&facts, modules, needs)
            .context(|| format!("cannot run on the kernel {named:?}"))?;
        Ok(Self {
            path: kernel.canonicalize()?,
            has_overlay: drivers::has_overlay(&facts, &modules),
            modules,
        })
    }

    /// One that is signed. Modules would not be, so it must need none.
    pub(crate) fn without_modules(
        path: PathBuf,
        facts: &KernelFacts,
        needs: Needs,
    ) -> Result<Self> {
        drivers::check_built_in(facts, needs)?;
        Ok(Self {
            path,
            modules: Vec::new(),
            has_overlay: drivers::has_overlay(facts, &[]),
        })
    }
}
