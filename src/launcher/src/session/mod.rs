//! One command in one virtual machine, made to behave as a local command does.
//!
//! Whatever can block has a thread of its own, and reports to the main thread as an [`Event`].
//! The main thread waits on nothing else, so no guest can keep it from ending the session.

mod conversation;
mod events;
mod forward;
mod heartbeat;
mod machine;
mod stdio;

use std::ffi::OsString;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::time::{Duration, Instant};

use jumpjack_error::{Error, Result};
use jumpjack_init::wire::{Link, Message, Status};

use crate::scratch::Scratch;
use conversation::Conversation;
use events::{Event, Events};
pub use forward::{Forward, PortPair};
use heartbeat::Heartbeat;
pub use machine::Hypervisor;
use machine::Machine;

/// Far beyond any healthy boot, even an emulated one on a busy host.
const BOOT_PATIENCE: Duration = Duration::from_secs(300);
const BOOT_STEPS: u32 = 30;
const MORE_MEMORY: &str = "give it more with --memory";

/// All that a session needs.
pub struct Session {
    pub hypervisor: Hypervisor,
    /// Starts the hypervisor.
    pub command: Command,
    /// Where the guest's init will connect.
    pub listener: UnixListener,
    /// Files that are needed only until the guest is up.
    pub boot_files: Option<Scratch>,
    /// The program that the guest is to run, for messages.
    pub program: OsString,
    pub forwards: Vec<Forward>,
    /// Whether the machine has a TAP or a drive of the user's, which the next run may want at once.
    pub has_user_devices: bool,
}

/// Why a session ended without the command's status.
enum Interruption {
    /// The user gave up, with this signal.
    Signal(u8),
    /// The machine has gone, or has never come up.
    Lost(Error),
    /// A failure that needs no kernel log to explain it.
    Failed(Error),
}

impl Session {
    /// Boots the machine, runs the command and returns the status to exit with. The machine is
    /// killed, and as a rule not waited for: it has nothing left to flush.
    pub fn run(self) -> Result<u8> {
        let is_emulated = self.hypervisor == Hypervisor::Qemu;
        let heartbeat = is_emulated.then(Heartbeat::new).transpose()?;
        let events = Events::new();
        events.watch_signals()?;
        let mut machine = Machine::start(self.hypervisor, self.command, events.sender())?;
        if self.has_user_devices {
            machine.wait_on_drop();
        }
        events.watch_guest(self.listener);
        let outcome = await_boot(&events, is_emulated).and_then(|link| {
            drop(self.boot_files);
            Conversation::hold(&link, &events, self.forwards, heartbeat)
        });
        match outcome {
            Ok(status) => Ok(exit_code(status, &self.program)),
            Err(Interruption::Signal(number)) => Ok(128 + number),
            Err(Interruption::Lost(error)) => Err(machine.explain(error)),
            Err(Interruption::Failed(error)) => Err(error),
        }
    }
}

fn await_boot(events: &Events, is_emulated: bool) -> Result<Link, Interruption> {
    // Steps are counted in place of time, so that a launcher which was stopped does not blame the machine.
    let (mut deadline, mut steps) = (Instant::now() + BOOT_PATIENCE / BOOT_STEPS, 1);
    let lost = |why: &str| Err(Interruption::Lost(Error::new(why)));
    let mut connected = None;
    loop {
        match (events.next(Some(deadline)), &connected) {
            (Some(Event::Connected(link)), _) => connected = Some(link),
            (Some(Event::Message(Message::Ready)), Some(link)) => return Ok(link.clone()),
            (Some(Event::Message(Message::Failed(why))), _) => return lost(&why),
            (Some(Event::Signal(number)), _) => return Err(Interruption::Signal(number)),
            (Some(Event::MachineEnded | Event::Disconnected(_)), _) => {
                return lost("it ended before the command began");
            }
            (None, _) if steps < BOOT_STEPS => {
                (deadline, steps) = (Instant::now() + BOOT_PATIENCE / BOOT_STEPS, steps + 1);
            }
            (None, _) => {
                let why = format!("it was not up after {} s", BOOT_PATIENCE.as_secs());
                if is_emulated {
                    return Err(Interruption::Lost(heartbeat::frozen(&why)));
                }
                return lost(&why);
            }
            _ => {}
        }
    }
}

/// The status that a shell would give.
fn exit_code(status: Status, program: &OsString) -> u8 {
    match status {
        Status::Exited(code) => code,
        Status::Killed(signal) => 128 + signal,
        Status::NotStarted(errno) => {
            let cause = std::io::Error::from_raw_os_error(errno.into());
            let mut error = Error::new(&cause).context(format!("cannot run {program:?}"));
            let is_missing = cause.kind() == std::io::ErrorKind::NotFound;
            if is_missing {
                error = error.help(
                    "it must be in the guest's root, as must its interpreter or dynamic loader",
                );
            }
            crate::terminal::say(error.report());
            if is_missing { 127 } else { 126 }
        }
    }
}
