//! The hypervisor's process, and what it and the guest's kernel say.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Error, Result, printable};

use super::MORE_MEMORY;
use super::events::{Event, Sender};
use crate::child::tie_to_launcher;
use crate::terminal::say;

/// Enough for a panic with its registers and call trace.
const TAIL_LINES: usize = 50;
/// Longer lines are split.
const LINE_LIMIT: u64 = 4096;
/// How long a machine that is going down gets to finish its last words.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// The panics of a kernel that has nothing left to kill.
const NO_MEMORY: [&str; 2] = [
    "not syncing: System is deadlocked on memory",
    "not syncing: Out of memory",
];

/// The program that runs the machine.
#[derive(Clone, Copy, PartialEq)]
pub enum Hypervisor {
    /// Its warnings are for the user.
    Monitor,
    /// Its warnings are about the emulated CPU, and of interest only after a failure.
    Qemu,
}

impl Hypervisor {
    fn machine_name(self) -> &'static str {
        match self {
            Self::Monitor => "the microVM",
            Self::Qemu => "the emulated host",
        }
    }
}

type Tail = VecDeque<String>;

pub struct Machine {
    hypervisor: Hypervisor,
    process: KillOnDrop,
    console: JoinHandle<Tail>,
    complaints: JoinHandle<Tail>,
}

struct KillOnDrop {
    child: Child,
    must_wait: bool,
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.child.kill();
        if self.must_wait {
            let _ = self.child.wait();
        }
    }
}

impl Machine {
    pub fn start(hypervisor: Hypervisor, mut command: Command, events: Sender) -> Result<Self> {
        let mut child = tie_to_launcher(&mut command)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C is for the command, and must not reach the hypervisor.
            .process_group(0)
            .spawn()
            .context(|| format!("cannot start {:?}", command.get_program()))?;
        let (stdout, stderr) = child
            .stdout
            .take()
            .zip(child.stderr.take())
            .expect("both are piped");
        let console = thread::spawn(move || {
            let tail = keep_tail(lines(stdout));
            // Not from here: with the queue full, `explain` would wait for this thread for ever.
            thread::spawn(move || events.send(Event::MachineEnded));
            tail
        });
        let complaints = thread::spawn(move || {
            keep_tail(lines(stderr).filter(|line| hypervisor == Hypervisor::Qemu || !relay(line)))
        });
        Ok(Self {
            hypervisor,
            process: KillOnDrop {
                child,
                must_wait: false,
            },
            console,
            complaints,
        })
    }

    /// Has the drop wait until the process is gone, and with it its hold on any device.
    pub fn wait_on_drop(&mut self) {
        self.process.must_wait = true;
    }

    /// Ends the machine, shows the end of its log, and returns the best account of what happened:
    /// the monitor's own, else `symptom`.
    pub fn explain(mut self, symptom: Error) -> Error {
        let status = self.await_exit();
        drop(self.process);
        let name = self.hypervisor.machine_name();
        let console = self.console.join().unwrap_or_default();
        show(&format!("the end of {name}'s kernel log"), &console);
        let complaints = self.complaints.join().unwrap_or_default();
        if let Some(error) = monitor_error(&complaints) {
            return error;
        }
        show("QEMU said", &complaints);
        let is_for_memory = |line: &String| NO_MEMORY.iter().any(|words| line.contains(words));
        let symptom = match console.iter().any(is_for_memory) {
            true => Error::new("it ran out of memory").help(MORE_MEMORY),
            false => symptom,
        };
        let error = match status.filter(|status| !status.success()) {
            Some(status) => Error::new(format!("{symptom} ({status})")),
            None => symptom,
        };
        error.context(format!("{name} failed"))
    }

    fn await_exit(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        while start.elapsed() < EXIT_PATIENCE {
            if let Some(status) = self.process.child.try_wait().ok()? {
                return Some(status);
            }
            thread::sleep(Duration::from_millis(10));
        }
        None
    }
}

/// The lines of `source`, bounded and safe to print.
fn lines(source: impl Read) -> impl Iterator<Item = String> {
    let mut source = BufReader::new(source);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let count = source
            .by_ref()
            .take(LINE_LIMIT)
            .read_until(b'\n', &mut line)
            .ok()?;
        (count > 0).then(|| printable(String::from_utf8_lossy(&line).trim_end()))
    })
}

fn keep_tail(lines: impl Iterator<Item = String>) -> Tail {
    let mut tail = Tail::new();
    for line in lines.filter(|line| !line.is_empty()) {
        if tail.len() == TAIL_LINES {
            tail.pop_front();
        }
        tail.push_back(line);
    }
    tail
}

fn show(title: &str, tail: &Tail) {
    if !tail.is_empty() {
        say(format_args!("jumpjack: {title}:"));
        tail.iter().for_each(|line| say(format_args!("    {line}")));
    }
}

/// Passes a line of the monitor's on to the user, unless it is part of a fatal error, which is
/// kept to be said last. Returns whether it did.
fn relay(line: &str) -> bool {
    let is_fatal = line.starts_with("error: ") || line.starts_with("help: ");
    if !is_fatal {
        say(log_message(line).map_or_else(|| line.to_owned(), |text| format!("warning: {text}")));
    }
    !is_fatal
}

/// The message in `TIME [ID:THREAD:LEVEL] MESSAGE`.
fn log_message(line: &str) -> Option<&str> {
    let (head, message) = line.split_once("] ")?;
    (head.ends_with(":WARN") || head.ends_with(":ERROR")).then_some(message)
}

fn monitor_error(complaints: &Tail) -> Option<Error> {
    let after = |prefix| complaints.iter().find_map(|line| line.strip_prefix(prefix));
    let error = Error::new(after("error: ")?);
    Some(match after("help: ") {
        Some(help) => error.help(help),
        None => error,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_without_line_ends_leaves_a_bounded_tail() {
        let tail = keep_tail(lines(std::io::repeat(b'x').take(10 << 20)));
        assert_eq!(tail.len(), TAIL_LINES);
        assert!(tail.iter().all(|line| line.len() as u64 == LINE_LIMIT));
    }

    #[test]
    fn a_guest_cannot_drive_the_terminal() {
        let tail = keep_tail(lines(&b"a\x1b[2J\rb\xff\r\n\r\n"[..]));
        assert_eq!(tail, ["a\\u{1b}[2J\\rb\u{fffd}"]);
    }

    #[test]
    fn a_log_line_loses_its_time_and_origin() {
        let line = "2026-01-02T03:04:05.6 [anonymous-instance:main:WARN] not [much] randomized";
        assert_eq!(log_message(line), Some("not [much] randomized"));
        assert_eq!(log_message("thread [main] panicked"), None);
    }
}
