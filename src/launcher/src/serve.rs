//! `jumpjack serve`.

use std::path::PathBuf;

use jumpjack_error::Result;
use jumpjack_serve::{Settings, parse_function};

#[derive(clap::Args)]
pub struct Options {
    /// A function, and its root folder, tar, OCI layout, `docker save` archive, ext4 file or docker://REGISTRY/NAME:TAG; may be repeated
    #[arg(long, value_name = "NAME=IMAGE", value_parser = parse_function)]
    function: Vec<(String, PathBuf)>,
    /// A TOML file of settings, also for each function by itself
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

impl Options {
    pub fn run(self) -> Result<u8> {
        jumpjack_serve::run(
            self.settings
                .complete(self.config.as_deref(), self.function)?,
        )
    }
}
