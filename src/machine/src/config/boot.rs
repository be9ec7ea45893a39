//! What a machine boots.

use jumpjack_base::InputFile;
use jumpjack_error::Result;
use jumpjack_rando::{Mode, Seed};

/// The kernel, and how it is randomized.
#[derive(Debug)]
#[non_exhaustive]
pub struct BootSource {
    /// A vmlinux, prepared or not, or a bzImage.
    pub kernel: InputFile,
    /// The `vmlinux.relocs` of a vmlinux that is not prepared.
    pub table: Option<InputFile>,
    /// The initial RAM disk.
    pub initrd: Option<InputFile>,
    /// The kernel command line, in place of the default one.
    pub arguments: Option<String>,
    /// A mode that the boot must have. Without one, it gets the strongest that the kernel allows.
    pub randomization: Option<Mode>,
    /// The operator's demand, which neither that mode nor the kernel may fall short of.
    pub least_randomization: Mode,
    /// Reproduces a layout. Without one, the operating system gives it.
    pub seed: Option<Seed>,
    /// Keeps `/proc/kallsyms` in a guest whose functions are shuffled.
    pub expose_symbols: bool,
}

impl BootSource {
    /// `kernel`, with every default.
    pub fn new(kernel: InputFile) -> Self {
        Self {
            kernel,
            table: None,
            initrd: None,
            arguments: None,
            randomization: None,
            least_randomization: Mode::None,
            seed: None,
            expose_symbols: false,
        }
    }

    pub(crate) fn files(&self) -> [Option<&InputFile>; 3] {
        [
            Some(&self.kernel),
            self.table.as_ref(),
            self.initrd.as_ref(),
        ]
    }

    /// The same open files, as they are now.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        let clone = |file: &Option<InputFile>| file.as_ref().map(InputFile::try_clone).transpose();
        Ok(Self {
            kernel: self.kernel.try_clone()?,
            table: clone(&self.table)?,
            initrd: clone(&self.initrd)?,
            arguments: self.arguments.clone(),
            seed: self.seed.clone(),
            ..*self
        })
    }
}
