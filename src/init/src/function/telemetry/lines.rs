//! Cutting a process's output into one record for each line.

use super::super::reply::quoted;
use super::{Schema, Source, Telemetry};

/// A longer line comes in pieces. With each byte escaped, one still fits in a subscriber's buffer.
const MAX_LINE: usize = 64 << 10;

pub struct Lines {
    source: Source,
    unfinished: Vec<u8>,
}

impl Lines {
    pub fn new(source: Source) -> Self {
        let unfinished = Vec::new();
        Self { source, unfinished }
    }

    /// No `bytes` at all are the end of the output.
    pub fn add(&mut self, mut bytes: &[u8], telemetry: &Telemetry) {
        if !telemetry.is_on() {
            return;
        }
        if bytes.is_empty() && !self.unfinished.is_empty() {
            self.publish(telemetry);
        }
        while !bytes.is_empty() {
            let end = bytes.iter().position(|&it| it == b'\n');
            let length = end.map_or(bytes.len(), |it| it + 1);
            let (piece, rest) = bytes.split_at(length.min(MAX_LINE - self.unfinished.len()));
            self.unfinished.extend(piece);
            if piece.ends_with(b"\n") || self.unfinished.len() == MAX_LINE {
                self.publish(telemetry);
            }
            bytes = rest;
        }
    }

    fn publish(&mut self, telemetry: &Telemetry) {
        let line = quoted(&String::from_utf8_lossy(&self.unfinished));
        telemetry.publish(self.source, Schema::ALL, self.source.name(), &line);
        self.unfinished.clear();
    }
}
