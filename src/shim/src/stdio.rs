//! A process's standard streams on the host: the FIFOs, or the log file, that containerd names.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_sandbox::GuestProcess;
use jumpjack_sandbox::protocol::{Link, ProcessId, StreamId, Streams, WindowSize};
use tokio::sync::watch;
use tokio::time::timeout;

const LAST_OUTPUT_SECONDS: u32 = 20;

/// As containerd gave them. An empty one is not connected.
#[derive(Clone)]
pub struct Paths {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub is_terminal: bool,
}

pub struct Files {
    stdin: Option<File>,
    outputs: [Output; 2],
}

struct Output {
    file: File,
    /// With it, a write waits for a containerd that restarts, and does not fail.
    reader: Option<File>,
}

impl Paths {
    /// It blocks until each output's FIFO has a reader. The input does not end while the second
    /// file is open, so that a client can come and go.
    pub fn open(&self) -> Result<(Files, Option<File>)> {
        let outputs = [Output::open(&self.stdout)?, Output::open(&self.stderr)?];
        let open_input = || -> io::Result<_> {
            let writer = File::options().read(true).write(true).open(&self.stdin)?;
            Ok((File::open(&self.stdin)?, writer))
        };
        let input = (!self.stdin.is_empty()).then(open_input).transpose();
        let (stdin, writer) = input
            .context(|| format!("cannot open {:?}", self.stdin))?
            .unzip();
        Ok((Files { stdin, outputs }, writer))
    }

    pub fn streams(&self) -> Streams {
        Streams {
            terminal: self.is_terminal.then(WindowSize::default),
            has_stdin: !self.stdin.is_empty(),
            merge_stderr: false,
        }
    }
}

impl Output {
    fn open(address: &str) -> Result<Self> {
        let open_log = |path: &str| {
            Path::new(path)
                .parent()
                .map_or(Ok(()), fs::create_dir_all)?;
            let file = File::options()
                .append(true)
                .create(true)
                .mode(0o600)
                .open(path)?;
            io::Result::Ok(Self { file, reader: None })
        };
        let open_fifo = |path: &str| {
            let file = File::options().write(true).open(path)?;
            let reader = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(path)?;
            Ok(Self {
                file,
                reader: Some(reader),
            })
        };
        match address.split_once("://") {
            None if address.is_empty() => open_fifo("/dev/null"),
            None => open_fifo(address),
            Some(("fifo", path)) => open_fifo(path),
            Some(("file", path)) => open_log(path),
            Some((scheme, _)) => {
                return Err(Error::new(format!("jumpjack has no {scheme}:// logs"))
                    .with_kind(ErrorKind::Invalid)
                    .help("use a FIFO or a file:// log"));
            }
        }
        .context(|| format!("cannot open {address:?}"))
    }
}

/// The threads that copy a process's streams. Dropping this ends them.
pub struct Relay {
    link: Link,
    process: ProcessId,
    /// It closes when all output has been delivered.
    copying: watch::Receiver<()>,
    /// How many of them wait for a reader on the host.
    writing: Arc<AtomicU8>,
    _readers: Vec<File>,
}

struct Counted(File, Arc<AtomicU8>);

impl Write for Counted {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.fetch_add(1, Relaxed);
        let result = self.0.write(bytes);
        self.1.fetch_sub(1, Relaxed);
        result
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Files {
    pub fn relay(self, process: GuestProcess, link: Link) -> Relay {
        let ((copier, copying), writing) = (watch::channel(()), Arc::<AtomicU8>::default());
        let mut _readers = Vec::new();
        for (output, mut stream) in self
            .outputs
            .into_iter()
            .zip([process.stdout, process.stderr])
        {
            _readers.extend(output.reader);
            let (copier, mut file) = (copier.clone(), Counted(output.file, writing.clone()));
            thread::spawn(move || {
                // A failure closes the stream, and so reaches the process as a closed pipe.
                let _ = io::copy(&mut stream, &mut file);
                drop((file, copier));
            });
        }
        if let Some(file) = self.stdin {
            thread::spawn(move || process.stdin.send_all(file));
        }
        Relay {
            link,
            process: process.id,
            copying,
            writing,
            _readers,
        }
    }
}

impl Relay {
    pub async fn await_delivery(&self) {
        let _ = self.copying.clone().changed().await;
    }

    /// For a container that has ended. containerd deletes none whose FIFOs are open, so the guest
    /// must not be able to keep them so. Time in which the host's reader is behind does not count.
    pub async fn end_in_time(&self) {
        let mut seconds = 0;
        while timeout(Duration::from_secs(1), self.await_delivery())
            .await
            .is_err()
        {
            seconds += u32::from(self.writing.load(Relaxed) == 0);
            if seconds == LAST_OUTPUT_SECONDS {
                return self.abort();
            }
        }
    }

    fn abort(&self) {
        for stream in [StreamId::Stdin, StreamId::Stdout, StreamId::Stderr] {
            self.link.abort_stream(stream(self.process));
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.abort();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::sync::Mutex;

    use jumpjack_sandbox::protocol::Frame;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_guest_cannot_hold_an_ended_containers_output_open() {
        let link = Link::new(Arc::new(Mutex::new(io::sink())));
        let process = GuestProcess {
            id: 1,
            stdin: link.outgoing(StreamId::Stdin(1)),
            stdout: link.incoming(StreamId::Stdout(1)),
            stderr: link.incoming(StreamId::Stderr(1)),
        };
        let (mut reader, writer) = io::pipe().unwrap();
        let output = Output {
            file: OwnedFd::from(writer).into(),
            reader: None,
        };
        let files = Files {
            stdin: None,
            outputs: [output, Output::open("").unwrap()],
        };
        let relay = files.relay(process, link.clone());
        let send = |bytes| {
            link.dispatch::<()>(Frame::Data(StreamId::Stdout(1)), bytes)
                .unwrap()
        };
        send(b"in time");
        relay.end_in_time().await;
        send(b", and too late");
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert_eq!(text, "in time");
    }
}
