//! `jumpjack image`: publishing verified images, and reading them outside a run.

mod publish;
mod reading;

use std::path::PathBuf;

use jumpjack_error::Result;
use jumpjack_verified::SecretKey;
use reading::Named;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a key to publish with, and KEY.pub for readers to trust
    Keygen {
        /// The new file
        key: PathBuf,
    },
    /// Add an image to a store, as a new signed version
    Publish(publish::Options),
    /// Export a verified image over NBD, until SIGTERM or SIGINT
    Attach {
        #[command(flatten)]
        image: Named,
        /// The Unix socket to listen on, which only you may use
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
        /// Keep the disk in this file or block device, and repair it in place; all that it holds is replaced
        #[arg(long, value_name = "FILE")]
        local: Option<PathBuf>,
    },
    /// Fetch all of a verified image, so that it needs no store
    Pull {
        #[command(flatten)]
        image: Named,
        /// Keep the disk in this file or block device; all that it holds is replaced [default: the cache]
        #[arg(long, value_name = "FILE")]
        local: Option<PathBuf>,
    },
    /// Report damage in the cache and in the store, and exit with 1 if there is any
    Verify {
        #[command(flatten)]
        image: Named,
        /// Check only this copy of the disk
        #[arg(long, value_name = "FILE", conflicts_with = "cached")]
        local: Option<PathBuf>,
        /// Check only the cache, and download no data
        #[arg(long)]
        cached: bool,
    },
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Keygen { key } => SecretKey::generate(&key),
            Self::Publish(options) => options.run(),
            Self::Attach {
                image,
                socket,
                local,
            } => image.attach(&socket, local.as_deref()),
            Self::Pull { image, local } => image.pull(local.as_deref()),
            Self::Verify {
                image,
                local,
                cached,
            } => image.verify(local.as_deref(), cached),
        }
    }
}
