//! Errors that name the thing, the cause and the way out.
//!
//! Each layer says only its own part, and [`Error::report`] prints the chain once:
//!
//! ```
//! use jumpjack_error::{Context, Error};
//!
//! let error = Err::<(), _>(Error::new("it is empty").help("copy it again"))
//!     .context(|| "cannot load \"vmlinux\"")
//!     .unwrap_err();
//! assert_eq!(
//!     error.report(),
//!     "error: cannot load \"vmlinux\": it is empty\nhelp: copy it again"
//! );
//! ```
#![forbid(unsafe_code)]

pub mod flags;
mod kind;
pub mod report;
mod spelling;
mod toml;

use std::fmt::{self, Display};
use std::io;

pub use kind::ErrorKind;
use serde::{Deserialize, Serialize};
pub use spelling::{closest, suggestion_for};
pub use toml::in_toml;

/// A result with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong and, where one is known, the way out. Programs go by its kind, never its text.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
}

impl Error {
    /// An error with no further cause.
    pub fn new(message: impl Display) -> Self {
        Self {
            kind: ErrorKind::Other,
            message: message.to_string(),
            help: None,
        }
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Sets the kind, unless a layer closer to the cause has given one.
    #[must_use]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        if self.kind == ErrorKind::Other {
            self.kind = kind;
        }
        self
    }

    /// The way out, if one is known.
    pub fn way_out(&self) -> Option<&str> {
        self.help.as_deref()
    }

    /// Adds the way out, unless a layer closer to the cause has given one.
    #[must_use]
    pub fn help(mut self, help: impl Display) -> Self {
        self.help.get_or_insert_with(|| help.to_string());
        self
    }

    /// Says what was being done when this went wrong.
    #[must_use]
    pub fn context(mut self, doing: impl Display) -> Self {
        self.message = format!("{doing}: {}", self.message);
        self
    }

    /// The cause and the way out, where there is room for one line only.
    pub fn in_one_line(&self) -> String {
        match &self.help {
            Some(help) => format!("{}; {help}", self.message),
            None => self.message.clone(),
        }
    }

    /// The `error:` and `help:` lines for standard error.
    pub fn report(&self) -> String {
        let message = printable(&self.message);
        match &self.help {
            Some(help) => format!("error: {message}\nhelp: {}", printable(help)),
            None => format!("error: {message}"),
        }
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(&error).with_kind(error.kind().into())
    }
}

/// [`Error::context`], [`Error::help`] and [`Error::with_kind`] for results.
pub trait Context<T> {
    /// Says what was being done when this went wrong.
    fn context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T>;
    /// Adds the way out, unless a layer closer to the cause has given one.
    fn help(self, help: &str) -> Result<T>;
    /// Sets the kind, unless a layer closer to the cause has given one.
    fn with_kind(self, kind: ErrorKind) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().context(doing()))
    }

    fn help(self, help: &str) -> Result<T> {
        self.map_err(|error| error.into().help(help))
    }

    fn with_kind(self, kind: ErrorKind) -> Result<T> {
        self.map_err(|error| error.into().with_kind(kind))
    }
}

/// Escapes control characters, so that text from a file or a guest cannot forge a line or drive
/// the terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_help_closest_to_the_cause_wins() {
        let error = Error::new("cause").help("inner").context("a").help("outer");
        assert_eq!(error.report(), "error: a: cause\nhelp: inner");
    }

    #[test]
    fn control_characters_stay_text() {
        let error = Error::new("a\nhelp: \x1b[2J");
        assert_eq!(error.report(), "error: a\\nhelp: \\u{1b}[2J");
    }
}
