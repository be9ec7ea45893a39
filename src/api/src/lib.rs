//! Firecracker's interface: its JSON, its HTTP API, and the life of a microVM behind them.
//!
//! A setting that this monitor cannot honour is refused by name, never ignored.
#![forbid(unsafe_code)]

pub mod bodies;
mod config_file;
mod description;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod hot_plug;
mod http;
mod metrics;
mod monitor;
mod request;
mod routes;
mod running;
mod setup;
mod text_file;
mod view;

pub use config_file::ConfigFile;
pub use description::Description;
pub use http::Server;
use jumpjack_error::{Error, Result};
pub use metrics::StartTimes;
pub use monitor::{Monitor, MonitorOptions};

/// The release of Firecracker whose interface this is.
pub const INTERFACE_VERSION: &str = "1.16.1";

/// The value of a field that has an older name too.
fn either_name<T>(
    (name, value): (&str, Option<T>),
    (old_name, old_value): (&str, Option<T>),
) -> Result<Option<T>> {
    if value.is_some() && old_value.is_some() {
        return Err(
            Error::new(format!("both {name} and its old name {old_name} are given"))
                .help(format!("take {old_name} out")),
        );
    }
    Ok(value.or(old_value))
}
