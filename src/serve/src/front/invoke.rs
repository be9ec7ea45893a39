//! `Invoke` and `InvokeWithResponseStream`.

use std::borrow::Cow;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::Either;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use tokio::sync::{mpsc, oneshot};

use super::auth::Proof;
use super::event_stream::{self, EventStream};
use super::refusal::Refusal;
use super::{Front, Response, body, header, parameter, respond};
use crate::call::{Answer, Call, Outcome, Request};
use crate::catalog::{Entry, Phase};
use crate::events::{MAX_EVENTS, MAX_MIB};
use crate::pool::Admission;

// Lambda's limits.
const MAX_EVENT: usize = 6 << 20;
const MAX_ASYNCHRONOUS_EVENT: usize = 1 << 20;
const MAX_CLIENT_CONTEXT: usize = 3583;
const LATEST: &str = "$LATEST";
const MAX_TRACE_ID: usize = 1024;
/// Those that are obeyed, after `x-amz-`, and those that only sign a request or name its sender.
const KNOWN_HEADERS: [&str; 10] = [
    "invocation-type",
    "log-type",
    "client-context",
    "date",
    "content-sha256",
    "security-token",
    "user-agent",
    "api-version",
    "source-account",
    "source-arn",
];

/// Any other header of AWS's may promise what this server does not do.
fn check_headers(head: &Parts) -> Result<(), Refusal> {
    for name in head.headers.keys() {
        let own = match name.as_str().strip_prefix("x-amz-") {
            None if name != "content-md5" => continue,
            own => own.unwrap_or_default(),
        };
        return Err(Refusal::bad_parameter(match own {
            "tenant-id" => "The function has no tenant isolation, so X-Amz-Tenant-Id cannot be given; serve each tenant a function of its own".into(),
            _ if !KNOWN_HEADERS.contains(&own) => format!("The header {name} is not supported"),
            _ if head.headers.get_all(name).iter().count() > 1 => format!("The header {name} is given twice"),
            _ => continue,
        }));
    }
    Ok(())
}

/// The header's value, which must be one of `known`. The first is the default.
fn choice(head: &Parts, name: &str, known: &[&'static str]) -> Result<&'static str, Refusal> {
    let given = (head.headers.get(name)).map_or(known[0].as_bytes(), |it| it.as_bytes());
    let found = known.iter().find(|it| it.as_bytes() == given);
    found.copied().ok_or_else(|| {
        let (known, given) = (known.join(", "), String::from_utf8_lossy(given));
        Refusal::bad_parameter(format!("{name} must be one of {known}, not {given:?}"))
    })
}

impl Front {
    pub(super) async fn invoke(
        &self,
        named: &str,
        is_streamed: bool,
        head: &Parts,
        body: &mut Incoming,
        proof: Proof,
        id: &str,
    ) -> Result<Response, Refusal> {
        check_headers(head)?;
        let kinds: &[_] = match is_streamed {
            true => &["RequestResponse", "DryRun"],
            false => &["RequestResponse", "Event", "DryRun"],
        };
        let kind = choice(head, "X-Amz-Invocation-Type", kinds)?;
        let wants_tail = choice(head, "X-Amz-Log-Type", &["None", "Tail"])? == "Tail";
        let limit = if kind == "Event" {
            MAX_ASYNCHRONOUS_EVENT
        } else {
            MAX_EVENT
        };
        let (event, _reservation) =
            body::read(body, (limit, "InvokeFunction"), &self.catalog.host.budget).await?;
        proof.check_body(&event)?;
        let (entry, arn) = self.find(named, head)?;
        let events = &entry.events;
        let (event, context) = (checked_json(event)?, client_context(head)?);
        if kind == "DryRun" {
            return Ok(respond(StatusCode::NO_CONTENT, [], ""));
        }

        let mut headers = format!(
            "Lambda-Runtime-Invoked-Function-Arn: {arn}\r\nLambda-Runtime-Trace-Id: {}\r\n",
            trace_id(head, id)?
        );
        // Lambda, too, passes it on in a synchronous call only.
        let context = context.filter(|_| kind != "Event");
        headers.extend(context.map(|it| format!("Lambda-Runtime-Client-Context: {it}\r\n")));
        let request = Request {
            id: id.into(),
            event,
            headers,
            wants_tail,
            _reservation,
        };
        let (stream, pieces) = is_streamed
            .then(|| mpsc::channel(event_stream::DEPTH))
            .unzip();
        let (admission, answer) = if kind == "Event" {
            let accepted = events.clone().accept(request).await;
            (accepted.map_err(Refusal::of_server)?, None)
        } else {
            let (reply, answer) = oneshot::channel();
            let call = Call {
                stream,
                ..Call::new(request, None, reply)
            };
            (Some(events.pool.submit(call).await), Some(answer))
        };
        let throttled = |message: &str| {
            events.pool.deployment.metrics.count_call("throttled");
            Err(Refusal::throttled(message))
        };
        match (admission, answer) {
            (Some(Admission::Queued), None) => Ok(respond(StatusCode::ACCEPTED, [], "")),
            (Some(Admission::Queued), Some(answer)) => match pieces {
                Some(pieces) => streamed(pieces, answer, wants_tail, &entry).await,
                None => Ok(answered(ran(answer).await?, wants_tail)),
            },
            (Some(Admission::Throttled), _) => throttled("Rate Exceeded."),
            (Some(Admission::Draining), _) if self.catalog.phase() == Phase::Draining => {
                Err(unavailable())
            }
            (Some(Admission::Draining), _) => {
                Err(Refusal::not_found(format!("Function not found: {arn}")))
            }
            (None, _) => throttled(&format!(
                "Rate Exceeded: the function has {MAX_EVENTS} events or {MAX_MIB} MiB of them stored; delete its dead letters"
            )),
        }
    }

    /// With its ARN. There is no version but the latest.
    pub(super) fn find(&self, named: &str, head: &Parts) -> Result<(Arc<Entry>, String), Refusal> {
        let named = percent_decode_str(named).decode_utf8_lossy();
        let (name, suffix) = split_name(&named);
        let asked = parameter(head, "Qualifier");
        let qualifiers = [suffix, asked.as_deref()].into_iter().flatten();
        let qualifier = qualifiers.max_by_key(|&it| it != LATEST);
        let qualified = qualifier.map_or(name.into(), |it| format!("{name}:{it}"));
        let arn = self.catalog.host.plan.arn(&qualified);
        match self.catalog.get(name) {
            Some(entry) if qualifier.is_none_or(|it| it == LATEST) => Ok((entry, arn)),
            _ => Err(Refusal::not_found(format!("Function not found: {arn}"))),
        }
    }
}

/// The name and the qualifier, from a name, a partial ARN or a whole one.
pub(super) fn split_name(named: &str) -> (&str, Option<&str>) {
    let named = (named.split_once(":function:")).map_or(named, |(_account, rest)| rest);
    (named.split_once(':')).map_or((named, None), |(name, it)| (name, Some(it)))
}

fn checked_json(event: Bytes) -> Result<Bytes, Refusal> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Refusal::bad_content(format!("Could not parse request body into json: {cause}"))
    };
    let Ok(Cow::Borrowed(text)) = jumpjack_base::decode_text(&event) else {
        return Err(refuse(&"it is not UTF-8"));
    };
    if text.trim_ascii().is_empty() {
        return Ok(Bytes::from_static(b"{}"));
    }
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| refuse(&error))?;
    Ok(event.slice_ref(text.as_bytes()))
}

