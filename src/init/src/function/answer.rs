//! The way of a runtime's response or error to the host, whole or as a stream.

use std::io::{self, Read, Write};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::de::IgnoredAny;

use super::lifecycle::Lifecycle;
use super::reply::{Reply, error_body, short_type};
use super::telemetry::{Ending, Status};
use super::{Api, MAX_RESPONSE, MAX_STREAMED_RESPONSE};
use crate::http::Request;
use crate::protocol::{MAX_DATA, Outgoing, Report};

const ERROR_TYPE: &str = "Lambda-Runtime-Function-Error-Type";
const ERROR_BODY: &str = "Lambda-Runtime-Function-Error-Body";
const UNKNOWN_ERROR: &str = "Runtime.Unknown";

/// What a runtime's request has come to.
struct Answer {
    /// For the host.
    payload: Vec<u8>,
    ending: Ending,
    /// For the runtime.
    reply: Reply,
}

impl Answer {
    fn success(payload: Vec<u8>, bytes: u64) -> Self {
        Self {
            payload,
            ending: Ending {
                bytes,
                ..Ending::new(Status::Success)
            },
            reply: Reply::accepted(),
        }
    }

    fn error(kind: &str, payload: Vec<u8>) -> Self {
        Self {
            payload,
            ending: Ending {
                error_type: Some(short_type(kind).into()),
                ..Ending::new(Status::Error)
            },
            reply: Reply::accepted(),
        }
    }

    fn own_error(kind: &str, message: &str) -> Self {
        Self::error(kind, error_body(kind, message).into())
    }

    fn too_large(limit: u64) -> Self {
        let message =
            format!("Response payload size exceeded maximum allowed payload size ({limit} bytes).");
        let refusal = error_body("RequestEntityTooLarge", &message);
        Self {
            reply: Reply::new("413 Content Too Large", refusal),
            ..Self::own_error("Function.ResponseSizeTooLarge", &message)
        }
    }

    /// The error that came after the body had begun, if there is one.
    fn from_trailers(request: &Request) -> Option<Self> {
        let (kind, body) = (request.trailer(ERROR_TYPE), request.trailer(ERROR_BODY));
        kind.or(body)?;
        let kind = kind.unwrap_or(UNKNOWN_ERROR);
        let body = body.and_then(|it| STANDARD_NO_PAD.decode(it.trim_end_matches('=')).ok());
        Some(match body {
            Some(body) if is_object(&body) => Self::error(kind, body),
            Some(text) => Self::own_error(kind, &String::from_utf8_lossy(&text)),
            None => Self::own_error(kind, "The response failed after it had begun"),
        })
    }

    fn read_whole(request: &mut Request, is_error: bool) -> io::Result<Self> {
        let body = request.body(MAX_RESPONSE)?;
        Ok(Self::from_trailers(request).unwrap_or_else(|| match body {
            None => Self::too_large(MAX_RESPONSE as u64),
            Some(body) if is_error => {
                Self::error(request.header(ERROR_TYPE).unwrap_or(UNKNOWN_ERROR), body)
            }
            Some(body) => {
                let bytes = body.len() as u64;
                Self::success(body, bytes)
            }
        }))
    }

    /// The stream's window holds the runtime back while the host is slow.
    fn stream(request: &mut Request, to: &mut Outgoing) -> io::Result<Self> {
        let (mut buffer, mut bytes) = (vec![0; MAX_DATA], 0);
        let mut allowed = request.take(MAX_STREAMED_RESPONSE);
        while let count @ 1.. = allowed.read(&mut buffer)? {
            // A function runs on when its caller has gone, as on Lambda.
            let _ = to.write_all(&buffer[..count]);
            bytes += count as u64;
        }
        if request.skip_body()? > 0 {
            return Ok(Self::too_large(MAX_STREAMED_RESPONSE));
        }
        Ok(Self::from_trailers(request).unwrap_or_else(|| Self::success(Vec::new(), bytes)))
    }
}

fn is_object(json: &[u8]) -> bool {
    json.trim_ascii_start().starts_with(b"{") && serde_json::from_slice::<IgnoredAny>(json).is_ok()
}

impl Api {
    pub(super) fn pass_answer(
        &self,
        request: &mut Request,
        id: &str,
        is_error: bool,
    ) -> io::Result<Reply> {
        let Some((call, mut stream)) = self.change(|it| it.begin_answer(id))? else {
            let message = "No event with this id awaits an answer";
            return Ok(Reply::bad_request("InvalidRequestID", message));
        };
        let read = match &mut stream {
            Some(stream) if !is_error => Answer::stream(request, stream),
            _ => Answer::read_whole(request, is_error),
        };
        let (took, was_streamed) = (call.taken.elapsed(), stream.is_some());
        drop(stream);
        let (answer, broken) = match read {
            Ok(answer) => (answer, None),
            // What the caller has got cannot be taken back, so there is no second try.
            Err(error) if was_streamed => {
                let message = "The runtime broke its response off";
                (
                    Answer::own_error("Runtime.TruncatedResponse", message),
                    Some(error),
                )
            }
            Err(error) => return self.change(|it| it.end_answer(None)).and(Err(error)),
        };
        self.report_answer(&answer, took)?;
        self.change(|it| it.end_answer(Some(answer.ending)))?;
        broken.map_or(Ok(answer.reply), Err)
    }

    pub(super) fn pass_init_error(&self, request: &mut Request) -> io::Result<Reply> {
        let answer = Answer::read_whole(request, true)?;
        if !self.change(|it| it.is_starting())? {
            let message = "The runtime has started";
            return Ok(Reply::forbidden("InvalidStateTransition", message));
        }
        self.report_answer(&answer, Duration::ZERO)?;
        Ok(answer.reply)
    }

    /// The output goes first, so that a call's log is whole when its answer arrives.
    fn report_answer(&self, answer: &Answer, took: Duration) -> io::Result<()> {
        self.output.flush();
        if let Err(error) = (self.check_storage)() {
            self.change(Lifecycle::stop_serving)?;
            return self.link.send(Report::Failed(error), &[]);
        }
        let report = Report::Answered {
            is_error: answer.ending.status != Status::Success,
            microseconds: took.as_micros().try_into().unwrap_or(u32::MAX),
        };
        self.link.send(report, &answer.payload)
    }
}
