//! Handing a terminal's keys to the guest, and giving the terminal back however the monitor ends.

use std::io;
use std::sync::OnceLock;

use jumpjack_error::{Context, Result};
use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr};

static ORIGINAL: OnceLock<Termios> = OnceLock::new();

/// Only that thread may touch the terminal.
pub fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// A background job would be stopped for touching its terminal.
pub fn belongs_to_another_job() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// If standard input is a terminal, makes every key go to the guest, Ctrl-C included.
pub fn make_raw() -> Result<()> {
    let Ok(original) = tcgetattr(stdin()) else {
        return Ok(());
    };
    let mut raw = original.clone();
    raw.make_raw();
    // Log lines still need their carriage returns.
    raw.output_modes = original.output_modes;
    ORIGINAL.get_or_init(|| original);
    tcsetattr(stdin(), OptionalActions::Now, &raw)
        .map_err(io::Error::from)
        .context(|| "cannot set up the terminal")
}

/// A signal handler may call this. The other threads' filters keep them from the terminal.
pub fn restore() {
    if let Some(original) = ORIGINAL.get().filter(|_| is_main_thread()) {
        // It fails only where the terminal is gone.
        let _ = tcsetattr(stdin(), OptionalActions::Now, original);
    }
}
