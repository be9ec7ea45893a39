//! The API's server. It has a thread of its own, which hands each request to the main thread.

pub(crate) mod connection;
mod mailbox;
pub(crate) mod message;
mod worker;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::listen;
use mailbox::Mailbox;
use message::Response;
use serde_json::Value;
use worker::Worker;

use crate::metrics::RequestCounts;
use crate::request::{Call, Fault};
use crate::view::View;

/// A socket that takes requests. It is readable while one waits for its answer.
pub struct Server {
    mailbox: Arc<Mailbox>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// The largest body, in bytes, unless another limit is given.
    pub const DEFAULT_PAYLOAD_LIMIT: usize = 51_200;

    /// Listens on a new socket at `path`. Its file stays when the server ends, as clients expect.
    pub fn listen(path: &Path) -> Result<UnixListener> {
        listen(path).context(|| format!("cannot listen for the API on \"{}\"", path.display()))
    }

    /// Serves that socket. The server's thread has called `confine` when this returns, and calls
    /// `after_input` whenever a client's bytes have been on its stack.
    pub fn start(
        listener: UnixListener,
        payload_limit: usize,
        confine: impl FnOnce() -> Result<()> + Send + 'static,
        after_input: fn(),
    ) -> Result<Self> {
        let mailbox = Arc::new(Mailbox::new()?);
        let worker = Worker {
            listener,
            payload_limit,
            mailbox: mailbox.clone(),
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
            mailbox,
            thread: Some(thread),
        })
    }

    /// Has `handle` answer the next call, while queries are answered from `view`. Fails if the
    /// monitor must end.
    pub(crate) fn answer(
        &self,
        view: View,
        handle: impl FnOnce(Call) -> Result<Option<Value>, Fault>,
    ) -> Result<()> {
        let mut contents = self.mailbox.lock();
        let next = contents.calls.pop_front();
        if contents.calls.is_empty() {
            self.mailbox.has_call.clear();
        }
        let Some((client, call)) = next else {
            return Ok(());
        };
        contents.view = Some(view);
        drop(contents);

        let is_deprecated = call.is_deprecated;
        let answer = handle(call);
        let response = Response::to_call(&answer, is_deprecated);
        let mut contents = self.mailbox.lock();
        contents.view = None;
        contents.responses.push((client, response));
        drop(contents);
        self.mailbox.has_response.wake();
        match answer {
            Err(Fault::Fatal(error)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Counts of the calls that the server's thread has answered by itself since this was last asked.
    pub(crate) fn take_counts(&self) -> RequestCounts {
        std::mem::take(&mut self.mailbox.lock().counts)
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mailbox.has_call.as_fd()
    }
}

impl Drop for Server {
    /// Lets the last answer go out.
    fn drop(&mut self) {
        self.mailbox.lock().is_closed = true;
        self.mailbox.has_response.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
