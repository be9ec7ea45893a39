//! Files that a user names: opened without blocking, and read at offsets or as text.

use std::borrow::Cow;
use std::fs::{File, FileType};
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use jumpjack_error::{Error, ErrorKind, Result};
use rustix::fs::{Mode, OFlags};

use crate::MIB;

const CHECK_THE_PATH: &str = "check the path and its permissions";

/// An open regular file that remembers its name for error messages.
#[derive(Debug)]
pub struct InputFile {
    file: File,
    path: PathBuf,
    size: u64,
}

impl InputFile {
    /// Opens a regular file. A FIFO or a device is refused, not waited for.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from);
        Self::new(file.map(File::from), path)
    }

    /// Another handle to the same file, with the length that it has now.
    pub fn try_clone(&self) -> Result<Self> {
        Self::new(self.file.try_clone(), &self.path)
    }

    fn new(file: io::Result<File>, path: &Path) -> Result<Self> {
        let check = |file: File| {
            let metadata = file.metadata()?;
            if !metadata.is_file() {
                let what = describe(metadata.file_type());
                let error = Error::new(format!("it is {what}, not a regular file"));
                return Err(error.with_kind(ErrorKind::Invalid));
            }
            Ok(Self {
                file,
                path: path.to_owned(),
                size: metadata.len(),
            })
        };
        (file.map_err(Error::from).and_then(check)).map_err(|error| about(path, error))
    }

    /// The name that it was opened under.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its length in bytes when it was opened.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The open file.
    pub fn as_file(&self) -> &File {
        &self.file
    }

    /// Fills `buffer` from `offset` on.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let (has, needs) = (self.size, offset.saturating_add(buffer.len() as u64));
        if needs > has {
            let cause = format!("it is cut short: it has {has} bytes and needs {needs}");
            let error = Error::new(cause).with_kind(ErrorKind::Invalid);
            return Err(error.help("copy, download or build it again"));
        }
        (self.file.read_exact_at(buffer, offset)).map_err(|error| about(&self.path, error.into()))
    }

    /// The whole file, unless it is larger than `limit_mib`.
    pub fn bytes(&self, limit_mib: u64) -> Result<Vec<u8>> {
        let size = (usize::try_from(self.size).ok()).filter(|_| self.size <= limit_mib * MIB);
        let size = size.ok_or_else(|| {
            let error = Error::new(format!("it is larger than the limit of {limit_mib} MiB"));
            let error = error.help("check that this is the right file");
            about(&self.path, error.with_kind(ErrorKind::Invalid))
        })?;
        let mut bytes = vec![0; size];
        self.read_at(&mut bytes, 0).map(|()| bytes)
    }

    /// The whole file as text; see [`decode_text`].
    pub fn text(&self, limit_mib: u64) -> Result<String> {
        let bytes = self.bytes(limit_mib)?;
        (decode_text(&bytes).map(Cow::into_owned)).map_err(|error| about(&self.path, error))
    }
}

impl From<InputFile> for File {
    fn from(input: InputFile) -> Self {
        input.file
    }
}

/// Reads UTF-8, or what a byte order mark names, and drops the mark.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        _ => Err(Error::new("it is neither UTF-8 nor UTF-16 text")
            .with_kind(ErrorKind::Invalid)
            .help("save it as UTF-8")),
    }
}

fn about(path: &Path, error: Error) -> Error {
    (error.context(format!("cannot use \"{}\"", path.display()))).help(CHECK_THE_PATH)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_decides_the_encoding_and_is_dropped() {
        for bytes in [
            &b"a\xc3\xa9"[..],
            b"\xef\xbb\xbfa\xc3\xa9",
            b"\xff\xfea\0\xe9\0",
            b"\xfe\xff\0a\0\xe9",
        ] {
            assert_eq!(decode_text(bytes).unwrap(), "aé");
        }
        assert_eq!(
            decode_text(b"a\xe9").unwrap_err().kind(),
            ErrorKind::Invalid
        );
    }
}
