//! `jumpjack`, the program for people.

mod cache;
mod doctor;
mod emulate;
mod image;
mod json;
mod kernel;
mod manuals;
mod output;
mod run;
mod seed;
mod snapshot;
mod trace;
mod volume;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use jumpjack_error::Result;
use jumpjack_sandbox::emulated::{Task, received};
use jumpjack_sandbox::{self_test, terminal, verified};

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
    Serve(Box<jumpjack_serve::CommandLine>),
    /// Run a command of this host on an emulated host that has a working KVM
    Emulate(emulate::Options),
    /// Run a monitor, and show where the time of its boot goes
    Trace(trace::Options),
    /// Prepare and examine kernels
    #[command(subcommand)]
    Kernel(kernel::Command),
    /// Publish, export and check verified images
    #[command(subcommand)]
    Image(Box<image::Command>),
    /// Make, export and mend guarded volumes, which cannot be rolled back unnoticed
    #[command(subcommand)]
    Volume(Box<volume::Command>),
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
    /// The second half of a command, which it starts on the emulated host
    #[command(hide = true)]
    Continue { task: Task, folder: PathBuf },
    /// The reader of a verified image, which other commands start
    #[command(hide = true, name = verified::process::COMMAND)]
    Reader,
}

fn main() -> ExitCode {
    let (result, failure) = match parse_arguments().action {
        Action::Run(options) => (options.run(), LAUNCHER_FAILED),
        Action::Emulate(options) => (options.run(), LAUNCHER_FAILED),
        Action::Trace(options) => (options.run(), LAUNCHER_FAILED),
        Action::Continue { task, folder } => second_half(task, &folder),
        Action::Serve(flags) => (jumpjack_serve::run(*flags), 1),
        Action::Kernel(command) => (command.run().map(|()| 0), 1),
        Action::Image(command) => (command.run().map(|()| 0), 1),
        Action::Volume(command) => (command.run().map(|()| 0), 1),
        Action::Reader => verified::process::run(),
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

/// Also gives the status of a failure, which is that of the command's first half.
fn second_half(task: Task, folder: &Path) -> (Result<u8>, u8) {
    match task {
        Task::Run => {
            let boot = received::<run::Boot>(folder);
            (
                boot.and_then(|it| it.run_on_emulated_host(folder)),
                LAUNCHER_FAILED,
            )
        }
        Task::Serve => (jumpjack_serve::second_half(folder), 1),
        Task::SelfTest => (
            received(folder).and_then(|it| self_test::run_guests(it, folder)),
            1,
        ),
    }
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
