//! Counters, the log and boot traces, written without ever holding up a guest.

mod counter;
mod lines;
pub mod logger;
pub mod trace;

pub use counter::{Counter, Counts};
pub use lines::{LineSink, open_for_output};
