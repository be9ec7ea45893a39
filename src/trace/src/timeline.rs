//! What a trace holds, by either method.

use std::ops::Range;

/// Times are nanoseconds on `CLOCK_MONOTONIC`.
#[derive(Default)]
pub struct Timeline {
    /// The start of the monitor's process.
    pub(crate) origin: u64,
    /// The monitor's own, if it took the timestamps.
    pub(crate) phases: Vec<Phase>,
    pub(crate) markers: Vec<Marker>,
    pub(crate) has_lost_markers: bool,
    pub(crate) is_emulated: bool,
}

/// A phase may come in many pieces, on several threads.
pub struct Phase {
    pub name: String,
    pub thread: u64,
    pub time: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Marker {
    pub byte: u8,
    pub at: u64,
}

/// A stretch of the guest's boot.
#[derive(Debug, PartialEq)]
pub struct Step {
    pub name: String,
    /// How many other steps it lies in.
    pub depth: usize,
    pub time: Range<u64>,
}

impl Timeline {
    pub(crate) fn from(origin: u64) -> Self {
        Self {
            origin,
            is_emulated: jumpjack_telemetry::trace::clock_is_emulated(),
            ..Self::default()
        }
    }

    pub(crate) fn clock(&self) -> &'static str {
        if self.is_emulated {
            "emulated"
        } else {
            "native"
        }
    }
}
