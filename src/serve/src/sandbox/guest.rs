//! What init says of a function: its reports, its output, and a response that is streamed.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jumpjack_error::{Error, ErrorKind};
use jumpjack_init::function::SHUTDOWN_LIMIT;
use jumpjack_sandbox::protocol::{Incoming, Report, Request, ShutdownReason, Status, StreamId};
use jumpjack_sandbox::{Connection, Event};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::output::Output;
use crate::call::Fault;
use crate::deployment::Deployment;

/// Init keeps the limit of the shutdown phase. This is for a guest that is slow, or has been taken over.
const SHUTDOWN_MARGIN: Duration = Duration::from_secs(1);

pub struct Guest {
    pub connection: Connection,
    stdout: Incoming,
    response: Option<Response>,
    has_extensions: bool,
}

/// What the caller has no room for stays in `from`, whose window then holds the guest back.
struct Response {
    from: Incoming,
    is_readable: bool,
    to: mpsc::Sender<Bytes>,
    /// For what is left at the end, so that the sandbox need not wait for the caller then.
    last: mpsc::OwnedPermit<Bytes>,
    deployment: Arc<Deployment>,
}

impl Guest {
    pub fn new(connection: Connection, stdout: Incoming) -> Self {
        Self {
            connection,
            stdout,
            response: None,
            has_extensions: false,
        }
    }

    /// Passes the stream `number` on, until [`Guest::end_response`]. Says whether the caller is still there.
    pub fn stream_response(
        &mut self,
        number: u32,
        to: mpsc::Sender<Bytes>,
        deployment: Arc<Deployment>,
    ) -> bool {
        self.response = to.clone().try_reserve_owned().ok().map(|last| Response {
            from: self.connection.response(number),
            is_readable: false,
            to,
            last,
            deployment,
        });
        self.response.is_some()
    }

    pub fn end_response(&mut self) {
        if let Some(mut response) = self.response.take() {
            let rest = response.from.take_buffered();
            response.last.send(response.deployment.counted(rest.into()));
        }
    }

    /// The next report, with the output up to there logged. Nothing is lost if this is cancelled.
    pub async fn next(&mut self, output: &mut Output) -> Result<(Report, Bytes), Fault> {
        loop {
            let event = tokio::select! {
                biased;
                () = pass_on(&mut self.response) => continue,
                event = self.connection.next() => event.map_err(lost)?,
            };
            match event {
                Event::Readable(StreamId::Response(_)) => {
                    (self.response.iter_mut()).for_each(|it| it.is_readable = true);
                }
                Event::Readable(_) => output.add(&self.stdout.take_buffered()),
                Event::Report(Report::Extended, _) => self.has_extensions = true,
                Event::Report(Report::ExtensionFailed, why) => return Err(Fault::Reported(why)),
                Event::Report(Report::OutOfMemory, _) => return Err(Fault::OutOfMemory),
                Event::Report(Report::Ended(_, status), _) => return Err(exited(status)),
                Event::Report(report, payload) => return Ok((report, payload)),
            }
        }
    }

    pub fn has_extensions(&self) -> bool {
        self.has_extensions
    }

    /// Gives the extensions their time to finish.
    pub async fn shut_down(&mut self, reason: ShutdownReason, output: &mut Output) {
        self.connection.send(Request::ShutDown(reason));
        let finish = async {
            while !matches!(
                self.next(output).await,
                Ok((Report::ShutDown, _)) | Err(Fault::Lost(_))
            ) {}
        };
        let _ = timeout(SHUTDOWN_LIMIT + SHUTDOWN_MARGIN, finish).await;
    }
}

/// Returns once a piece has gone to the caller.
async fn pass_on(response: &mut Option<Response>) {
    let Some(response) = response.as_mut().filter(|it| it.is_readable) else {
        return std::future::pending().await;
    };
    let room = response.to.reserve().await;
    let piece = response.from.take_buffered();
    response.is_readable = false;
    // As on Lambda, a function whose caller has hung up runs to its end.
    if let Ok(room) = room {
        room.send(response.deployment.counted(piece.into()));
    }
}

/// From init's account of what it could not do.
pub fn setup_fault(error: Error) -> Fault {
    /// It is logged at each try.
    const MAX_ERROR: usize = 64 << 10;
    match error.in_one_line().len() {
        ..=MAX_ERROR => Fault::Setup(error),
        _ => out_of_turn(),
    }
}

pub fn out_of_turn() -> Fault {
    Fault::Lost("broke the protocol".into())
}

fn lost(error: Error) -> Fault {
    match error.kind() {
        ErrorKind::Guest => out_of_turn(),
        _ => Fault::Lost("has ended, as it does when its kernel panics".into()),
    }
}

/// In Lambda's words.
fn exited(status: Status) -> Fault {
    let how = match status {
        Status::Exited(0) => {
            return Fault::Exited("Runtime exited without providing a reason".into());
        }
        Status::Exited(code) => format!("exit status {code}"),
        Status::Killed(signal) => match signal.into() {
            libc::SIGKILL => "signal: killed".into(),
            libc::SIGSEGV => "signal: segmentation fault".into(),
            libc::SIGABRT => "signal: aborted".into(),
            number => format!("signal: {number}"),
        },
    };
    Fault::Exited(format!("Runtime exited with error: {how}"))
}
