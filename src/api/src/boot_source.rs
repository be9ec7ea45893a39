//! `boot-source`.

use std::path::PathBuf;

use jumpjack_error::{Context, Result};
use jumpjack_machine::BootSource;
use jumpjack_rando::InputFile;
use serde::Deserialize;

// No Debug: it holds the seed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a boot-source object")]
pub(crate) struct BootSourceBody {
    kernel_image_path: PathBuf,
    initrd_path: Option<PathBuf>,
    boot_args: Option<String>,
    relocs_path: Option<PathBuf>,
    randomization: Option<String>,
    /// Of any type here, because the parser's own complaint would quote the value.
    randomization_seed: Option<serde_json::Value>,
    expose_symbols: Option<bool>,
}

impl BootSourceBody {
    pub fn open(self) -> Result<BootSource> {
        let open = |path: Option<PathBuf>, field: &str| {
            path.map(InputFile::open).transpose().context(|| field)
        };
        let mut source = BootSource::new(
            InputFile::open(self.kernel_image_path).context(|| "kernel_image_path")?,
        );
        source.initrd = open(self.initrd_path, "initrd_path")?;
        source.table = open(self.relocs_path, "relocs_path")?;
        source.arguments = self.boot_args;
        source.randomization = self
            .randomization
            .filter(|mode| mode != "auto")
            .map(|mode| mode.parse())
            .transpose()
            .context(|| "randomization")?;
        let seed = self
            .randomization_seed
            .map(|seed| seed.as_str().unwrap_or("not a string").parse());
        source.seed = seed.transpose().context(|| "randomization_seed")?;
        source.expose_symbols = self.expose_symbols.unwrap_or(false);
        Ok(source)
    }
}
