//! The API's server. It has a thread of its own, which touches sockets and parses, and nothing else.

pub(crate) mod connection;
pub(crate) mod message;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use connection::Connection;
use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{Wakeup, listen};
use message::Response;
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::Value;

use crate::request::{Call, Fault};
use crate::routes;

const MAX_CONNECTIONS: usize = 64;
/// With no place free, a connection that has been silent this long gives its own to a new one.
const SILENCE: Duration = Duration::from_secs(5);

/// A socket that takes requests. It is readable while one waits for its answer.
pub struct Server {
    /// Gone once the server is stopping, which frees a thread that waits for an answer.
    channels: Option<(mpsc::Receiver<Call>, mpsc::SyncSender<Response>)>,
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
}

struct Signals {
    has_call: Wakeup,
    must_stop: Wakeup,
}

impl Server {
    /// The largest body, in bytes, unless another limit is given.
    pub const DEFAULT_PAYLOAD_LIMIT: usize = 51_200;

    /// Listens on a new socket at `path`. Its file stays when the server ends, as clients expect.
    pub fn start(path: &Path, payload_limit: usize) -> Result<Self> {
        Self::start_confined(Self::listen(path)?, payload_limit, || Ok(()), || {})
    }

    /// The first half of [`Server::start`].
    pub fn listen(path: &Path) -> Result<UnixListener> {
        listen(path).context(|| format!("cannot listen for the API on \"{}\"", path.display()))
    }

    /// The second half. The server's thread has called `confine` when this returns, and calls
    /// `after_input` whenever a client's bytes have been on its stack.
    pub fn start_confined(
        listener: UnixListener,
        payload_limit: usize,
        confine: impl FnOnce() -> Result<()> + Send + 'static,
        after_input: fn(),
    ) -> Result<Self> {
        let signals = Arc::new(Signals {
            has_call: Wakeup::new()?,
            must_stop: Wakeup::new()?,
        });
        let ((to_monitor, calls), (responses, from_monitor)) =
            (mpsc::sync_channel(1), mpsc::sync_channel(1));
        let worker = Worker {
            listener,
            payload_limit,
            signals: signals.clone(),
            to_monitor,
            from_monitor,
            after_input,
        };
        let (report, reported) = mpsc::sync_channel(1);
        let live = move || {
            let confined = confine();
            if report.send(confined.clone()).is_ok() && confined.is_ok() {
                worker.serve();
            }
        };
        let thread = (thread::Builder::new().name("fc_api".into()).spawn(live))
            .context(|| "cannot start the API's thread")?;
        reported.recv().map_err(Error::new)??;
        Ok(Self {
            channels: Some((calls, responses)),
            signals,
            thread: Some(thread),
        })
    }

    /// Has `handle` answer the call that is waiting. Fails if the monitor must end.
    pub(crate) fn answer(
        &self,
        handle: impl FnOnce(Call) -> Result<Option<Value>, Fault>,
    ) -> Result<()> {
        self.signals.has_call.clear();
        let Some((calls, responses)) = &self.channels else {
            return Ok(());
        };
        let Ok(call) = calls.try_recv() else {
            return Ok(());
        };
        let is_deprecated = call.is_deprecated;
        let answer = handle(call);
        // The thread is gone only after a panic.
        let _ = responses.send(Response::to_call(&answer, is_deprecated));
        match answer {
            Err(Fault::Fatal(error)) => Err(error),
            _ => Ok(()),
        }
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.has_call.as_fd()
    }
}

impl Drop for Server {
    /// Lets the last answer go out.
    fn drop(&mut self) {
        self.channels = None;
        self.signals.must_stop.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    listener: UnixListener,
    payload_limit: usize,
    signals: Arc<Signals>,
    to_monitor: mpsc::SyncSender<Call>,
    from_monitor: mpsc::Receiver<Response>,
    after_input: fn(),
}

impl Worker {
    fn serve(&self) {
        let mut connections: Vec<Connection> = Vec::new();
        loop {
            let own = [self.signals.must_stop.as_fd(), self.listener.as_fd()]
                .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
            let mut sources: Vec<PollFd> = own
                .into_iter()
                .chain(connections.iter().map(Connection::interest))
                .collect();
            // After a signal nothing is ready, and the loop comes back here.
            let _ = poll(&mut sources, None);
            let ready: Vec<bool> = sources
                .iter()
                .map(|source| !source.revents().is_empty())
                .collect();
            if ready[0] {
                return;
            }
            let mut is_ready = ready[2..].iter();
            connections.retain_mut(|connection| {
                is_ready.next() != Some(&true)
                    || connection.advance(|method, path, body| self.ask(method, path, body))
            });
            if ready[2..].contains(&true) {
                (self.after_input)();
            }
            if ready[1] {
                self.accept(&mut connections);
            }
        }
    }

    fn accept(&self, connections: &mut Vec<Connection>) {
        let accepted = self
            .listener
            .accept()
            .and_then(|(stream, _)| Connection::new(stream, self.payload_limit));
        if accepted.is_ok() && connections.len() == MAX_CONNECTIONS {
            connections.sort_by_key(|connection| std::cmp::Reverse(connection.last_active));
            connections.pop_if(|connection| connection.last_active.elapsed() > SILENCE);
        }
        match accepted {
            Ok(connection) if connections.len() < MAX_CONNECTIONS => connections.push(connection),
            Ok(connection) => connection.turn_away(&Response::busy(MAX_CONNECTIONS)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // Out of descriptors, say. The listener stays readable, so this must not spin.
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }

    fn ask(&self, method: &str, path: &str, body: &[u8]) -> Response {
        // If this fails then so does the wait for the answer.
        let _ = self.to_monitor.send(routes::parse(method, path, body));
        self.signals.has_call.wake();
        let too_late = || Error::new("the microVM has ended").help("start a new monitor");
        self.from_monitor
            .recv()
            .unwrap_or_else(|_| Response::to_call(&Err(too_late().into()), false))
    }
}
