//! The log: one JSON object on each line of standard output. A reader that stalls holds nothing up.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant, SystemTime};

use prometheus_client::metrics::counter::Counter;
use serde::Serialize;
use serde_json::Value;

/// Past this many waiting bytes, lines are dropped. Functions' output gets only half, and so never
/// crowds the server's own lines out.
const MAX_WAITING: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// What a function has printed.
    Output,
    Info,
    Warning,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    level: Level,
    event: &'a str,
    #[serde(flatten)]
    details: Value,
}

pub struct Log {
    lines: Sender<String>,
    waiting: Arc<AtomicUsize>,
    dropped: Counter,
}

/// What could drive a terminal, end a line, or turn the text around it backwards.
fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn millis(time: Duration) -> Value {
    (time.as_micros() as f64 / 1e3).into()
}

impl Log {
    pub fn start(dropped: Counter) -> Self {
        let (lines, queue) = mpsc::channel::<String>();
        let waiting = Arc::<AtomicUsize>::default();
        let (unwritten, lost) = (waiting.clone(), dropped.clone());
        std::thread::spawn(move || {
            while let Ok(first) = queue.recv() {
                let batch: String = [first].into_iter().chain(queue.try_iter()).collect();
                if io::stdout().write_all(batch.as_bytes()).is_err() {
                    lost.inc_by(batch.lines().count() as u64);
                }
                unwritten.fetch_sub(batch.len(), Relaxed);
            }
        });
        Self {
            lines,
            waiting,
            dropped,
        }
    }

    /// `details` is an object.
    pub fn write(&self, level: Level, event: &str, details: Value) {
        let limit = if level == Level::Output {
            MAX_WAITING / 2
        } else {
            MAX_WAITING
        };
        if self.waiting.load(Relaxed) > limit {
            self.dropped.inc();
            return;
        }
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let line = Line {
            time,
            level,
            event,
            details,
        };
        let line = crate::json_text::escaped(&line, is_unsafe) + "\n";
        self.waiting.fetch_add(line.len(), Relaxed);
        let _ = self.lines.send(line);
    }

    pub fn flush(&self, timeout: Duration) {
        let start = Instant::now();
        while self.waiting.load(Relaxed) > 0 && start.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
