//! Counters, the log and boot traces, written without ever holding up a guest.

mod counter;
mod lines;
pub mod logger;
mod timing;
pub mod trace;

pub use counter::{Counter, Counts, take_group};
pub use lines::{LineSink, open_for_output};
pub use timing::{Stopwatch, Timing, start_timing};
