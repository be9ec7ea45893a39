//! A stock program that serves a guest from a sandbox of its own: virtiofsd or passt.

use std::io::{self, PipeReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Error, ErrorKind, Result};
use tokio::signal::unix::{SignalKind, signal};

use crate::child::die_with_parent;

const MAX_LOG: u64 = 64 << 10;
const QUOTED_LINES: usize = 4;

/// Its process, which is killed when this is dropped.
pub struct Helper {
    /// Such as "passt".
    name: String,
    process: Child,
    log: PipeReader,
}

impl Helper {
    /// It sees none of the user's variables but `TMPDIR`.
    pub(crate) fn start(name: String, mut command: Command) -> Result<Self> {
        let mut start = || {
            // The log is read only after a failure. Once the pipe is full, more is lost and blocks nothing.
            let (log, writer) = io::pipe()?;
            rustix::io::ioctl_fionbio(&log, true)?;
            rustix::io::ioctl_fionbio(&writer, true)?;
            let process = die_with_parent(&mut command)
                .env_clear()
                .envs(std::env::var_os("TMPDIR").map(|it| ("TMPDIR", it)))
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(writer)
                .process_group(0)
                .spawn()?;
            io::Result::Ok((process, log))
        };
        let (process, log) = start().context(|| format!("cannot start {name}"))?;
        Ok(Self { name, process, log })
    }

    /// Its status, if it ends within `patience`.
    pub(crate) fn await_end(&mut self, patience: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.process.try_wait() {
                Ok(None) if start.elapsed() < patience => thread::sleep(Duration::from_millis(1)),
                result => return result.ok().flatten(),
            }
        }
    }

    /// Its own account, if it fails within `patience`.
    pub(crate) fn failure(&mut self, patience: Duration) -> Option<Error> {
        let status = self.await_end(patience).filter(|it| !it.success())?;
        let mut bytes = Vec::new();
        let _ = (&self.log).take(MAX_LOG).read_to_end(&mut bytes);
        let text = String::from_utf8_lossy(&bytes);
        let mut lines: Vec<_> = text.lines().filter(|it| !it.is_empty()).collect();
        lines.dedup();
        let last = &lines[lines.len().saturating_sub(QUOTED_LINES)..];
        let error = Error::new(
            format!("{} failed ({status})", self.name)
                + &last.iter().map(|it| format!("; {it}")).collect::<String>(),
        );
        Some(
            (error.with_kind(ErrorKind::Unavailable))
                .help("`jumpjack doctor` checks what it needs"),
        )
    }
}

/// The failure of any of them. It never returns if all goes well.
pub async fn failure_of(helpers: &mut [Helper]) -> Error {
    if helpers.is_empty() {
        return std::future::pending().await;
    }
    let mut exits = match signal(SignalKind::child()) {
        Ok(exits) => exits,
        Err(error) => return error.into(),
    };
    loop {
        match helpers.iter_mut().find_map(|it| it.failure(Duration::ZERO)) {
            Some(error) => return error,
            None => exits.recv().await,
        };
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
