//! `jumpjack volume`: guarded volumes.

mod members;
mod recover;
mod setting_up;

use jumpjack_error::Result;
use jumpjack_volume::{Address, Home, Name, Status, metrics_text};

use crate::output::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a volume and its key
    Create(setting_up::Create),
    /// Let this host be the primary of a volume that was made elsewhere
    Join(setting_up::Join),
    /// Be a volume's primary and export it over NBD, until SIGTERM or SIGINT; any other primary is fenced
    Attach(members::Attach),
    /// Keep a copy of a volume for its primary, until SIGTERM or SIGINT
    Backup(members::Backup),
    /// Add, remove or replace backups, also while the volume is in use, and list them
    Members {
        /// The volume
        name: Name,
        /// Where a new backup listens; may be repeated
        #[arg(long, value_name = "HOST:PORT")]
        add: Vec<Address>,
        /// One to do without; may be repeated
        #[arg(long, value_name = "HOST:PORT")]
        remove: Vec<Address>,
    },
    /// Show a volume's members, their lag, and what has been repaired
    Status {
        /// The volume
        name: Name,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
        /// Print it as metrics
        #[arg(long, conflicts_with = "json")]
        prometheus: bool,
    },
    /// List the volumes that this host knows
    List,
    /// Get at the newest authentic state of a volume that is refused
    Recover(recover::Options),
}

impl Command {
    pub fn run(self) -> Result<()> {
        let home = Home::find()?;
        match self {
            Self::Create(options) => options.run(&home),
            Self::Join(options) => options.run(&home),
            Self::Attach(options) => options.run(&home),
            Self::Backup(options) => options.run(&home),
            Self::Recover(options) => options.run(&home),
            Self::Members { name, add, remove } => {
                print_lines(&home.open(&name, None)?.change_backups(&add, &remove)?)
            }
            Self::List => print_lines(&home.names()),
            Self::Status {
                name,
                json,
                prometheus,
            } => {
                let status = Status::of(&home.open(&name, None)?)?;
                match (json, prometheus) {
                    (true, _) => crate::json::print(&status),
                    (_, true) => print(&metrics_text(&status)),
                    _ => print(&status.to_string()),
                }
            }
        }
    }
}

fn print_lines(lines: &[impl std::fmt::Display]) -> Result<()> {
    lines.iter().try_for_each(|it| print(&format!("{it}\n")))
}
