//! Reading kernels from files and from memory, and telling their formats apart by content.

use std::os::unix::fs::FileExt;

use jumpjack_base::{InputFile, MIB};

use crate::bytes::{index, zeroed};
use crate::error::{Error, ErrorKind, Result};

/// The two forms that a kernel comes in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// An uncompressed vmlinux, prepared or not.
    Elf,
    /// A packed kernel with its own loader.
    BzImage,
}

impl Format {
    /// Which kind of kernel `file` is.
    pub fn read(file: &InputFile) -> Result<Self> {
        Self::of(&file.start()?).map_err(|error| file.blame(error))
    }

    pub(crate) fn of(start: &[u8]) -> Result<Self> {
        let has =
            |at: usize, magic: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(magic));
        let packed: [&[u8]; 4] = [b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh"];
        Err(if has(0, b"\x7fELF") {
            return Ok(Self::Elf);
        } else if has(0x202, b"HdrS") {
            return Ok(Self::BzImage);
        } else if has(0x38, b"ARM\x64") {
            ErrorKind::ForeignArchitecture("AArch64".into())
        } else if has(0x38, b"RSC\x05") {
            ErrorKind::ForeignArchitecture("RISC-V".into())
        } else if start.is_empty() {
            ErrorKind::NotAKernel("an empty file")
        } else if packed.iter().any(|magic| has(0, magic)) {
            ErrorKind::NotAKernel("a compressed file")
        } else {
            ErrorKind::NotAKernel("some other kind of file")
        }
        .into())
    }
}

/// Where a kernel's bytes come from: a file at boot, memory while it is prepared.
pub(crate) trait Source {
    fn length(&self) -> u64;

    fn fill(&self, buffer: &mut [u8], offset: u64) -> Result<()>;

    fn require(&self, offset: u64, length: u64) -> Result<()> {
        let (has, needs) = (self.length(), offset.saturating_add(length));
        if needs > has {
            return Err(ErrorKind::Cut { has, needs }.into());
        }
        Ok(())
    }

    fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        self.require(offset, length)?;
        let mut bytes = zeroed(length)?;
        self.fill(&mut bytes, offset)?;
        Ok(bytes)
    }
}

impl Source for InputFile {
    fn length(&self) -> u64 {
        self.size()
    }

    fn fill(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.require(offset, buffer.len() as u64)?;
        (self.as_file().read_exact_at(buffer, offset)).map_err(|error| self.blame(error))
    }
}

/// What this crate adds to an input file.
pub(crate) trait KernelFile {
    /// Enough of the file to tell its format and read a bzImage's header.
    fn start(&self) -> Result<Vec<u8>>;

    fn check_size(&self, limit_mib: u64) -> Result<()>;

    /// Names this file in `error`.
    fn blame(&self, error: impl Into<Error>) -> Error;
}

impl KernelFile for InputFile {
    fn start(&self) -> Result<Vec<u8>> {
        self.read(0, self.size().min(1024))
    }

    fn check_size(&self, limit_mib: u64) -> Result<()> {
        if self.size() > limit_mib * MIB {
            let what = "it";
            return Err(self.blame(ErrorKind::TooLarge { what, limit_mib }));
        }
        Ok(())
    }

    fn blame(&self, error: impl Into<Error>) -> Error {
        error.into().about(self.path())
    }
}

impl Source for [u8] {
    fn length(&self) -> u64 {
        self.len() as u64
    }

    fn fill(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.require(offset, buffer.len() as u64)?;
        buffer.copy_from_slice(&self[index(offset)..][..buffer.len()]);
        Ok(())
    }
}
