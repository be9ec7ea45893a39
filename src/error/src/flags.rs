//! Complaints about flags that the monitor and the jailer share.

use crate::{Error, Result, closest};

const MAX_ID_LENGTH: usize = 64;

/// Checks the name of a microVM, which goes into log lines and paths.
pub fn check_id(id: String) -> Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    if (1..=MAX_ID_LENGTH).contains(&id.len()) && id.bytes().all(is_allowed) {
        return Ok(id);
    }
    Err(
        Error::new(format!("\"{id}\" cannot be an --id")).help(format!(
            "use from 1 to {MAX_ID_LENGTH} letters, digits and hyphens"
        )),
    )
}

/// The error for `--flag`, with the nearest one in the program's `help` text.
pub fn unknown_flag(flag: &str, help: &str) -> Error {
    let words = help.split([' ', '\n', ',', ';', ']']);
    let meant = closest(flag, words.filter_map(|word| word.strip_prefix("--")));
    Error::new(format!("there is no flag --{flag}")).help(match meant {
        Some(meant) => format!("did you mean --{meant}?"),
        None => "see --help".into(),
    })
}
