//! The results of commands with `--json`.

use jumpjack_error::{Error, Result};
use serde::Serialize;

/// Prints `result` on one line.
pub fn print(result: &impl Serialize) -> Result<()> {
    crate::output::print(&(serde_json::to_string(result).map_err(Error::new)? + "\n"))
}
