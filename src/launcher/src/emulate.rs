//! `jumpjack emulate`: a command of this host, on an emulated host whose KVM works.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use jumpjack_base::{MemorySize, TempFolder};
use jumpjack_error::{Context, Error, Result};
use jumpjack_sandbox::emulated::EmulatedHost;
use jumpjack_sandbox::{Forward, PortPair};

#[derive(clap::Args)]
pub struct Options {
    /// Processors of the emulated host
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=32))]
    cpus: u8,
    /// Its memory, such as 512M or 2G; only what it touches is taken from this host
    #[arg(long, value_name = "SIZE", default_value = "4G")]
    memory: MemorySize,
    /// Forward 127.0.0.1:HOST here to 127.0.0.1:GUEST there; may be repeated
    #[arg(long, value_name = "PORT|HOST:GUEST")]
    forward: Vec<PortPair>,
    /// Have its clock count 1 ns for each instruction, so that timings there repeat
    #[arg(long, conflicts_with = "cpus")]
    count_instructions: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    pub fn run(self) -> Result<u8> {
        let folder = env::current_dir().context(|| "cannot find the current folder")?;
        if folder == Path::new("/") {
            return Err(Error::new(
                "the current folder is /, so all of this host would be writable",
            )
            .help("change to the folder that the command is to write to"));
        }
        let forwards = self.forward.into_iter().map(Forward::bind);
        let host = EmulatedHost {
            cpus: self.cpus,
            memory_mib: self.memory.mib,
            counts_instructions: self.count_instructions,
            writable_folder: Some(folder),
            forwards: forwards.collect::<Result<_>>()?,
            ..EmulatedHost::default()
        };
        host.run(self.command, TempFolder::new()?)
    }
}
