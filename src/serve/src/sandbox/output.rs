//! What a function prints: lines for the log, and the tail that a caller may ask for.

use std::collections::VecDeque;
use std::sync::Arc;

use serde_json::json;
use tokio::time::Instant;

use super::token_bucket::TokenBucket;
use crate::deployment::Deployment;
use crate::log::Level;

/// As on Lambda.
const TAIL: usize = 4096;
/// A longer line is split.
const MAX_LINE: usize = 256 << 10;
const LINE_OVERHEAD: usize = 200;

pub struct Output {
    deployment: Arc<Deployment>,
    sandbox: u64,
    pub request: Option<String>,
    line: Vec<u8>,
    tail: VecDeque<u8>,
    rate_limit: TokenBucket,
    dropped: u64,
}

impl Output {
    pub fn new(deployment: Arc<Deployment>, sandbox: u64) -> Self {
        Self {
            deployment,
            sandbox,
            request: None,
            line: Vec::new(),
            tail: VecDeque::new(),
            rate_limit: TokenBucket::full(Instant::now()),
            dropped: 0,
        }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.add_to_tail(bytes);
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece);
            if piece.ends_with(b"\n") || self.line.len() >= MAX_LINE {
                self.log_line();
            }
        }
    }

    pub fn add_to_tail(&mut self, bytes: &[u8]) {
        self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
    }

    pub fn take_tail(&mut self) -> Vec<u8> {
        self.tail.drain(..).collect()
    }

    /// Ends a line that was left open, and says how many were dropped.
    pub fn flush(&mut self) {
        if !self.line.is_empty() {
            self.add(b"\n");
        }
        if let lines @ 1.. = std::mem::take(&mut self.dropped) {
            let details = json!({"sandbox": self.sandbox, "request": self.request, "lines": lines});
            self.deployment
                .log(Level::Warning, "output_dropped", details);
        }
    }

    fn log_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        let text = String::from_utf8_lossy(&line);
        let escapes = text.chars().filter(|it| it.is_control()).count();
        let cost = text.len() + 5 * escapes + LINE_OVERHEAD;
        if !self.rate_limit.take(cost, Instant::now()) {
            self.dropped += 1;
            self.deployment.host.metrics.dropped_lines.inc();
            return;
        }
        let details = json!({"sandbox": self.sandbox, "request": self.request, "text": text.trim_end_matches(['\r', '\n'])});
        self.deployment.log(Level::Output, "output", details);
    }
}
