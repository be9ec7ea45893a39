//! `jumpjack kernel`: preparing and examining kernels.

mod inspect;
mod prepare;
mod symbols;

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
