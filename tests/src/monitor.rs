//! A monitor with an API socket. A stage can have several.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;

use crate::{Api, Outcome, Running, Stage, programs};

/// A monitor that is killed if the test ends first.
pub struct Monitor<'a> {
    /// Its API.
    pub api: Api,
    /// Its process, console and log.
    pub running: Running<'a>,
    /// Not on the stage, which may be shared from another host and so hold no sockets.
    sockets: TempDir,
}

impl<'a> Monitor<'a> {
    /// Starts it on the stage with `--api-sock` and `flags`, and waits until it listens.
    pub fn start(stage: &'a Stage, flags: &[&str]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("monitor{}.", COUNT.fetch_add(1, Ordering::Relaxed));
        let sockets = tempfile::tempdir().expect("a temporary folder");
        let api = Api::at(sockets.path().join("api"));
        let mut command = Command::new(&programs().monitor);
        command.arg("--api-sock").arg(api.socket()).args(flags);
        let mut running = Running::spawn(stage, &prefix, &mut command);
        let mut is_listening = false;
        let outcome = running.until(|_| {
            is_listening = UnixStream::connect(api.socket()).is_ok();
            is_listening
        });
        assert!(is_listening, "the monitor never listened: {outcome}");
        Self {
            api,
            running,
            sockets,
        }
    }

    /// A path at which a socket or a FIFO can be made. It is removed with the monitor.
    pub fn socket_path(&self, name: &str) -> PathBuf {
        self.sockets.path().join(name)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.running.child.id()
    }

    /// Its console and log so far, and its status if it has ended.
    pub fn outcome(&mut self) -> Outcome {
        self.running.outcome()
    }

    /// Waits for it to end.
    pub fn wait(mut self) -> Outcome {
        self.running.until(|_| false)
    }
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("monitor {}: {}", self.pid(), self.outcome());
        }
    }
}
