//! Keeping a reader running. The socket is ours, so a guest only waits while its reader starts again.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use jumpjack_base::lock;
use jumpjack_error::{Context, Error, ErrorKind, Result};

use super::VerifiedImage;
use super::process::{COMMAND, Job, Message};
use crate::child::{die_with_parent, inherit};
use crate::server_socket::ServerSocket;
use crate::terminal::{say, warn};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// A reader that has run for this long starts again after the first pause.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// It sees no other of the user's variables.
const VARIABLES: [&str; 9] = [
    "HOME",
    "XDG_CACHE_HOME",
    "JUMPJACK_CACHE_SIZE",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
];

/// A process that exports one version over NBD, until this is dropped.
pub struct Reader {
    socket: ServerSocket,
    process: Arc<Mutex<Process>>,
    supervisor: Option<(Sender<()>, JoinHandle<()>)>,
}

#[derive(Default)]
struct Process {
    child: Option<Child>,
    is_stopped: bool,
}

impl Reader {
    /// Listens on `socket`, with that `mode`. It repairs `local`, which the caller has locked.
    pub fn start(
        image: &VerifiedImage,
        socket: &Path,
        mode: u32,
        local: Option<File>,
    ) -> Result<Self> {
        let (socket, listener) = ServerSocket::listen(socket, mode)?;
        let job = Job {
            image: image.clone(),
            local: local.as_ref().map(File::as_raw_fd),
        };
        let ((stop, stopped), (start, started)) = (mpsc::channel(), mpsc::channel());
        let mut reader = Self {
            socket,
            process: Arc::default(),
            supervisor: None,
        };
        let supervisor = Supervisor {
            job,
            listener,
            local,
            process: reader.process.clone(),
            start: Some(start),
        };
        reader.supervisor = Some((
            stop,
            thread::Builder::new().spawn(move || supervisor.run(&stopped))?,
        ));
        let started = started.recv().map_err(Error::new).flatten();
        started
            .context(|| format!("cannot read {}", image.address))
            .map(|()| reader)
    }

    /// Where it listens.
    pub fn socket(&self) -> &Path {
        &self.socket.path
    }

    /// Whether its socket is still there.
    pub fn is_reachable(&self) -> bool {
        self.socket.is_reachable()
    }
}

impl Drop for Reader {
    /// A kill loses nothing but blocks that can be fetched again.
    fn drop(&mut self) {
        let mut process = lock(&self.process);
        process.is_stopped = true;
        let _ = process.child.as_mut().map(Child::kill);
        drop(process);
        if let Some((stop, supervisor)) = self.supervisor.take() {
            drop(stop);
            let _ = supervisor.join();
        }
    }
}

struct Supervisor {
    job: Job,
    listener: UnixListener,
    /// Kept open, since another file may take its name.
    local: Option<File>,
    process: Arc<Mutex<Process>>,
    /// Takes the outcome of the first start.
    start: Option<Sender<Result<()>>>,
}

impl Supervisor {
    fn run(mut self, stop: &Receiver<()>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            let error = self.run_once().unwrap_or_else(|error| error);
            // One that was killed before it was ready is started again, as at any other time.
            if let Some(start) = self.start.take_if(|_| error.kind() != ErrorKind::Signal) {
                return drop(start.send(Err(error)));
            }
            if lock(&self.process).is_stopped {
                return;
            }
            self.warn(error.context("its reader starts again"));
            if began.elapsed() > LONGEST_PAUSE {
                pause = FIRST_PAUSE;
            }
            if stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Gives why it has ended.
    fn run_once(&mut self) -> Result<Error> {
        let (mut job, messages) = {
            let mut process = lock(&self.process);
            if process.is_stopped {
                return Err(Error::new("it was stopped"));
            }
            let child = process
                .child
                .insert(self.spawn().context(|| "cannot start its reader")?);
            (child.stdin.take().zip(child.stderr.take())).expect("both are pipes")
        };
        // If it has died, its status says why.
        let _ = job.write_all(&serde_json::to_vec(&self.job).map_err(Error::new)?);
        drop(job);
        let mut failure = None;
        for line in BufReader::new(messages).lines().map_while(Result::ok) {
            match serde_json::from_str(&line).unwrap_or_else(|_| Message::Warning(Error::new(line)))
            {
                Message::Ready => drop(self.start.take().map(|it| it.send(Ok(())))),
                Message::Warning(error) => self.warn(error),
                Message::Repaired(count) => say(format_args!(
                    "jumpjack: the local copy is whole and needs no store; blocks replaced: {count}"
                )),
                Message::Ended(error) => failure = Some(error),
            }
        }
        let mut child = lock(&self.process).child.take().expect("it was started");
        let status = child.kill().and_then(|()| child.wait())?;
        let is_killed =
            std::os::unix::process::ExitStatusExt::signal(&status) == Some(libc::SIGKILL);
        let kind = if is_killed {
            ErrorKind::Signal
        } else {
            ErrorKind::Other
        };
        Ok(failure.unwrap_or_else(|| Error::new(format!("it ended ({status})")).with_kind(kind)))
    }

    /// It is this very program, even if a newer one has been installed since.
    fn spawn(&self) -> std::io::Result<Child> {
        let is_passed =
            |name: &std::ffi::OsString| VARIABLES.iter().any(|it| name.eq_ignore_ascii_case(it));
        let mut command = Command::new("/proc/self/exe");
        if let Some(local) = &self.local {
            inherit(&mut command, local.as_fd());
        }
        die_with_parent(&mut command)
            .arg0("jumpjack")
            .arg(COMMAND)
            .env_clear()
            .envs(std::env::vars_os().filter(|it| is_passed(&it.0)))
            .stdin(Stdio::piped())
            .stdout(OwnedFd::from(self.listener.try_clone()?))
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
    }

    fn warn(&self, error: Error) {
        warn(&error.context(&self.job.image.address));
    }
}
