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
    share_one_heap();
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

/// By default each thread maps a heap of its own, and waits for the address space's lock to do so.
fn share_one_heap() {
    // SAFETY: this takes no pointers, and no other thread is running yet.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

fn run(boot: Boot) -> Result<()> {
    let file = ConfigFile::read(&boot.config_file)?;
    logger::start(boot.id, file.logger().over(boot.logger))?;
    let mut config = file.open()?;
    config.boot_timer = boot.boot_timer;

    let mut console = Console::standard_streams()?;
    let _raw_terminal = terminal::attach(&mut console)?;
    let mut machine = Machine::start(config, console)?;
    log::info!("kernel randomization: {}", machine.randomization());
    let exit = machine.wait()?;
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
