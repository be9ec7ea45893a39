//! The body of `InvokeWithResponseStream`, in AWS's binary framing of events.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{BufMut, Bytes};
use hyper::body::{Body, Frame};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::call::{Answer, Outcome};
use crate::deployment::Deployment;

pub const CONTENT_TYPE: &str = "application/vnd.amazon.eventstream";
/// Pieces that may wait for the client, each of at most a stream's window.
pub const DEPTH: usize = 2;
const STRING: u8 = 7;

/// A `PayloadChunk` for each piece of the response, and then `InvokeComplete`.
pub struct EventStream {
    first: Option<Bytes>,
    pieces: mpsc::Receiver<Bytes>,
    /// `None` once the last event has been sent.
    answer: Option<oneshot::Receiver<Answer>>,
    wants_tail: bool,
    deployment: Arc<Deployment>,
}

impl EventStream {
    pub fn new(
        first: Option<Bytes>,
        pieces: mpsc::Receiver<Bytes>,
        answer: oneshot::Receiver<Answer>,
        wants_tail: bool,
        deployment: Arc<Deployment>,
    ) -> Self {
        Self {
            first,
            pieces,
            answer: Some(answer),
            wants_tail,
            deployment,
        }
    }

    fn completion(&self, answer: Option<Answer>) -> Value {
        let Some(answer) = answer.filter(|it| it.outcome != Outcome::Failed) else {
            return json!({"ErrorCode": "ServiceException", "ErrorDetails": "The server could not finish the call; its log says why"});
        };
        let mut event = json!({});
        if answer.outcome != Outcome::Success {
            #[derive(serde::Deserialize)]
            struct Typed {
                #[serde(rename = "errorType")]
                kind: String,
            }
            let typed = serde_json::from_slice::<Typed>(&answer.payload);
            event["ErrorCode"] = typed.map_or("Unhandled".into(), |it| it.kind).into();
            event["ErrorDetails"] = String::from_utf8_lossy(&answer.payload).into();
        }
        if self.wants_tail {
            event["LogResult"] = BASE64_STANDARD.encode(answer.tail).into();
        }
        event
    }
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let event = loop {
            let piece = match self.first.take() {
                None => ready!(self.pieces.poll_recv(context)),
                first => first,
            };
            match (piece, &mut self.answer) {
                (Some(piece), _) if piece.is_empty() => {}
                (Some(piece), _) => {
                    break message("PayloadChunk", "application/octet-stream", &piece);
                }
                (None, None) => return Poll::Ready(None),
                (None, Some(answer)) => {
                    let answer = ready!(Pin::new(answer).poll(context)).ok();
                    self.answer = None;
                    let text = self.completion(answer).to_string();
                    break message("InvokeComplete", "application/json", text.as_bytes());
                }
            }
        };
        Poll::Ready(Some(Ok(Frame::data(self.deployment.counted(event)))))
    }
}

/// Two lengths and their checksum, the headers, the payload, and the checksum of all that.
fn message(event: &str, content: &str, payload: &[u8]) -> Bytes {
    const FRAMING: usize = 16;
    let mut headers = Vec::new();
    for (name, value) in [
        (":event-type", event),
        (":content-type", content),
        (":message-type", "event"),
    ] {
        headers.put_uint(name.len() as u64, 1);
        headers.put(name.as_bytes());
        headers.put_u8(STRING);
        headers.put_uint(value.len() as u64, 2);
        headers.put(value.as_bytes());
    }
    let length = FRAMING + headers.len() + payload.len();
    let mut message = Vec::with_capacity(length);
    message.put_uint(length as u64, 4);
    message.put_uint(headers.len() as u64, 4);
    message.put_u32(crc32fast::hash(&message));
    message.put(&headers[..]);
    message.put(payload);
    message.put_u32(crc32fast::hash(&message));
    message.into()
}
