//! A function's zip.

use std::io::Write;

use flate2::Compression;
use flate2::write::DeflateEncoder;
use jumpjack_error::ErrorKind;
use jumpjack_image::Source;
use rawzip::time::UtcDateTime;
use rawzip::{CompressionMethod, ZipArchiveWriter};

pub fn convert(bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir_in("/dev/shm").expect("it is writable");
    let mut zip = tempfile::tempfile_in(&folder).expect("it is writable");
    zip.write_all(bytes).expect("it has room");
    let result = jumpjack_image::convert(Source::Zip(&zip), None, &folder.path().join("image"));
    // The server would answer any other kind as a fault of its own.
    if let Err(error) = &result {
        let is_expected = matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Exhausted);
        assert!(is_expected && error.way_out().is_some(), "{error:?}");
    }
    result.is_ok()
}

/// From each entry's path, its Unix mode if it has one, and its content.
fn zip(method: CompressionMethod, entries: &[(&str, Option<u32>, &str)]) -> Vec<u8> {
    let write = || -> Result<_, rawzip::Error> {
        let mut zip = ZipArchiveWriter::new(Vec::new());
        zip.new_dir("folder/").create()?;
        for &(path, mode, text) in entries {
            let mut file = zip.new_file(path).compression_method(method);
            if let Some(mode) = mode {
                file = (file.unix_permissions(mode)).last_modified(UtcDateTime::from_unix(1 << 30));
            }
            let (mut entry, config) = file.start()?;
            let mut writer = config.wrap(match method {
                CompressionMethod::STORE => Box::new(&mut entry) as Box<dyn Write>,
                _ => Box::new(DeflateEncoder::new(&mut entry, Compression::fast())),
            });
            writer.write_all(text.as_bytes())?;
            // Dropping the encoder ends its stream.
            let (encoder, descriptor) = writer.finish()?;
            drop(encoder);
            entry.finish(descriptor)?;
        }
        zip.finish()
    };
    write().expect("it is in memory")
}

pub fn seeds() -> Vec<Vec<u8>> {
    let long = "long/".repeat(30);
    let entries = [
        ("bootstrap", Some(0o100_755), "text"),
        ("folder/größe", None, long.as_str()),
        ("a/b/link", Some(0o120_777), "../../folder"),
        ("bootstrap", None, ""),
    ];
    [CompressionMethod::STORE, CompressionMethod::DEFLATE]
        .map(|method| zip(method, &entries))
        .into()
}
