//! The seed of a layout, for when the user wants to know or to choose it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use jumpjack_base::decode_text;
use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::Seed;

/// Far more than a seed takes in any encoding.
const MAX_FILE: u64 = 4096;

#[derive(clap::Args)]
pub struct SeedOptions {
    /// 64 hex digits, to repeat a layout; other users see them in the process list
    #[arg(long, value_name = "HEX", value_parser = parse)]
    seed: Option<Seed>,
    /// A file or a pipe with those digits, which nobody else then sees
    #[arg(long, value_name = "FILE", conflicts_with = "seed")]
    seed_file: Option<PathBuf>,
}

impl SeedOptions {
    pub fn given(&self) -> Result<Option<Seed>> {
        let read = |path| read(path).context(|| format!("cannot use {path:?} as the seed"));
        let from_file = self.seed_file.as_deref().map(read).transpose()?;
        Ok(from_file.or_else(|| self.seed.clone()))
    }
}

fn parse(text: &str) -> Result<Seed, &'static str> {
    (text.parse()).map_err(|_| "a seed is 64 hex digits, as --show-seed prints them")
}

/// The file may be a pipe.
fn read(path: &Path) -> Result<Seed> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes)))
        .help("give a file that holds 64 hex digits")?;
    let parsed = parse(&decode_text(&bytes).unwrap_or_default());
    parsed.map_err(|help| Error::new("it holds something else").help(help))
}
