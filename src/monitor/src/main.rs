//! `jumpjack-vmm`: the monitor, with Firecracker's flags and config file.

mod arguments;
mod logger;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use arguments::{Action, Boot};
use jumpjack_api::ConfigFile;
use jumpjack_error::{Error, Result};
use jumpjack_machine::{Console, Exit, Machine};

/// The release of Firecracker whose interface this is. Clients parse the line that gives it.
const INTERFACE_VERSION: &str = "1.16.1";

fn main() -> ExitCode {
    // Output that nobody reads is no reason to fail.
    match arguments::parse(std::env::args_os().skip(1)) {
        Ok(Action::Help) => drop(io::stdout().write_all(arguments::HELP.as_bytes())),
        Ok(Action::Version) => drop(writeln!(
            io::stdout(),
            "Firecracker v{INTERFACE_VERSION}\njumpjack-vmm {}",
            env!("CARGO_PKG_VERSION")
        )),
        Ok(Action::Boot(boot)) => {
            return run(boot).map_or_else(|error| fail(&error, 1), |()| ExitCode::SUCCESS);
        }
        Err(bad) => return fail(&bad.error, bad.status),
    }
    ExitCode::SUCCESS
}

fn run(boot: Boot) -> Result<()> {
    let file = ConfigFile::read(&boot.config_file)?;
    logger::start(boot.id, file.logger().over(boot.logger))?;
    let mut config = file.open()?;
    config.boot_timer = boot.boot_timer;

    let mut console = Console::standard_streams()?;
    let _raw_terminal = terminal::attach(&mut console)?;
    let exit = Machine::start(config, console)?.wait()?;
    log::info!(
        "the guest {}",
        if exit == Exit::PowerOff {
            "powered off"
        } else {
            "rebooted"
        }
    );
    Ok(())
}

fn fail(error: &Error, status: u8) -> ExitCode {
    logger::copy_to_file(error);
    let _ = writeln!(io::stderr(), "{}", error.report());
    ExitCode::from(status)
}
