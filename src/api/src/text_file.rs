//! JSON files that people write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use jumpjack_base::decode_text;
use jumpjack_error::{Context, Error, ErrorKind, Result, suggestion_for};
use serde::de::DeserializeOwned;

/// Far more than any configuration needs.
pub(crate) const MAX_SIZE_KIB: u64 = 1024;
/// The parser's own.
const MAX_DEPTH: usize = 127;

/// Reads a file or a pipe of at most `limit_kib`. `what` names it in errors.
pub(crate) fn read_json<T: DeserializeOwned>(what: &str, path: &Path, limit_kib: u64) -> Result<T> {
    let read = || {
        let (mut bytes, limit) = (Vec::with_capacity(4096), limit_kib.saturating_mul(1024));
        File::open(path)
            .and_then(|file| file.take(limit.saturating_add(1)).read_to_end(&mut bytes))
            .help("check the path and its permissions")?;
        if bytes.len() as u64 > limit {
            return Err(
                Error::new(format!("it is larger than the limit of {limit_kib} KiB"))
                    .help("check that this is the right file"),
            );
        }
        parse_json(&bytes)
    };
    read().context(|| format!("cannot use the {what} \"{}\"", path.display()))
}

/// Takes UTF-8, or UTF-16 with a byte order mark.
pub(crate) fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    (serde_json::from_str(&decode_text(bytes)?).map_err(explain)).with_kind(ErrorKind::Invalid)
}

pub(crate) fn explain(error: serde_json::Error) -> Error {
    let complaint = error.to_string();
    if let Some(place) = complaint.strip_prefix("recursion limit exceeded") {
        return Error::new(format!(
            "it is nested deeper than the limit of {MAX_DEPTH} levels{place}"
        ))
        .help("flatten it");
    }
    let help = suggestion_for(&complaint);
    Error::new(complaint)
        .help((help.as_deref()).unwrap_or("correct the JSON; docs/openapi.json lists the fields"))
}
