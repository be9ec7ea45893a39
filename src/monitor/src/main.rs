//! `jumpjack-vmm`: the monitor, with Firecracker's flags, config file and API.

mod arguments;
mod signals;
mod terminal;

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::process::ExitCode;

use arguments::{Action, Settings};
use jumpjack_api::{ConfigFile, INTERFACE_VERSION, Monitor, Server};
use jumpjack_error::{Error, Result};
use jumpjack_machine::{Console, Exit, SNAPSHOT_VERSION, snapshot_version};
use jumpjack_telemetry::logger::{self, Logger};
use jumpjack_telemetry::trace::Trace;

fn main() -> ExitCode {
    share_one_heap();
    let result = match arguments::parse(std::env::args_os().skip(1)) {
        Ok(Action::Help) => print(arguments::HELP.trim_end()),
        // Clients parse the first line.
        Ok(Action::Version) => print(format!(
            "Firecracker v{INTERFACE_VERSION}\njumpjack-vmm {}",
            env!("CARGO_PKG_VERSION")
        )),
        Ok(Action::SnapshotVersion) => print_format(SNAPSHOT_VERSION),
        Ok(Action::DescribeSnapshot(path)) => snapshot_version(&path).and_then(print_format),
        Ok(Action::Run(settings)) => run(*settings),
        Err(bad) => return fail(&bad.error, bad.status).into(),
    };
    terminal::restore();
    result.map_or_else(|error| fail(&error, 1), |()| 0).into()
}

fn print(text: impl Display) -> Result<()> {
    // Output that nobody reads is no reason to fail.
    let _ = writeln!(io::stdout(), "{text}");
    Ok(())
}

fn print_format(version: u32) -> Result<()> {
    print(format!("v{version}.0.0"))
}

/// By default each thread maps a heap of its own, and waits for the address space's lock to do so.
fn share_one_heap() {
    // SAFETY: this takes no pointers, and no other thread is running yet.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

fn run(mut settings: Settings) -> Result<()> {
    if let Some(path) = &settings.trace_file {
        settings.options.trace = Trace::to_file(path)?;
    }
    let logger = Logger::start(settings.id)?;
    logger.configure(settings.logger)?;
    // Until the signals are handled they end the process at once, even in a read from a pipe.
    let config_file = settings
        .config_file
        .as_deref()
        .map(ConfigFile::read)
        .transpose()?;

    let mut console = Console::standard_streams()?;
    console
        .input
        .take_if(|_| terminal::belongs_to_another_job());
    settings.options.own_metrics = signals::report;
    settings.options.on_console_in_use =
        || terminal::make_raw().unwrap_or_else(|error| log::warn!("{error}"));
    let mut monitor = Monitor::new(logger, console, settings.options);
    settings
        .metrics_path
        .map_or(Ok(()), |path| monitor.open_metrics(&path))?;
    settings
        .metadata
        .map_or(Ok(()), |path| monitor.load_metadata(&path))?;

    let fatal_signal = signals::handle()?;
    let server = settings
        .api_socket
        .map(|path| Server::start(&path, settings.payload_limit))
        .transpose()?;
    config_file.map_or(Ok(()), |file| monitor.boot(file))?;
    serve(&mut monitor, server.as_ref(), fatal_signal)
}

fn serve(monitor: &mut Monitor, server: Option<&Server>, fatal_signal: BorrowedFd) -> Result<()> {
    let ending = monitor.run(server, fatal_signal);
    monitor.write_metrics();
    match ending? {
        Some(Exit::PowerOff) => log::info!("the guest powered off"),
        Some(_) => log::info!("the guest rebooted"),
        None => {
            let (error, status) = signals::cause();
            terminal::restore();
            // A thread that has faulted cannot be joined, so nothing is dropped.
            std::process::exit(fail(&error, status).into());
        }
    }
    Ok(())
}

fn fail(error: &Error, status: u8) -> u8 {
    logger::copy_to_file(error);
    let _ = writeln!(io::stderr(), "{}", error.report());
    status
}
