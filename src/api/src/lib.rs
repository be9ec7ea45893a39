//! Firecracker's JSON, and how it becomes a machine. docs/monitor.md lists the fields.
//!
//! A setting that this monitor cannot honour is refused by name, never ignored.
#![forbid(unsafe_code)]

mod boot_source;
mod config_file;
mod drive;
mod logger;
mod machine_config;
mod vsock;

pub use config_file::ConfigFile;
use jumpjack_error::{Error, Result};
pub use logger::{LoggerConfig, parse_level};

/// Fails if a setting that is not supported `is_used`.
fn refuse_if(is_used: bool, setting: &str) -> Result<()> {
    if is_used {
        return Err(Error::new(format!("{setting} is not supported"))
            .help("take it out; docs/monitor.md lists what is"));
    }
    Ok(())
}
