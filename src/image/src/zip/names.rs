//! An entry's path, from the ways in which writers spell it.

use jumpjack_error::Result;
use rawzip::ZipFileHeaderRecord;
use rawzip::extra_fields::ExtraFieldId;

use super::{damaged, refused};

/// Linux's limit, less the NUL.
pub const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
const MAX_DEPTH: usize = 100;
/// The upper half of code page 437, which the format prescribes for a name that is not in UTF-8.
const CP437: &str = "\
    ÇüéâäàåçêëèïîìÄÅÉæÆôöòûùÿÖÜ¢£¥₧ƒáíóúñÑªº¿⌐¬½¼¡«»░▒▓│┤╡╢╖╕╣║╗╝╜╛┐\
    └┴┬├─┼╞╟╚╔╩╦╠═╬╧╨╤╥╙╘╒╓╫╪┘┌█▄▌▐▀αßΓπΣσµτΦΘΩδ∞φε∩≡±≥≤⌠⌡÷≈°∙·√ⁿ²■\u{a0}";

/// With slashes between its names, and checked against the limits.
pub fn path(record: &ZipFileHeaderRecord, is_from_unix: bool) -> Result<Vec<u8>> {
    let raw = record.file_path().as_bytes();
    let mut path = match unicode_path(record) {
        Some(path) => path.to_vec(),
        // Many writers use UTF-8 and do not say so, and a name on Unix is only bytes.
        None if is_from_unix || str::from_utf8(raw).is_ok() => raw.to_vec(),
        None => from_cp437(raw).into_bytes(),
    };
    if !is_from_unix {
        (path.iter_mut().filter(|byte| **byte == b'\\')).for_each(|byte| *byte = b'/');
    }
    check(&path).map(|()| path)
}

/// A path that begins with a slash begins at the zip's root, as any other does.
pub fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    (path.split(|&byte| byte == b'/')).filter(|name| !matches!(*name, b"" | b"."))
}

/// Info-ZIP's second spelling. Its checksum shows whether the entry was renamed since.
fn unicode_path<'a>(record: &'a ZipFileHeaderRecord) -> Option<&'a [u8]> {
    let (_, field) =
        (record.extra_fields()).find(|(id, _)| *id == ExtraFieldId::INFO_ZIP_UNICODE_PATH)?;
    let checksum = rawzip::crc32(record.file_path().as_bytes()).to_le_bytes();
    let path = field.strip_prefix(&[1])?.strip_prefix(&checksum)?;
    (!path.is_empty()).then_some(path)
}

fn from_cp437(bytes: &[u8]) -> String {
    let upper: Vec<char> = CP437.chars().collect();
    let decode = |&byte: &u8| match byte.checked_sub(0x80) {
        Some(place) => upper[usize::from(place)],
        None => byte.into(),
    };
    bytes.iter().map(decode).collect()
}

fn check(path: &[u8]) -> Result<()> {
    let too_long = |what: String| Err(refused(what, "shorten the path"));
    if path.len() > MAX_PATH {
        too_long(format!(
            "the path is longer than the limit of {MAX_PATH} bytes"
        ))
    } else if split(path).count() > MAX_DEPTH {
        too_long(format!(
            "the path is deeper than the limit of {MAX_DEPTH} names"
        ))
    } else if split(path).any(|name| name.len() > MAX_NAME) {
        too_long(format!(
            "a name is longer than the limit of {MAX_NAME} bytes"
        ))
    } else if split(path).any(|name| name == b"..") {
        Err(refused(
            "a path with \"..\" could leave the zip",
            "zip the files from inside their folder",
        ))
    } else if path.contains(&0) {
        Err(damaged("a path cannot have a NUL"))
    } else {
        Ok(())
    }
}
