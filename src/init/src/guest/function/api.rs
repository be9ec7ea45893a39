//! Lambda's Runtime API, version 2018-06-01.

use std::io::{self, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use jumpjack_init::function::{Kind, MAX_RESPONSE};
use jumpjack_init::http::{Request, respond};

use super::host::Host;
use super::{cut, lock};

const MAX_CONNECTIONS: usize = 64;

/// An event that the runtime has yet to answer.
struct Call {
    id: Vec<u8>,
    headers: Vec<u8>,
    frame: Vec<u8>,
    event_start: usize,
    taken: Instant,
}

struct Api {
    host: Arc<Host>,
    call: Mutex<Option<Arc<Call>>>,
    /// Held while an event is fetched. It says whether one ever has been.
    has_started: Mutex<bool>,
}

pub fn serve(listener: &TcpListener, host: Arc<Host>) {
    let api = Arc::new(Api {
        host,
        call: None.into(),
        has_started: false.into(),
    });
    for stream in listener.incoming().flatten() {
        if Arc::strong_count(&api) <= MAX_CONNECTIONS {
            let api = api.clone();
            // Without memory for a thread, the connection closes.
            let _ = thread::Builder::new().spawn(move || api.converse(&stream));
        }
    }
}

fn error_body(kind: &str, message: &str) -> Vec<u8> {
    format!(r#"{{"errorMessage":"{message}","errorType":"{kind}"}}"#).into_bytes()
}

impl Api {
    fn converse(&self, stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut incoming = BufReader::new(stream);
        loop {
            let request = Request::read(&mut incoming, stream)?;
            let closes = request.closes;
            self.answer(request, stream)?;
            if closes {
                return Ok(());
            }
        }
    }

    fn answer(&self, request: Request, stream: &TcpStream) -> io::Result<()> {
        let refuse =
            |status, kind, message| respond(stream, status, b"", &error_body(kind, message));
        let route = request
            .path
            .strip_prefix("/2018-06-01/runtime/")
            .unwrap_or_default();
        let (kind, took) = match (&*request.method, &route.split('/').collect::<Vec<_>>()[..]) {
            ("GET", ["invocation", "next"]) => {
                let call = self.next()?;
                return respond(
                    stream,
                    "200 OK",
                    &call.headers,
                    &call.frame[call.event_start..],
                );
            }
            ("POST", ["invocation", id, end @ ("response" | "error")]) => {
                let Some(call) = lock(&self.call).take_if(|call| call.id == id.as_bytes()) else {
                    return refuse(
                        "400 Bad Request",
                        "InvalidRequestID",
                        "No event with this id awaits an answer",
                    );
                };
                (
                    if *end == "error" {
                        Kind::Error
                    } else {
                        Kind::Response
                    },
                    call.taken.elapsed(),
                )
            }
            ("POST", ["init", "error"]) if self.has_started.try_lock().is_ok_and(|it| !*it) => {
                (Kind::Error, Duration::ZERO)
            }
            ("POST", ["init", "error"]) => {
                return refuse(
                    "403 Forbidden",
                    "InvalidStateTransition",
                    "The runtime has started",
                );
            }
            _ => {
                return refuse(
                    "404 Not Found",
                    "NotFound",
                    "Only the Runtime API is served",
                );
            }
        };
        let took = u32::try_from(took.as_micros())
            .unwrap_or(u32::MAX)
            .to_le_bytes();
        match (request.body, request.late_error) {
            (Some(body), None) => self.host.send(kind, &[&took, &body])?,
            (_, Some(mut kind)) => {
                kind.retain(|it| it.is_ascii_alphanumeric() || it == '.');
                let body = error_body(&kind, "The response failed after it had begun");
                self.host.send(Kind::Error, &[&took, &body])?;
            }
            (None, None) => {
                let message = format!(
                    "Response payload size exceeded maximum allowed payload size ({MAX_RESPONSE} bytes)."
                );
                self.host.send(
                    Kind::Error,
                    &[
                        &took,
                        &error_body("Function.ResponseSizeTooLarge", &message),
                    ],
                )?;
                return respond(
                    stream,
                    "413 Content Too Large",
                    b"",
                    &error_body("RequestEntityTooLarge", &message),
                );
            }
        }
        respond(stream, "202 Accepted", b"", br#"{"status":"OK"}"#)
    }

    /// A runtime that asks again without answering gets the same event, as on Lambda.
    fn next(&self) -> io::Result<Arc<Call>> {
        let mut has_started = lock(&self.has_started);
        *has_started = true;
        if let Some(call) = lock(&self.call).clone() {
            return Ok(call);
        }
        self.host.send(Kind::Waiting, &[])?;
        let frame = self.host.receive(Kind::Event)?;
        self.host.send(Kind::Taken, &[])?;
        let call = Arc::new(Call::parse(frame).ok_or(io::ErrorKind::InvalidData)?);
        *lock(&self.call) = Some(call.clone());
        Ok(call)
    }
}

impl Call {
    fn parse(frame: Vec<u8>) -> Option<Self> {
        let (limit, rest) = frame.split_first_chunk()?;
        let (id, rest) = cut(rest, b'\n')?;
        let (headers, event) = cut(rest, 0)?;
        // By the guest's clock, which is the one that the runtime reads.
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let deadline = now.as_millis() + u128::from(u32::from_le_bytes(*limit));
        let own = format!("\r\nLambda-Runtime-Deadline-Ms: {deadline}\r\n");
        Some(Self {
            headers: [
                b"Lambda-Runtime-Aws-Request-Id: ",
                id,
                own.as_bytes(),
                headers,
            ]
            .concat(),
            id: id.into(),
            event_start: frame.len() - event.len(),
            frame,
            taken: Instant::now(),
        })
    }
}
