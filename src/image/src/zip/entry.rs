//! What one record of a zip's list stands for.

use std::ops::Range;
use std::time::Duration;

use jumpjack_error::Result;
use libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use rawzip::time::UtcDateTime;
use rawzip::{CompressionMethod, CreatorSystem, ZipFileHeaderRecord};

use super::names::{self, MAX_PATH};
use super::{FOLDER, damaged, refused};

const DOS_FOLDER: u32 = 0x10;
/// What Python's `writestr` records when it is given no mode. It lacks the type that a real one has.
const PLACEHOLDER_MODE: u32 = 0o600;

pub struct Entry {
    pub path: Vec<u8>,
    /// With the type.
    pub mode: u32,
    pub modified: Duration,
    /// Where it begins in the zip.
    pub header: u64,
    /// Where its bytes lie in the zip.
    pub packed: Range<u64>,
    pub is_deflated: bool,
    /// Unpacked, as the zip declares it.
    pub length: u64,
    pub checksum: u32,
}

impl Entry {
    pub fn new(record: &ZipFileHeaderRecord, (start, end): (u64, u64)) -> Result<Self> {
        if record.flags().is_encrypted() {
            return Err(refused("it is encrypted", "zip it without a password"));
        }
        let method = record.compression_method();
        if ![CompressionMethod::STORE, CompressionMethod::DEFLATE].contains(&method) {
            return Err(refused(
                format!("it is compressed with the unsupported method {method}"),
                "zip it with deflate, or without compression",
            ));
        }
        let system = record.version_made_by().creator_system();
        let is_from_unix = [CreatorSystem::UNIX, CreatorSystem::MACOS].contains(&system);
        let path = names::path(record, is_from_unix)?;
        let length = record.uncompressed_size_hint();
        Ok(Self {
            mode: mode(record.external_attributes(), is_from_unix, &path, length)?,
            path,
            modified: modified(record).unwrap_or_default(),
            header: record.local_header_offset(),
            packed: start..end,
            is_deflated: method == CompressionMethod::DEFLATE,
            length,
            checksum: record.crc32(),
        })
    }
}

/// Root owns the files and the function must read them, so of their rights only that to run counts.
/// As with `unzip`, a device or a FIFO becomes a plain file.
fn mode(attributes: u32, is_from_unix: bool, path: &[u8], length: u64) -> Result<u32> {
    let given = if is_from_unix { attributes >> 16 } else { 0 };
    let is_marked_folder = given & S_IFMT == S_IFDIR || attributes & DOS_FOLDER != 0;
    let has_slash = path.ends_with(b"/");
    match given & S_IFMT {
        _ if has_slash && length > 0 => Err(damaged("it is a folder, yet has contents")),
        _ if has_slash || is_marked_folder && length == 0 => Ok(FOLDER),
        S_IFLNK if (1..=MAX_PATH as u64).contains(&length) => Ok(S_IFLNK),
        S_IFLNK => Err(damaged(format!(
            "a link's target has from 1 to {MAX_PATH} bytes"
        ))),
        // With no mode to go by, any file may be a program.
        _ if matches!(given, 0 | PLACEHOLDER_MODE) || given & 0o111 != 0 => Ok(S_IFREG | 0o755),
        _ => Ok(S_IFREG | 0o644),
    }
}

/// A time with no zone is taken as UTC, which is a function's own.
fn modified(record: &ZipFileHeaderRecord) -> Option<Duration> {
    let time = record.last_modified();
    let (year, month, day) = (time.year(), time.month(), time.day());
    let (hour, minute, second) = (time.hour(), time.minute(), time.second());
    let time = UtcDateTime::from_components(year, month, day, hour, minute, second, 0)?;
    time.to_unix().try_into().ok().map(Duration::from_secs)
}
