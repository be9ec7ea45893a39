//! `jumpjack`, the program for people.

mod cache;
mod child;
mod doctor;
mod emulate;
mod image;
mod initramfs;
mod kernel;
mod kvm;
mod manuals;
mod memory_size;
mod modules;
mod places;
mod run;
mod scratch;
mod serve;
mod session;
mod snapshot;
mod terminal;
mod trace;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// The status of our own failures where the others belong to a command, as with `env` or `docker`.
const LAUNCHER_FAILED: u8 = 125;

/// Runs commands in microVMs whose kernels have a new layout on every boot.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command, or a shell, in a fresh microVM
    Run(Box<run::Options>),
    /// Serve Lambda functions, each sandbox in a microVM with a layout of its own
    Serve(Box<serve::Options>),
    /// Run a command of this host on an emulated host that has a working KVM
    Emulate(emulate::Options),
    /// Run a monitor, and show where the time of its boot goes
    Trace(trace::Options),
    /// Prepare and examine kernels
    #[command(subcommand)]
    Kernel(kernel::Command),
    /// Merge and examine snapshots
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// List and prune the cache
    #[command(subcommand)]
    Cache(cache::Command),
    /// Explain what this host has, and how to fix what it lacks
    Doctor(doctor::Options),
    /// Write the man pages and the shell completions
    Manuals(manuals::Options),
    /// The second half of `run`, which it starts on the emulated host
    #[command(hide = true)]
    Boot(run::Boot),
    /// The second half of `serve`, likewise
    #[command(hide = true)]
    ServeEmulated(serve::SecondHalf),
}

fn main() -> ExitCode {
    let (result, failure) = match parse_arguments().action {
        Action::Run(options) => (options.run(), LAUNCHER_FAILED),
        Action::Emulate(options) => (options.run(), LAUNCHER_FAILED),
        Action::Trace(options) => (options.run(), LAUNCHER_FAILED),
        Action::Boot(boot) => (boot.run(None, false), LAUNCHER_FAILED),
        Action::Serve(options) => (options.run(), 1),
        Action::ServeEmulated(half) => (half.run(), 1),
        Action::Kernel(command) => (command.run().map(|()| 0), 1),
        Action::Snapshot(command) => (command.run().map(|()| 0), 1),
        Action::Cache(command) => (command.run().map(|()| 0), 1),
        Action::Doctor(options) => (options.run(), 1),
        Action::Manuals(options) => (options.run(Arguments::command()).map(|()| 0), 1),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        terminal::say(error.report());
        failure
    }))
}

/// clap's status for a usage error, 2, could be mistaken for the command's.
fn parse_arguments() -> Arguments {
    Arguments::try_parse().unwrap_or_else(|error| {
        let action = std::env::args_os().nth(1).unwrap_or_default();
        if error.use_stderr() && matches!(action.to_str(), Some("run" | "emulate" | "trace")) {
            let _ = error.print();
            std::process::exit(LAUNCHER_FAILED.into());
        }
        error.exit()
    })
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
