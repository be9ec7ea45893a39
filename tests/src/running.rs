//! A monitor's process, and what it printed.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};

use crate::{Stage, programs, wait_for};

/// A monitor that is killed if the test ends first.
pub struct Running<'a> {
    stage: &'a Stage,
    /// Goes before `console` and `log`, the names of its files on the stage.
    prefix: String,
    /// The monitor's process.
    pub child: Child,
}

/// How a monitor ended.
#[derive(Debug)]
pub struct Outcome {
    /// Its exit status.
    pub status: Option<i32>,
    /// The guest's console, with plain line ends.
    pub console: String,
    /// Its standard error.
    pub log: String,
}

impl<'a> Running<'a> {
    /// Starts the monitor on the stage.
    pub fn start(stage: &'a Stage, arguments: &[&str]) -> Self {
        Self::spawn(stage, "", Command::new(&programs().monitor).args(arguments))
    }

    /// Starts any command on the stage. Its output goes to files whose names begin with `prefix`.
    pub fn spawn(stage: &'a Stage, prefix: &str, command: &mut Command) -> Self {
        let capture = |name| {
            File::create(stage.path(&format!("{prefix}{name}"))).expect("the stage is writable")
        };
        command
            .current_dir(stage.folder())
            .stdin(Stdio::piped())
            .stdout(capture("console"))
            .stderr(capture("log"));
        Self {
            stage,
            prefix: prefix.to_owned(),
            child: command.spawn().expect("the program starts"),
        }
    }

    /// Waits until the guest has printed `text`.
    pub fn wait_for(&mut self, text: &str) {
        let outcome = self.until(|outcome| outcome.console.contains(text));
        assert!(
            outcome.console.contains(text),
            "the monitor ended before {text:?}: {outcome}"
        );
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: rustix::process::Signal) {
        let id = rustix::process::Pid::from_child(&self.child);
        rustix::process::kill_process(id, signal).expect("it has not been waited for");
    }

    /// Sends it SIGTERM, and waits for it to end.
    pub fn stop(self) -> Outcome {
        self.signal(rustix::process::Signal::TERM);
        self.wait()
    }

    /// Waits for the monitor to end.
    pub fn wait(mut self) -> Outcome {
        self.until(|_| false)
    }

    /// What it has printed so far, and its status if it has ended.
    pub fn outcome(&mut self) -> Outcome {
        self.until(|_| true)
    }

    /// Waits until `is_enough` or the monitor ends.
    pub fn until(&mut self, mut is_enough: impl FnMut(&Outcome) -> bool) -> Outcome {
        let outcome = wait_for(|| {
            let ended = self.child.try_wait().expect("it is our child");
            let outcome = Outcome {
                status: ended.and_then(|status| status.code()),
                console: self.read("console"),
                log: self.read("log"),
            };
            (ended.is_some() || is_enough(&outcome)).then_some(outcome)
        });
        outcome.unwrap_or_else(|| panic!("the guest hangs: {}", self.outcome()))
    }

    fn read(&self, name: &str) -> String {
        let path = self.stage.path(&format!("{}{name}", self.prefix));
        String::from_utf8_lossy(&fs::read(path).expect("it was created")).replace('\r', "")
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Outcome {
    /// What the guest printed after `name=` on each line that begins so.
    pub fn values(&self, name: &str) -> Vec<&str> {
        self.console
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.strip_prefix('='))
            .collect()
    }

    /// The first of [`Outcome::values`].
    pub fn value(&self, name: &str) -> &str {
        self.values(name)
            .first()
            .unwrap_or_else(|| panic!("the guest did not print {name}: {self}"))
    }

    /// A value in hexadecimal.
    pub fn address(&self, name: &str) -> u64 {
        u64::from_str_radix(self.value(name).trim(), 16)
            .unwrap_or_else(|_| panic!("{name} is not an address: {self}"))
    }

    /// Asserts that the guest ran its whole script, and that its reboot ended the monitor with 0.
    #[must_use]
    pub fn finished(self) -> Self {
        assert!(
            self.status == Some(0) && self.values("finished") == ["yes"],
            "{self}"
        );
        self
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "status {:?}\n-- console\n{}\n-- log\n{}",
            self.status, self.console, self.log
        )
    }
}
