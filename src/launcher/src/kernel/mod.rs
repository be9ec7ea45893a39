//! `jumpjack kernel`: preparing and examining kernels.

mod drivers;
mod for_run;
mod guest;
mod inspect;
pub mod output;
mod prepare;
mod symbols;

#[allow(unused_imports)]
use for_run::{RunKernel, for_run};
pub use guest::{Randomization, with_modules};
use jumpjack_error::Result;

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
