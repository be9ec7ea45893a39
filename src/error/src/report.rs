//! What the monitor and the jailer write to standard error under `--log-format json`: one
//! [`Record`] on each line, and an [`Ending`] last.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// It belongs to the process, since a signal handler has to know it.
static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Takes the value of `--log-format`.
pub fn set_format(name: &str) -> Result<()> {
    if !matches!(name, "text" | "json") {
        let error = Error::new(format!("--log-format cannot be \"{name}\""));
        return Err(error.help("use text or json"));
    }
    IS_JSON.store(name == "json", Ordering::Relaxed);
    Ok(())
}

/// Whether this process writes records, and not text for people.
pub fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

/// One line.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Record {
    /// A line of the log.
    Log {
        /// Local time.
        time: String,
        /// The microVM's name.
        id: String,
        /// The thread that wrote it.
        thread: String,
        /// `ERROR`, `WARN`, `INFO`, `DEBUG` or `TRACE`.
        level: String,
        /// The text.
        message: String,
    },
    /// The last line, unless the process is killed.
    Ending(Ending),
}

/// How a process ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    /// Its exit status.
    pub status: u8,
    /// What the guest did, if the guest ended it.
    pub guest: Option<GuestExit>,
    /// What went wrong, if anything did.
    pub error: Option<Error>,
}

/// How a guest chose to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuestExit {
    /// It asked for a reset. A panic under `panic=1` ends this way too.
    Reboot,
    /// It turned the power off.
    PowerOff,
}

impl Record {
    /// With its line end.
    pub fn to_line(&self) -> String {
        serde_json::to_string(self).expect("it has only text and numbers") + "\n"
    }
}

impl Ending {
    /// The ending of a process that failed.
    pub fn failure(error: Error, status: u8) -> Self {
        Self {
            status,
            guest: None,
            error: Some(error),
        }
    }

    /// What to write to standard error. As text, only an error is told.
    pub fn to_lines(self) -> String {
        if is_json() {
            return Record::Ending(self).to_line();
        }
        (self.error).map_or_else(String::new, |error| error.report() + "\n")
    }
}

/// As [`Ending::to_lines`] for an error of the kind `Signal`, but it allocates nothing.
pub fn write_fatal(mut to: impl Write, status: u8, message: &str, help: &str) -> io::Result<()> {
    #[derive(Serialize)]
    struct Borrowed<'a> {
        kind: ErrorKind,
        message: &'a str,
        help: &'a str,
    }
    if !is_json() {
        return writeln!(to, "error: {message}\nhelp: {help}");
    }
    write!(
        to,
        r#"{{"type":"ending","status":{status},"guest":null,"error":"#
    )?;
    let kind = ErrorKind::Signal;
    serde_json::to_writer(
        &mut to,
        &Borrowed {
            kind,
            message,
            help,
        },
    )?;
    writeln!(to, "}}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_handler_writes_the_same_record_as_any_other_code() {
        set_format("json").unwrap();
        let (message, mut line) = ("a \"b\"\n{", Vec::new());
        write_fatal(&mut line, 150, message, "c").unwrap();
        let error = Error::new(message).help("c").with_kind(ErrorKind::Signal);
        assert_eq!(line, Ending::failure(error, 150).to_lines().as_bytes());
    }
}
