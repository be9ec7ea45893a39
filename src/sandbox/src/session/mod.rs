//! One command in one virtual machine, made to behave as a local command does.

mod forward;
mod heartbeat;
mod relay;
mod signals;
mod stdio;
mod time_limit;

use std::time::Duration;

pub use forward::{Forward, PortPair};
use heartbeat::Heartbeat;
use jumpjack_base::TempFolder;
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_init::protocol::{Process, Report, Request, Role, Setup, Status};
use relay::{Interruption, MORE_MEMORY, OUTPUT_TIMEOUT, Relay, out_of_turn};
use signals::Signals;
pub use signals::await_stop;
use time_limit::Countdown;
pub use time_limit::TimeLimit;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::connection::{Connection, Event, GuestProcess};
use crate::emulated::Offers;
use crate::helper::{Helper, failure_of};
use crate::terminal::{RawMode, say};
use crate::vm::{Vm, runtime};

/// Far beyond any healthy boot, even an emulated one on a busy host.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const BOOT_STEPS: u32 = 30;
/// How long a guest that is going down gets to finish its log.
const EXIT_GRACE: Duration = Duration::from_secs(1);
/// How long a helper may take to exit, once it has closed its socket.
const HELPER_GRACE: Duration = Duration::from_millis(200);
/// As `timeout` gives it.
const TIMED_OUT: u8 = 124;
/// The panics of a kernel that has nothing left to kill.
const OUT_OF_MEMORY: [&str; 2] = [
    "not syncing: System is deadlocked on memory",
    "not syncing: Out of memory",
];

/// A command that gets this process's standard streams, terminal and signals.
pub struct Session {
    /// How init sets the guest up.
    pub setup: Setup,
    /// The command. The session decides its streams and its role.
    pub process: Process,
    /// TCP ports that lead into the guest.
    pub forwards: Vec<Forward>,
    /// Sockets that the emulated host can reach.
    pub offers: Option<Offers>,
    /// Files that are needed only until the guest is up.
    pub boot_files: Option<TempFolder>,
    /// How long the command may run, from when the guest is up.
    pub time_limit: Option<TimeLimit>,
    /// The servers of its folders. Without one it would hang, so the failure of one ends it.
    pub helpers: Vec<Helper>,
}

impl Session {
    /// Calls `start` in a runtime of its own, runs the command, and returns the status to exit with.
    pub fn run(mut self, start: impl FnOnce() -> Result<Vm>) -> Result<u8> {
        let (mut helpers, time_limit) = (std::mem::take(&mut self.helpers), self.time_limit);
        let has_user_devices =
            self.setup.network.is_some() || !self.setup.drives.is_empty() || !helpers.is_empty();
        runtime()?.block_on(async {
            let (mut signals, resizes) = (Signals::catch()?, signal(SignalKind::window_change())?);
            let mut vm = start()?;
            let ending = tokio::select! {
                biased;
                ending = self.supervise(&mut vm, &mut signals, resizes) => ending,
                error = failure_of(&mut helpers) => Err(Interruption::Failed(error)),
            };
            let result = match ending {
                Ok(status) => Ok(status.code()),
                Err(Interruption::Signal(number)) => Ok(Status::Killed(number).code()),
                Err(Interruption::TimedOut) => {
                    vm.kill();
                    let limit = time_limit.expect("it has run out");
                    say(format_args!(
                        "jumpjack: the command was stopped at its time limit of {limit}"
                    ));
                    Ok(TIMED_OUT)
                }
                // A monitor whose server has not come up can only tell that it has hung up.
                Err(Interruption::Lost(symptom)) => {
                    match helpers.iter_mut().find_map(|it| it.failure(HELPER_GRACE)) {
                        Some(error) => Err(error),
                        None => Err(explain(&mut vm, symptom).await),
                    }
                }
                Err(Interruption::Failed(error)) => Err(error),
            };
            // The guest has nothing left to flush, but the next run may want its TAP or drive at once.
            if has_user_devices {
                vm.end(Duration::ZERO).await;
            }
            result
        })
    }

