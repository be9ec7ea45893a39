//! `logger`.

use std::path::PathBuf;

use jumpjack_error::{Error, Result};
use log::LevelFilter;
use serde::{Deserialize, Deserializer};

/// Settings of the log. One that is `None` stays as it is.
#[derive(Debug, Default, Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a logger object")]
#[non_exhaustive]
pub struct LoggerConfig {
    /// A file or a FIFO.
    pub log_path: Option<PathBuf>,
    /// The least important messages to write.
    #[serde(default, deserialize_with = "level")]
    pub level: Option<LevelFilter>,
    /// Whether lines name their level.
    pub show_level: Option<bool>,
    /// Whether lines name their place in the source.
    pub show_log_origin: Option<bool>,
    /// Only messages from modules that begin with this.
    pub module: Option<String>,
}

impl LoggerConfig {
    /// These settings, and those of `earlier` that they leave alone.
    #[must_use]
    pub fn over(self, earlier: Self) -> Self {
        Self {
            log_path: self.log_path.or(earlier.log_path),
            level: self.level.or(earlier.level),
            show_level: self.show_level.or(earlier.show_level),
            show_log_origin: self.show_log_origin.or(earlier.show_log_origin),
            module: self.module.or(earlier.module),
        }
    }
}

/// Reads the name of a level, in any case.
pub fn parse_level(name: &str) -> Result<LevelFilter> {
    let known = if name.eq_ignore_ascii_case("warning") {
        "warn"
    } else {
        name
    };
    known.parse().map_err(|_| {
        Error::new(format!("\"{name}\" is not a log level"))
            .help("use Off, Error, Warn, Info, Debug or Trace")
    })
}

fn level<'de, D: Deserializer<'de>>(json: D) -> Result<Option<LevelFilter>, D::Error> {
    Option::<String>::deserialize(json)?
        .map(|name| parse_level(&name).map_err(serde::de::Error::custom))
        .transpose()
}
