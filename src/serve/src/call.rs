//! A call, and the ways that it can end.

use std::time::Duration;

use bytes::Bytes;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use crate::budget::Reservation;

/// What a client has asked for.
pub struct Request {
    pub id: String,
    pub event: Bytes,
    /// For the runtime. Each ends in CRLF.
    pub headers: String,
    /// Whether the caller reads the end of the log.
    pub wants_tail: bool,
    /// Its event's share of the server's memory.
    pub _reservation: Reservation,
}

pub struct Call {
    pub request: Request,
    pub arrived: Instant,
    /// Of an asynchronous call, counting from 1.
    pub attempt: Option<u32>,
    pub reply: oneshot::Sender<Answer>,
    /// For a caller that takes the response as it comes. The answer then has only an error.
    pub stream: Option<mpsc::Sender<Bytes>>,
    /// Set once a sandbox has ended before it took this call.
    pub was_requeued: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Success,
    /// The runtime has reported an error.
    Error,
    Timeout,
    Crash,
    OutOfMemory,
    /// The server is at fault, and not the function.
    Failed,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Error => "error",
            Self::Timeout => "timeout",
            Self::Crash => "crash",
            Self::OutOfMemory => "out_of_memory",
            Self::Failed => "failed",
        }
    }
}

#[derive(Clone)]
pub struct Answer {
    pub outcome: Outcome,
    pub payload: Bytes,
    /// The end of the call's log.
    pub tail: Vec<u8>,
}

/// Why a sandbox cannot go on.
#[derive(Clone)]
pub enum Fault {
    /// The runtime's own account of why it cannot start, or of an extension's failure.
    Reported(Bytes),
    Overran(Duration),
    /// How, in Lambda's words.
    Exited(String),
    OutOfMemory,
    /// The microVM has gone, or has broken the protocol.
    Lost(String),
    /// Where replicas have failed to agree.
    Diverged(String),
    /// What a replica's state has that cannot be saved.
    Unsavable(String),
    /// The server or its host is at fault.
    Setup(jumpjack_error::Error),
}

impl Fault {
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::Reported(_) | Self::Diverged(_) | Self::Unsavable(_) => Outcome::Error,
            Self::Overran(_) => Outcome::Timeout,
            Self::Exited(_) | Self::Lost(_) => Outcome::Crash,
            Self::OutOfMemory => Outcome::OutOfMemory,
            Self::Setup(_) => Outcome::Failed,
        }
    }

    /// For the log.
    pub fn cause(&self) -> String {
        match self {
            Self::Reported(payload) => {
                String::from_utf8_lossy(&payload[..payload.len().min(2048)]).into_owned()
            }
            Self::Overran(limit) => {
                format!("Task timed out after {:.2} seconds", limit.as_secs_f64())
            }
            Self::Exited(how) => how.clone(),
            Self::OutOfMemory => "Runtime exited with error: signal: killed".into(),
            Self::Lost(how) => format!("The sandbox {how}"),
            Self::Diverged(how) => {
                format!("The function is not deterministic, or is under attack: {how}")
            }
            Self::Unsavable(why) => format!("The function's state cannot be saved: {why}"),
            Self::Setup(error) => error.in_one_line(),
        }
    }

    /// What Lambda tells the caller. A client learns nothing of the host.
    pub fn answer(&self, request: &str, tail: Vec<u8>) -> Answer {
        let of_type = |kind| {
            let message = format!("RequestId: {request} Error: {}", self.cause());
            json!({"errorType": kind, "errorMessage": message})
                .to_string()
                .into()
        };
        let payload = match self {
            Self::Reported(payload) => payload.clone(),
            Self::Overran(_) => of_type("Sandbox.Timedout"),
            Self::Exited(_) => of_type("Runtime.ExitError"),
            Self::OutOfMemory => of_type("Runtime.OutOfMemory"),
            Self::Lost(_) => of_type("Sandbox.Failure"),
            Self::Diverged(_) => of_type("Replicas.NoQuorum"),
            Self::Unsavable(_) => of_type("Replicas.InvalidState"),
            Self::Setup(_) => Bytes::new(),
        };
        Answer {
            outcome: self.outcome(),
            payload,
            tail,
        }
    }
}

impl Call {
    pub fn new(request: Request, attempt: Option<u32>, reply: oneshot::Sender<Answer>) -> Self {
        Self {
            request,
            arrived: Instant::now(),
            attempt,
            reply,
            stream: None,
            was_requeued: false,
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }
}