    async fn supervise(
        mut self,
        vm: &mut Vm,
        signals: &mut Signals,
        mut resizes: Signal,
    ) -> Result<Status, Interruption> {
        let is_emulated_host = vm.is_emulated_host();
        let heartbeat = is_emulated_host.then(Heartbeat::new).transpose();
        let heartbeat = heartbeat.map_err(Interruption::Failed)?;
        (self.process.streams, self.process.role) = (stdio::describe(), Role::Main);
        let is_raw = self.process.streams.terminal.is_some();
        let (mut connection, process) = tokio::select! {
            biased;
            number = signals.next() => return Err(Interruption::Signal(number)),
            error = boot_timeout(is_emulated_host) => return Err(Interruption::Lost(error)),
            started = boot(vm, self.setup, self.process) => started?,
        };
        let _raw_mode = (is_raw.then(RawMode::enter).transpose()).map_err(Interruption::Failed)?;
        let forwarded = forward::start(connection.link(), self.forwards);
        if let Some(offers) = self.offers {
            let link = connection.link().clone();
            std::thread::spawn(|| offers.answer(link));
        }
        let relay = Relay::start(&mut connection, process, is_raw, heartbeat);
        drop(self.boot_files);
        let mut countdown = Countdown::start(self.time_limit);
        let status = relay.run(signals, &mut resizes, &mut countdown).await?;
        if countdown.has_expired() {
            return Err(Interruption::TimedOut);
        }
        // What the command sent to its clients just before its end may still be on its way.
        tokio::select! {
            biased;
            _ = timeout(OUTPUT_TIMEOUT, forwarded.delivered()) => {}
            () = async { while connection.next().await.is_ok() {} } => {}
        }
        Ok(status)
    }
}

/// Both requests go at once, so that init need not wait for the second.
async fn boot(
    vm: &mut Vm,
    setup: Setup,
    process: Process,
) -> Result<(Connection, GuestProcess), Interruption> {
    let ended = |error: Error| {
        Interruption::Lost(Error::new("it ended before the command began").with_kind(error.kind()))
    };
    let mut connection = vm.connect().await.map_err(ended)?;
    connection.send(Request::SetUp(setup));
    let process = connection.spawn(process);
    match connection.next().await.map_err(ended)? {
        Event::Report(Report::Ready, _) => Ok((connection, process)),
        Event::Report(Report::Failed(error), _) => Err(Interruption::Lost(error)),
        _ => Err(out_of_turn()),
    }
}

async fn boot_timeout(is_emulated_host: bool) -> Error {
    // Steps are counted in place of time, so that a process which was stopped does not blame the guest.
    for _ in 0..BOOT_STEPS {
        sleep(BOOT_TIMEOUT / BOOT_STEPS).await;
    }
    let symptom = format!("it was not up after {} s", BOOT_TIMEOUT.as_secs());
    match is_emulated_host {
        true => heartbeat::frozen(&symptom),
        false => Error::new(symptom).with_kind(ErrorKind::TimedOut),
    }
}

/// Ends the guest, shows the end of its log, and returns the best account of what happened: the
/// monitor's own, else `symptom`.
async fn explain(vm: &mut Vm, mut symptom: Error) -> Error {
    let exit = vm.end(EXIT_GRACE).await;
    let name = if vm.is_emulated_host() {
        "the emulated host"
    } else {
        "the microVM"
    };
    show(&format!("the end of {name}'s kernel log"), &exit.console);
    if let Some(error) = exit.error {
        return error;
    }
    if vm.is_emulated_host() {
        show("QEMU said", &exit.log);
    }
    if (exit.console.iter()).any(|line| OUT_OF_MEMORY.iter().any(|words| line.contains(words))) {
        symptom =
            (Error::new("it ran out of memory").help(MORE_MEMORY)).with_kind(ErrorKind::Exhausted);
    }
    if let Some(status) = exit.status.filter(|status| !status.success()) {
        symptom = Error::new(format!("{symptom} ({status})")).with_kind(symptom.kind());
    }
    symptom.context(format!("{name} failed"))
}

fn show(title: &str, lines: &[String]) {
    if !lines.is_empty() {
        say(format_args!("jumpjack: {title}:"));
        lines
            .iter()
            .for_each(|line| say(format_args!("    {line}")));
    }
}
