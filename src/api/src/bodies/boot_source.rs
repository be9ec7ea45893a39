//! `boot-source`.

use std::path::PathBuf;

use jumpjack_base::InputFile;
use jumpjack_error::{Context, Result};
use jumpjack_machine::BootSource;
use serde::{Deserialize, Serialize};

use super::Body;

// No Debug: it holds the seed.
#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a boot-source object")]
pub struct BootSourceBody {
    pub kernel_image_path: PathBuf,
    pub initrd_path: Option<PathBuf>,
    pub boot_args: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relocs_path: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub randomization: Option<String>,
    /// Of any type here, because the parser's own complaint would quote the value. The monitor
    /// takes it out before it keeps the body.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub randomization_seed: Option<serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_symbols: Option<bool>,
}

impl Body for BootSourceBody {}

impl BootSourceBody {
    /// Whether the monitor was left to choose the mode.
    pub(crate) fn is_auto(&self) -> bool {
        self.randomization.as_ref().is_none_or(|it| it == "auto")
    }

    /// Takes the seed out.
    pub(crate) fn open(&mut self) -> Result<BootSource> {
        let open = |path: &Option<PathBuf>, field: &str| {
            path.as_ref()
                .map(InputFile::open)
                .transpose()
                .context(|| field)
        };
        let mut source = BootSource::new(
            InputFile::open(&self.kernel_image_path).context(|| "kernel_image_path")?,
        );
        source.initrd = open(&self.initrd_path, "initrd_path")?;
        source.table = open(&self.relocs_path, "relocs_path")?;
        source.arguments = self.boot_args.clone();
        let mode = self.randomization.as_ref().filter(|_| !self.is_auto());
        source.randomization = mode
            .map(|mode| mode.parse())
            .transpose()
            .context(|| "randomization")?;
        let seed = self
            .randomization_seed
            .take()
            .map(|seed| seed.as_str().unwrap_or("not a string").parse());
        source.seed = seed.transpose().context(|| "randomization_seed")?;
        source.expose_symbols = self.expose_symbols.unwrap_or(false);
        source.check_arguments()?;
        Ok(source)
    }
}
