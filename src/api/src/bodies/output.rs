//! `logger`, `metrics` and `serial`: where the monitor's output goes.

use std::path::PathBuf;
use std::sync::Arc;

use jumpjack_error::{Context, Result};
use jumpjack_machine::Console;
use jumpjack_telemetry::logger::{LoggerConfig, parse_level};
use jumpjack_telemetry::open_for_output;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Body;
use super::limiter::BucketBody;
use crate::either_name;
use crate::metrics::{Labels, Reporter};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a logger object")]
pub(crate) struct LoggerBody {
    log_path: Option<PathBuf>,
    level: Option<String>,
    show_level: Option<bool>,
    show_log_origin: Option<bool>,
    module: Option<String>,
    log_fifo: Option<PathBuf>,
}

impl Body for LoggerBody {
    fn is_deprecated(&self) -> bool {
        self.log_fifo.is_some()
    }
}

impl LoggerBody {
    pub fn check(self) -> Result<LoggerConfig> {
        let mut config = LoggerConfig::default();
        config.log_path = either_name(("log_path", self.log_path), ("log_fifo", self.log_fifo))?;
        config.level = self.level.as_deref().map(parse_level).transpose()?;
        (config.show_level, config.show_log_origin) = (self.show_level, self.show_log_origin);
        config.module = self.module;
        Ok(config)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a metrics object")]
pub(crate) struct MetricsBody {
    metrics_path: PathBuf,
    emit_id: Option<bool>,
    properties: Option<Map<String, Value>>,
}

impl Body for MetricsBody {}

impl MetricsBody {
    /// `id` is the microVM's.
    pub fn open(self, reporter: &mut Reporter, id: &str) -> Result<()> {
        let id = (self.emit_id == Some(true)).then_some(id);
        reporter.open(&self.metrics_path, Labels::new(id, self.properties)?)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a serial object")]
pub(crate) struct SerialBody {
    serial_out_path: Option<PathBuf>,
    rate_limiter: Option<BucketBody>,
}

impl Body for SerialBody {}

impl SerialBody {
    /// `standard`, changed.
    pub fn open(self, standard: &Console) -> Result<Console> {
        let mut console = standard.clone();
        console.limit = self.rate_limiter.map(Into::into);
        if let Some(path) = self.serial_out_path {
            let file = open_for_output(&path)
                .context(|| format!("cannot open the serial_out_path \"{}\"", path.display()))?;
            // With its output elsewhere, the console is not the terminal's.
            (console.input, console.output, console.waits_for_reader) =
                (None, Arc::new(file), false);
        }
        Ok(console)
    }
}
