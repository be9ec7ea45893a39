//! `jumpjack kernel`: preparing and examining kernels.

mod inspect;
mod inspection;
mod prepare;
mod symbols;

use std::path::{Path, PathBuf};

use jumpjack_error::{Error, Result};
use jumpjack_sandbox::places;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a kernel once, and write a copy that the monitor randomizes at every boot
    Prepare(prepare::Arguments),
    /// Say what randomization a kernel allows, and what it lacks for booting here
    Inspect(inspect::Arguments),
    /// Print the System.map of the layout that a seed gives, to study a crash
    Symbols(symbols::Arguments),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Prepare(arguments) => prepare::run(&arguments),
            Self::Inspect(arguments) => inspect::run(&arguments),
            Self::Symbols(arguments) => symbols::run(&arguments),
        }
    }
}

/// The kernel that is `named`, or else the one that `jumpjack run` boots.
fn named_or_default(named: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = named {
        return Ok(path.into());
    }
    // The error's own way out is --kernel, which these commands do not have.
    places::GUEST_KERNEL.find().map_err(|error| {
        (Error::new(&error).with_kind(error.kind()))
            .help("give a kernel's path, or build the default one with kernels/build microvm")
    })
}
