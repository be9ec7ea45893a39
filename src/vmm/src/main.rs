//! `jumpjack-vmm`: the monitor, with Firecracker's flags, config file and API.

mod allowed_paths;
mod arguments;
mod seccomp;
mod signals;
mod terminal;
mod wipe;

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::ExitCode;
use std::sync::{Arc, Once};
use std::time::Duration;

use arguments::{Action, Seccomp, Settings};
use jumpjack_api::{ConfigFile, INTERFACE_VERSION, Monitor, Server};
use jumpjack_error::report::{Ending, GuestExit};
use jumpjack_error::{Error, Result};
use jumpjack_machine::{Console, SNAPSHOT_VERSION, ThreadKind, snapshot_version, wait};
use jumpjack_telemetry::logger::{self, Logger};
use jumpjack_telemetry::trace::Trace;
use rustix::event::PollFlags;
use seccomp::Filters;

#[global_allocator]
static ALLOCATOR: wipe::WipingAllocator = wipe::WipingAllocator;

fn main() -> ExitCode {
    share_one_heap();
    let result = match arguments::parse(std::env::args_os().skip(1)) {
        Ok(Action::Help) => print(arguments::HELP.trim_end()),
        // Clients parse the first line.
        Ok(Action::Version) => print(format!(
            "Firecracker v{INTERFACE_VERSION}\njumpjack-vmm {}",
            env!("CARGO_PKG_VERSION")
        )),
        Ok(Action::ShowSeccomp) => print(seccomp::SOURCE),
        Ok(Action::SnapshotVersion) => print_format(SNAPSHOT_VERSION),
        Ok(Action::DescribeSnapshot(path)) => snapshot_version(&path).and_then(print_format),
        Ok(Action::Run(settings)) => run(*settings),
        Err(bad) => return fail(bad.error, bad.status).into(),
    };
    terminal::restore();
    result.map_or_else(|error| fail(error, 1), |()| 0).into()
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

/// Once there are threads, Linux waits tens of milliseconds each time that the table has to grow.
fn grow_descriptor_table() {
    /// More than a machine with every device and connection has open.
    const DESCRIPTORS: u64 = 2048;
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let count = limit.unwrap_or(DESCRIPTORS).min(DESCRIPTORS);
    let highest = i32::try_from(count).expect("it is small") - 1;
    // Where this fails, the table still grows on demand.
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), highest);
}

fn run(mut settings: Settings) -> Result<()> {
    grow_descriptor_table();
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

    let filters = Arc::new(match &settings.seccomp {
        Seccomp::BuiltIn => Some(Filters::built_in()),
        Seccomp::File(path) => Some(Filters::read(path)?),
        Seccomp::Off => {
            log::warn!("the monitor has no seccomp filter, because of --no-seccomp");
            None
        }
    });
    let for_machine = filters.clone();
    settings.options.confine = Some(Arc::new(move |kind: ThreadKind| {
        confine(&for_machine, seccomp::name_of(kind))
    }));
    settings.options.has_api = settings.api_socket.is_some();
    settings.options.on_stuck = |error| std::process::exit(fail(error, 1).into());
    settings.options.after_request = wipe::stack_and_registers;
    if !settings.allowed_paths.is_empty() {
        settings.options.explain = allowed_paths::explain;
    }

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
    // What the flags name is open by now, so it need not lie under an allowed path.
    let listener = settings.api_socket.as_deref().map(Server::listen);
    let listener = listener.transpose()?;
    if !settings.allowed_paths.is_empty() {
        load_time_zone();
        allowed_paths::restrict_to(&settings.allowed_paths).inspect_err(|_| {
            let _ = settings.api_socket.as_ref().map(std::fs::remove_file);
        })?;
    }
    // Clients wait for this line, so it comes once they can connect.
    log::info!(
        "Running Firecracker v{INTERFACE_VERSION} (jumpjack-vmm {})",
        env!("CARGO_PKG_VERSION")
    );
    let start_server = |listener| {
        let takes_sigterm = signals::api_thread_takes_sigterm();
        if takes_sigterm {
            signals::change_mask(libc::SIG_BLOCK, &[libc::SIGTERM]);
        }
        let confine = move || {
            confine(&filters, seccomp::API)?;
            if takes_sigterm {
                signals::change_mask(libc::SIG_UNBLOCK, &[libc::SIGTERM]);
            }
            Ok(())
        };
        Server::start(
            listener,
            settings.payload_limit,
            confine,
            wipe::stack_and_registers,
        )
    };
    let server = listener.map(start_server).transpose()?;
    if let Some(file) = config_file {
        monitor.configure(file)?;
        if server.is_none() && settings.allowed_paths.is_empty() {
            load_time_zone();
            let (vsock, nbd) = monitor.sockets();
            allowed_paths::restrict_to_open_files(vsock, &nbd)?;
        }
        monitor.boot()?;
    }
    serve(&mut monitor, server.as_ref(), fatal_signal)
}

/// Every thread that outlives the loading of the kernel calls this before the guest runs.
fn confine(filters: &Option<Filters>, thread: &str) -> Result<()> {
    load_time_zone();
    wipe::registers();
    if !terminal::is_main_thread() {
        signals::leave_to_main_thread();
    }
    filters
        .iter()
        .try_for_each(|filters| filters.install(thread))
}

/// A confined thread cannot open its file.
fn load_time_zone() {
    static ONCE: Once = Once::new();
    ONCE.call_once(logger::load_time_zone);
}

fn serve(monitor: &mut Monitor, server: Option<&Server>, fatal_signal: BorrowedFd) -> Result<()> {
    let ending = monitor.run(server, fatal_signal);
    monitor.write_metrics();
    let guest = ending?;
    match guest {
        Some(GuestExit::PowerOff) => log::info!("the guest powered off"),
        Some(GuestExit::Reboot) => log::info!("the guest rebooted"),
        None => {
            let (error, status) = signals::cause();
            terminal::restore();
            // A thread that has faulted cannot be joined, so nothing is dropped.
            std::process::exit(fail(error, status).into());
        }
    }
    report(Ending {
        status: 0,
        guest,
        error: None,
    });
    Ok(())
}

fn fail(error: Error, status: u8) -> u8 {
    logger::copy_to_file(&error);
    report(Ending::failure(error, status));
    status
}

fn report(ending: Ending) {
    let lines = ending.to_lines();
    // A reader that has stalled must not keep the monitor from ending.
    let (mut stderr, patience) = (io::stderr(), Some(Duration::from_secs(2)));
    if !lines.is_empty() && wait([(stderr.as_fd(), PollFlags::OUT)], patience) != Ok([false]) {
        let _ = stderr.write_all(lines.as_bytes());
    }
}
