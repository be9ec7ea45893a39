//! Lines for containerd's log, in its own style.

use std::io::{self, Write};

use jumpjack_error::Error;

pub fn info(pod: &str, message: &str) {
    write("info", pod, message);
}

pub fn warn(pod: &str, error: &Error) {
    write("warning", pod, &error.in_one_line());
}

/// The quoting keeps a guest's text on one line. A FIFO takes a short line whole, or not at all.
fn write(level: &str, pod: &str, message: &str) {
    let message: String = message.chars().take(400).collect();
    let line = format!("level={level} runtime=jumpjack id={pod:?} msg={message:?}\n");
    let _ = io::stderr().write_all(line.as_bytes());
}
