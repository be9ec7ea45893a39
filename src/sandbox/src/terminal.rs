//! The user's terminal, and our own messages on standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use jumpjack_base::lock;
use jumpjack_error::{Context, Error, Result, printable};
use jumpjack_init::protocol::WindowSize;
use rustix::termios::{self, OptionalActions, Termios};

/// The settings to go back to, while the terminal is raw.
static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

static IS_SERVER: AtomicBool = AtomicBool::new(false);
/// How long a server waits for its output to be read.
pub(crate) const READER_TIMEOUT: Duration = Duration::from_secs(2);

/// Prints a line on standard error, which may be closed or raw.
pub fn say(line: impl Display) {
    let is_raw = lock(&SAVED).is_some() && io::stderr().is_terminal();
    let ending = if is_raw { "\r\n" } else { "\n" };
    let line = format!("{line}{ending}");
    let write = move || io::stderr().write_all(line.as_bytes());
    if !is_server() {
        return drop(write());
    }
    // A write that has stalled keeps the stream's lock, so all later lines are dropped.
    static IS_STALLED: AtomicBool = AtomicBool::new(false);
    if !IS_STALLED.load(Relaxed) {
        let (done, written) = mpsc::channel();
        std::thread::spawn(move || done.send(write()));
        IS_STALLED.store(written.recv_timeout(READER_TIMEOUT).is_err(), Relaxed);
    }
}

/// Prints an error that is no reason to stop.
pub fn warn(error: &Error) {
    say(format_args!("warning: {}", printable(&error.in_one_line())));
}

/// From now on, a terminal that closes does not end this process, and a stalled reader of its output
/// does not keep it from ending.
#[expect(unsafe_code, reason = "rustix cannot set a signal's action")]
pub fn behave_as_a_server() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
    IS_SERVER.store(true, Relaxed);
}

pub(crate) fn is_server() -> bool {
    IS_SERVER.load(Relaxed)
}

/// Whether the command is to have the terminal: it is both our input and our output, and ours to use.
pub(crate) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && !is_in_background()
}

/// Whether touching standard input would have job control stop us, as under `timeout` or `&`.
pub(crate) fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

pub(crate) fn size() -> WindowSize {
    termios::tcgetwinsize(io::stdout())
        .map(|size| WindowSize {
            rows: size.ws_row,
            columns: size.ws_col,
        })
        .unwrap_or_default()
}

/// While this lives, every key goes to the guest, whose own terminal does the editing and echoing.
pub(crate) struct RawMode(());

impl RawMode {
    pub fn enter() -> Result<Self> {
        // A release build aborts on a panic, and runs no destructor.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore();
            report(panic);
        }));
        let enter = || -> io::Result<Self> {
            let mut settings = termios::tcgetattr(io::stdin())?;
            *lock(&SAVED) = Some(settings.clone());
            let guard = Self(());
            settings.make_raw();
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &settings)?;
            Ok(guard)
        };
        enter().context(|| "cannot set the terminal up")
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

fn restore() {
    if let Some(settings) = lock(&SAVED).take() {
        // This fails only when the terminal is gone.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &settings);
    }
}
