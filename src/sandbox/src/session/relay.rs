//! Standing in for a running command: its streams and signals, up to the last of its output.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jumpjack_error::{Error, ErrorKind};
use jumpjack_init::protocol::{ProcessId, Report, Request, Status};
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use tokio::signal::unix::Signal;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::{Instant, sleep_until, timeout};

use super::heartbeat::Heartbeat;
use super::signals::Signals;
use super::stdio::{self, Notice, Progress};
use super::time_limit::Countdown;
use crate::connection::{Connection, Event, GuestProcess};
use crate::terminal::{self, READER_TIMEOUT, say};

/// How long a guest may take to show that it is alive, once the user wants the command stopped.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long output waits for a reader, once the user has killed the command or the guest is gone.
pub const OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);
/// A command may catch a signal to stop, as a local one may. At this many, the guest is ended.
const MAX_STOP_SIGNALS: u32 = 3;
/// Far more than a command that has ended can have left in its pipes.
const MAX_LAST_OUTPUT: usize = 16 << 20;
pub const MORE_MEMORY: &str = "give it more with --memory";

/// Why a session ended without the command's status.
pub enum Interruption {
    /// The user gave up, with this signal.
    Signal(u8),
    /// The command has run for longer than it may.
    TimedOut,
    /// The guest has gone, or has never come up.
    Lost(Error),
    /// A failure that needs no kernel log to explain it.
    Failed(Error),
}

pub struct Relay<'a> {
    connection: &'a mut Connection,
    id: ProcessId,
    notices: UnboundedReceiver<Notice>,
    heartbeat: Option<Heartbeat>,
    status: Option<Status>,
    /// Outputs that are still being written.
    open_outputs: u32,
    progress: Arc<Progress>,
    stop_signals: u32,
    has_run_out_of_memory: bool,
    /// When to give up, and the signal that this is then put down to.
    deadline: Option<(Instant, u8)>,
}

impl<'a> Relay<'a> {
    /// Only the emulated host has a `heartbeat`.
    pub fn start(
        connection: &'a mut Connection,
        process: GuestProcess,
        is_raw: bool,
        heartbeat: Option<Heartbeat>,
    ) -> Self {
        let (sender, notices) = mpsc::unbounded_channel();
        let progress = Arc::<Progress>::default();
        stdio::relay_output(
            process.stdout,
            io::stdout(),
            sender.clone(),
            progress.clone(),
        );
        stdio::relay_output(
            process.stderr,
            io::stderr(),
            sender.clone(),
            progress.clone(),
        );
        stdio::relay_input(process.stdin, sender, is_raw);
        Self {
            connection,
            id: process.id,
            notices,
            heartbeat,
            status: None,
            open_outputs: 2,
            progress,
            stop_signals: 0,
            has_run_out_of_memory: false,
            deadline: None,
        }
    }

    /// Whatever can block has a thread of its own, so no guest can keep this from ending.
    pub async fn run(
        mut self,
        signals: &mut Signals,
        resizes: &mut Signal,
        countdown: &mut Countdown,
    ) -> Result<Status, Interruption> {
        loop {
            if let (Some(status), 0) = (self.status, self.open_outputs) {
                return Ok(status);
            }
            tokio::select! {
                biased;
                number = signals.next() => self.pass_signal(number)?,
                () = until(self.deadline.map(|it| it.0)) => {
                    return self.status.ok_or_else(|| self.give_up());
                }
                () = until(countdown.due) => self.on_time_limit(countdown)?,
                () = until(self.heartbeat.as_ref().map(|it| it.due)) => self.ping()?,
                _ = resizes.recv() => self.connection.send(Request::Resize(self.id, terminal::size())),
                Some(notice) = self.notices.recv() => self.on_notice(notice)?,
                event = self.connection.next() => match event {
                    Ok(Event::Report(report, _)) => self.on_report(report)?,
                    Ok(Event::Readable(_)) => {}
                    Err(error) => return Err(self.on_disconnect(error).await),
                },
            }
        }
    }

