//! `jumpjack-jailer`: starts a monitor in a jail, with the flags and folders of Firecracker's jailer.

mod arguments;
mod cgroups;
mod isolation;
mod launch;
mod program;
mod root;

use std::io::{self, Write};
use std::process::ExitCode;

use arguments::{Action, Settings};
use jumpjack_error::report::Ending;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use launch::{Launch, StartTimes};
use program::Program;
use root::Root;

/// The release of Firecracker whose jailer has this interface.
const INTERFACE_VERSION: &str = "1.16.1";

fn main() -> ExitCode {
    let started = StartTimes::now();
    let result = arguments::parse(std::env::args_os().skip(1))
        .with_kind(ErrorKind::Invalid)
        .and_then(|action| {
            let text = match action {
                Action::Run(settings) => return run(&settings, started),
                Action::Help => arguments::HELP.to_owned(),
                Action::Version => format!(
                    "Jailer v{INTERFACE_VERSION}\njumpjack-jailer {}\n",
                    env!("CARGO_PKG_VERSION")
                ),
            };
            // Output that nobody reads is no reason to fail.
            let _ = io::stdout().write_all(text.as_bytes());
            Ok(())
        });
    result.map_or_else(
        |error| {
            let _ = io::stderr().write_all(Ending::failure(error, 1).to_lines().as_bytes());
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Returns only after an error, or once the monitor runs as another process.
fn run(settings: &Settings, started: StartTimes) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::new("only root can make a jail")
            .with_kind(ErrorKind::PermissionDenied)
            .help("run the jailer with sudo"));
    }
    if settings.uid.is_root() {
        eprintln!("warning: with --uid 0 the monitor keeps root's rights in its jail");
    }
    isolation::close_inherited_descriptors()?;
    // All that can be checked comes before anything is made.
    let program = Program::open(&settings.exec_file)?;
    let cgroups = cgroups::plan(settings, &program.name)?;
    if let Some(path) = &settings.netns {
        isolation::join_network(path)?;
    }
    let root = Root::make(settings, &program)?;
    let launch = Launch::new(settings, &program.name, started)?;
    cgroups.iter().try_for_each(cgroups::Group::join)?;
    isolation::enter(&root.path)?;
    launch.start(root.pid_file)
}
