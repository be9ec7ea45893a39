//! Lambda's Runtime API, version 2018-06-01.

use std::fs::File;
use std::io::{self, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use jumpjack_init::function::MAX_RESPONSE;
use jumpjack_init::http::{Request, respond};
use jumpjack_init::lock;
use jumpjack_init::protocol::{Invocation, Link, Outgoing, Report};

use super::output::Output;

const MAX_CONNECTIONS: usize = 64;

/// An event that the runtime has yet to answer.
struct Call {
    id: String,
    headers: String,
    event: Vec<u8>,
    taken: Instant,
}

/// The server of one runtime.
pub struct Runtime {
    link: Link,
    output: Output,
    deliveries: Sender<(Invocation, Vec<u8>)>,
    /// It is held while an event is fetched.
    inbox: Mutex<Inbox>,
    call: Mutex<Option<Arc<Call>>>,
}

struct Inbox {
    events: Receiver<(Invocation, Vec<u8>)>,
    was_asked: bool,
}

fn error_body(kind: &str, message: &str) -> Vec<u8> {
    format!(r#"{{"errorMessage":"{message}","errorType":"{kind}"}}"#).into_bytes()
}

impl Runtime {
    /// Starts the threads that serve `listener`, and that copy the runtime's output from `pipe` to `stream`.
    pub fn serve(
        listener: TcpListener,
        link: &Link,
        pipe: File,
        stream: Outgoing,
    ) -> io::Result<Arc<Self>> {
        let ((deliveries, events), was_asked) = (mpsc::channel(), false);
        let runtime = Arc::new(Self {
            link: link.clone(),
            output: Output::new(pipe, stream)?,
            deliveries,
            inbox: Mutex::new(Inbox { events, was_asked }),
            call: Mutex::default(),
        });
        let (server, relay) = (runtime.clone(), runtime.clone());
        thread::spawn(move || server.accept_all(&listener));
        thread::spawn(move || relay.output.relay());
        Ok(runtime)
    }

    pub fn deliver(&self, invocation: Invocation, event: Vec<u8>) {
        (self.deliveries.send((invocation, event))).expect("it holds the receiver too");
    }

    pub fn flush_output(&self) {
        self.output.flush();
    }

    /// The output goes first, so that a call's log is whole when its answer arrives.
    fn report(&self, report: Report, payload: &[u8]) -> io::Result<()> {
        self.flush_output();
        self.link.send(report, payload)
    }

    fn accept_all(self: Arc<Self>, listener: &TcpListener) {
        let connections = Arc::new(());
        for stream in listener.incoming().flatten() {
            if Arc::strong_count(&connections) <= MAX_CONNECTIONS {
                let (runtime, counted) = (self.clone(), connections.clone());
                let serve = move || (runtime.serve_connection(&stream), drop(counted));
                // Without memory for a thread, the connection closes.
                let _ = thread::Builder::new().spawn(serve);
            }
        }
    }

    fn serve_connection(&self, stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut incoming = BufReader::new(stream);
        loop {
            let request = Request::read(&mut incoming, stream)?;
            self.route(&request, stream)?;
            if request.closes {
                return Ok(());
            }
        }
    }

    fn route(&self, request: &Request, stream: &TcpStream) -> io::Result<()> {
        let refuse =
            |status, kind, message| respond(stream, status, b"", &error_body(kind, message));
        let route = request.path.strip_prefix("/2018-06-01/runtime/");
        let route: Vec<_> = route.unwrap_or_default().split('/').collect();
        match (&*request.method, &route[..]) {
            ("GET", ["invocation", "next"]) => {
                let call = self.next()?;
                respond(stream, "200 OK", call.headers.as_bytes(), &call.event)
            }
            ("POST", ["invocation", id, end @ ("response" | "error")]) => {
                let Some(call) = lock(&self.call).take_if(|call| call.id == *id) else {
                    let message = "No event with this id awaits an answer";
                    return refuse("400 Bad Request", "InvalidRequestID", message);
                };
                self.pass_answer(request, *end == "error", call.taken.elapsed(), stream)
            }
            ("POST", ["init", "error"]) if self.inbox.try_lock().is_ok_and(|it| !it.was_asked) => {
                self.pass_answer(request, true, Duration::ZERO, stream)
            }
            ("POST", ["init", "error"]) => {
                let message = "The runtime has started";
                refuse("403 Forbidden", "InvalidStateTransition", message)
            }
            _ => refuse(
                "404 Not Found",
                "NotFound",
                "Only the Runtime API is served",
            ),
        }
    }

    fn pass_answer(
        &self,
        request: &Request,
        is_error: bool,
        took: Duration,
        stream: &TcpStream,
    ) -> io::Result<()> {
        let answered = |is_error| Report::Answered {
            is_error,
            microseconds: took.as_micros().try_into().unwrap_or(u32::MAX),
        };
        match (&request.body, &request.late_error) {
            (Some(body), None) => self.report(answered(is_error), body)?,
            (_, Some(kind)) => {
                let kind = kind.replace(|it: char| !it.is_ascii_alphanumeric() && it != '.', "");
                let body = error_body(&kind, "The response failed after it had begun");
                self.report(answered(true), &body)?;
            }
            (None, None) => {
                let message = format!(
                    "Response payload size exceeded maximum allowed payload size ({MAX_RESPONSE} bytes)."
                );
                let body = error_body("Function.ResponseSizeTooLarge", &message);
                self.report(answered(true), &body)?;
                let body = error_body("RequestEntityTooLarge", &message);
                return respond(stream, "413 Content Too Large", b"", &body);
            }
        }
        respond(stream, "202 Accepted", b"", br#"{"status":"OK"}"#)
    }

    /// A runtime that asks again without answering gets the same event, as on Lambda.
    fn next(&self) -> io::Result<Arc<Call>> {
        let mut inbox = lock(&self.inbox);
        inbox.was_asked = true;
        if let Some(call) = lock(&self.call).clone() {
            return Ok(call);
        }
        self.report(Report::Waiting, &[])?;
        let (invocation, event) = inbox.events.recv().map_err(io::Error::other)?;
        self.report(Report::Taken, &[])?;
        let Invocation {
            id,
            headers,
            timeout,
        } = invocation;
        // By the guest's clock, which is the one that the runtime reads.
        let deadline = (UNIX_EPOCH.elapsed().unwrap_or_default() + timeout).as_millis();
        let call = Arc::new(Call {
            headers: format!(
                "Lambda-Runtime-Aws-Request-Id: {id}\r\nLambda-Runtime-Deadline-Ms: {deadline}\r\n{headers}"
            ),
            id,
            event,
            taken: Instant::now(),
        });
        *lock(&self.call) = Some(call.clone());
        Ok(call)
    }
}