    /// A command that has ended in time keeps its status and its output, however slow the reader is. But
    /// a guest can claim that end and go on.
    fn on_time_limit(&mut self, countdown: &mut Countdown) -> Result<(), Interruption> {
        if self.status.is_some() && !countdown.has_expired() {
            let is_plausible = self.progress.written.load(Relaxed) < MAX_LAST_OUTPUT;
            let is_waiting_for_reader = self.progress.writing.load(Relaxed) > 0;
            return (is_plausible && countdown.linger(is_waiting_for_reader))
                .then_some(())
                .ok_or(Interruption::TimedOut);
        }
        let signal = countdown.step().ok_or(Interruption::TimedOut)?;
        self.connection.send(Request::Signal(self.id, signal));
        Ok(())
    }

    fn ping(&mut self) -> Result<(), Interruption> {
        (self.heartbeat.iter_mut().try_for_each(Heartbeat::ping)).map_err(Interruption::Lost)?;
        self.connection.send(Request::Ping);
        Ok(())
    }

    /// What a command printed just before its guest crashed is often the best clue, so it is passed on.
    async fn on_disconnect(&mut self, error: Error) -> Interruption {
        let last_output = async {
            while self.open_outputs > 0 {
                if !matches!(self.notices.recv().await, Some(Notice::InterruptKey)) {
                    self.open_outputs -= 1;
                }
            }
        };
        let _ = timeout(OUTPUT_TIMEOUT, last_output).await;
        Interruption::Lost(match error.kind() {
            ErrorKind::Guest => error,
            kind => Error::new("it ended before the command did").with_kind(kind),
        })
    }

    fn on_notice(&mut self, notice: Notice) -> Result<(), Interruption> {
        match notice {
            Notice::InterruptKey => self.check_alive(SIGINT.to_le_bytes()[0]),
            Notice::OutputDone(Ok(())) => self.open_outputs -= 1,
            Notice::OutputDone(Err(error)) => {
                let error = Error::from(error).context("cannot pass the command's output on");
                return Err(Interruption::Failed(error));
            }
        }
        Ok(())
    }

    fn on_report(&mut self, report: Report) -> Result<(), Interruption> {
        match (report, self.status) {
            (Report::Pong, status) => {
                self.heartbeat.iter_mut().for_each(Heartbeat::pong);
                self.deadline.take_if(|_| status.is_none());
            }
            (Report::Ended(id, status), None) if id == self.id => self.on_end(status),
            (Report::NotStarted(id, error), None) if id == self.id => {
                // A shell's statuses.
                let code = match error.kind() {
                    ErrorKind::NotFound => 127,
                    ErrorKind::PermissionDenied | ErrorKind::Unsupported => 126,
                    _ => return Err(Interruption::Failed(error)),
                };
                say(error.report());
                self.on_end(Status::Exited(code));
            }
            (Report::OutOfMemory, _) => {
                if !std::mem::replace(&mut self.has_run_out_of_memory, true) {
                    let name = self.heartbeat.as_ref().map_or("guest", |_| "emulated host");
                    say(format_args!(
                        "jumpjack: the {name} ran out of memory; {MORE_MEMORY}"
                    ));
                }
            }
            (Report::Failed(error), _) => return Err(Interruption::Lost(error)),
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    fn on_end(&mut self, status: Status) {
        self.status = Some(status);
        self.progress.written.store(0, Relaxed);
        self.deadline = match status {
            Status::Killed(signal) if self.stop_signals > 0 => {
                Some((Instant::now() + OUTPUT_TIMEOUT, signal))
            }
            _ if terminal::is_server() => Some((Instant::now() + READER_TIMEOUT, 0)),
            _ => None,
        };
    }

    fn pass_signal(&mut self, number: u8) -> Result<(), Interruption> {
        if matches!(number.into(), SIGINT | SIGQUIT | SIGTERM | SIGHUP) {
            self.stop_signals += 1;
            if self.status.is_some() || self.stop_signals == MAX_STOP_SIGNALS {
                return Err(Interruption::Signal(number));
            }
            self.check_alive(number);
        }
        self.connection.send(Request::Signal(self.id, number));
        Ok(())
    }

    fn check_alive(&mut self, signal: u8) {
        if self.deadline.is_none() {
            self.deadline = Some((Instant::now() + PING_TIMEOUT, signal));
            self.connection.send(Request::Ping);
        }
    }

    fn give_up(&self) -> Interruption {
        say("jumpjack: the guest does not answer, so it was stopped");
        Interruption::Signal(self.deadline.map_or(0, |(_, signal)| signal))
    }
}

pub fn out_of_turn() -> Interruption {
    Interruption::Lost(Error::new("its init sent a report out of turn").with_kind(ErrorKind::Guest))
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
