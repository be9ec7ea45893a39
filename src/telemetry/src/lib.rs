//! Counters and the log, written without ever holding up a guest.

mod counter;
mod lines;
pub mod logger;

pub use counter::{Counter, Counts};
pub use lines::{LineSink, open_for_output};
