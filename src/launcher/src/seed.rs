//! The seed of a layout, for when the user wants to know or to choose it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use jumpjack_base::decode_text;
use jumpjack_error::{Context, Error, Result};
use rustix::rand::{GetRandomFlags, getrandom};

/// Far more than a seed takes in any encoding.
const MAX_FILE: u64 = 4096;

#[derive(clap::Args)]
pub struct SeedOptions {
    /// 64 hex digits, to repeat a layout; other users see them in the process list
    #[arg(long, value_name = "HEX")]
    seed: Option<Seed>,
    /// A file or a pipe with those digits, which nobody else then sees
    #[arg(long, value_name = "FILE", conflicts_with = "seed")]
    seed_file: Option<PathBuf>,
}

impl SeedOptions {
    pub fn given(&self) -> Result<Option<Seed>> {
        let read = |path| Seed::read(path).context(|| format!("cannot use {path:?} as the seed"));
        let from_file = self.seed_file.as_deref().map(read).transpose()?;
        Ok(from_file.or_else(|| self.seed.clone()))
    }
}

/// 64 hex digits. It has no `Debug`, since it gives the layout away.
#[derive(Clone)]
pub struct Seed(String);

impl Seed {
    pub fn fresh() -> Result<Self> {
        let mut bytes = [0_u8; 32];
        // Linux never cuts a request of up to 256 bytes short.
        getrandom(&mut bytes, GetRandomFlags::empty())
            .map_err(std::io::Error::from)
            .context(|| "cannot get random bytes for a seed")?;
        Ok(Self(hex::encode(bytes)))
    }

    fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        (File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes)))
            .help("give a file that holds 64 hex digits")?;
        let parsed = decode_text(&bytes).unwrap_or_default().parse();
        parsed.map_err(|help| Error::new("it holds something else").help(help))
    }

    pub fn digits(&self) -> &str {
        &self.0
    }
}

impl FromStr for Seed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text.len() != 64 || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err("a seed is 64 hex digits, as --show-seed prints them");
        }
        Ok(Self(text.to_ascii_lowercase()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fresh_seed_is_new_and_can_be_given_back() {
        let seed = Seed::fresh().unwrap();
        assert_ne!(seed.digits(), Seed::fresh().unwrap().digits());
        assert_eq!(
            seed.digits().parse::<Seed>().unwrap().digits(),
            seed.digits()
        );
    }

    #[test]
    fn other_text_is_no_seed() {
        for text in [
            "".to_owned(),
            "0".repeat(63),
            "0".repeat(65),
            "g".repeat(64),
        ] {
            assert!(text.parse::<Seed>().is_err(), "{text}");
        }
    }
}