/// Written afresh in plain ASCII, since it goes into a header.
fn client_context(head: &Parts) -> Result<Option<String>, Refusal> {
    let Some(encoded) = head.headers.get("x-amz-client-context") else {
        return Ok(None);
    };
    let bytes = BASE64_STANDARD.decode(encoded).unwrap_or_default();
    match serde_json::from_slice::<Map<String, Value>>(&bytes) {
        Ok(context) if encoded.len() <= MAX_CLIENT_CONTEXT => {
            Ok(Some(crate::json_text::escaped(&context, |it| it > '~')))
        }
        _ => Err(Refusal::bad_content(format!(
            "Client context must be a JSON object in at most {MAX_CLIENT_CONTEXT} bytes of Base64"
        ))),
    }
}

/// In X-Ray's form. The caller's, which is visible ASCII, gets the parts that it lacks.
fn trace_id(head: &Parts, request: &str) -> Result<String, Refusal> {
    const NAME: &str = "x-amzn-trace-id";
    let given = match head.headers.contains_key(NAME) {
        true => header(head, NAME).filter(|it| it.len() <= MAX_TRACE_ID),
        false => Some(""),
    };
    let given = given.ok_or_else(|| {
        Refusal::bad_parameter(format!(
            "{NAME} takes at most {MAX_TRACE_ID} bytes of ASCII"
        ))
    })?;
    let since_1970 = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    let (seconds, unique) = (since_1970.as_secs(), request.replace('-', ""));
    let root = format!("1-{seconds:08x}-{}", &unique[8..]);
    let mut trace = given.trim_end_matches([';', ' ']).to_owned();
    for (key, value) in [
        ("Root=", &*root),
        ("Parent=", &unique[..16]),
        ("Sampled=", "0"),
    ] {
        if !given.split(';').any(|it| it.trim_start().starts_with(key)) {
            trace.extend([if trace.is_empty() { "" } else { ";" }, key, value]);
        }
    }
    Ok(trace)
}

fn unavailable() -> Refusal {
    Refusal::unavailable("The server is shutting down")
}

/// Refuses a call that the server could not run.
async fn ran(answer: oneshot::Receiver<Answer>) -> Result<Answer, Refusal> {
    let answer = answer.await.map_err(|_| unavailable())?;
    if answer.outcome == Outcome::Failed {
        let message = "The server could not run the function; its log says why";
        return Err(Refusal::internal(message));
    }
    Ok(answer)
}

fn answered(answer: Answer, wants_tail: bool) -> Response {
    let mut headers = vec![("x-amz-executed-version", LATEST.into())];
    if answer.outcome != Outcome::Success {
        headers.push(("x-amz-function-error", "Unhandled".into()));
    }
    headers.extend(wants_tail.then(|| ("x-amz-log-result", BASE64_STANDARD.encode(answer.tail))));
    respond(StatusCode::OK, headers, answer.payload)
}

/// The status waits for the first piece, so that a call which cannot be run is still refused.
async fn streamed(
    mut pieces: mpsc::Receiver<Bytes>,
    mut answer: oneshot::Receiver<Answer>,
    wants_tail: bool,
    entry: &Entry,
) -> Result<Response, Refusal> {
    let first = pieces.recv().await;
    if first.is_none() {
        let (again, answered) = oneshot::channel();
        let _ = again.send(ran(std::mem::replace(&mut answer, answered)).await?);
    }
    let body = EventStream::new(
        first,
        pieces,
        answer,
        wants_tail,
        entry.pool().deployment.clone(),
    );
    let headers = [
        ("x-amz-executed-version", LATEST.into()),
        ("content-type", event_stream::CONTENT_TYPE.into()),
    ];
    Ok(respond(StatusCode::OK, headers, "").map(|_| Either::Right(body)))
}
