//! Input files: opened without blocking, read at offsets, told apart by content.

use std::fs::{File, FileType};
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::MIB;
use crate::bytes::{index, zeroed};
use crate::error::{Error, ErrorKind, Result};

/// An open regular file that remembers its name for error messages.
#[derive(Debug)]
pub struct InputFile {
    file: File,
    path: PathBuf,
    size: u64,
}

/// The two forms that a kernel comes in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// An uncompressed vmlinux, prepared or not.
    Elf,
    /// A packed kernel with its own loader.
    BzImage,
}

impl InputFile {
    /// Opens a regular file. A FIFO or a device is refused, not waited for.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || -> Result<Self> {
            let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
            let file =
                File::from(rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from)?);
            let metadata = file.metadata()?;
            if !metadata.is_file() {
                return Err(ErrorKind::NotAFile(describe(metadata.file_type())).into());
            }
            Ok(Self {
                file,
                path: path.to_owned(),
                size: metadata.len(),
            })
        };
        open().map_err(|error| error.about(path))
    }

    /// Another handle to the same file, with the length that it has now.
    pub fn try_clone(&self) -> Result<Self> {
        let clone = |file: File| {
            Ok(Self {
                size: file.metadata()?.len(),
                path: self.path.clone(),
                file,
            })
        };
        self.file
            .try_clone()
            .and_then(clone)
            .map_err(|error| self.blame(error))
    }

    /// The name that it was opened under.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its length in bytes when it was opened.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Fills `buffer` from `offset` on.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        Source::require(self, offset, buffer.len() as u64)?;
        self.file
            .read_exact_at(buffer, offset)
            .map_err(|error| self.blame(error))
    }

    /// The whole file as text, however an editor saved it; see [`decode_text`].
    pub fn text(&self, limit_mib: u64) -> Result<String> {
        self.check_size(limit_mib)?;
        decode_text(&self.read(0, self.size)?).ok_or_else(|| self.blame(ErrorKind::NotText))
    }

    /// Which kind of kernel this is, by content.
    pub fn format(&self) -> Result<Format> {
        Format::of(&self.start()?).map_err(|error| self.blame(error))
    }

    /// Enough of the file to tell its format and read a bzImage's header.
    pub(crate) fn start(&self) -> Result<Vec<u8>> {
        self.read(0, self.size.min(1024))
    }

    pub(crate) fn check_size(&self, limit_mib: u64) -> Result<()> {
        if self.size > limit_mib * MIB {
            return Err(self.blame(ErrorKind::TooLarge {
                what: "it",
                limit_mib,
            }));
        }
        Ok(())
    }

    pub(crate) fn blame(&self, error: impl Into<Error>) -> Error {
        error.into().about(&self.path)
    }
}

impl From<InputFile> for File {
    fn from(input: InputFile) -> Self {
        input.file
    }
}

/// Reads UTF-8 or UTF-16, with or without a byte order mark, and drops the mark.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => char::decode_utf16(pairs.iter().copied().map(unit))
            .collect::<Result<String, _>>()
            .ok(),
        _ => None,
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    }?;
    Some(text.trim_start_matches('\u{feff}').to_owned())
}

fn describe(kind: FileType) -> &'static str {
    if kind.is_dir() {
        "a folder"
    } else if kind.is_fifo() {
        "a FIFO"
    } else {
        "a device"
    }
}

impl Format {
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
        self.size
    }

    fn fill(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.read_at(buffer, offset)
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
