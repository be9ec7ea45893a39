//! `POST /2015-03-31/functions/NAME/invocations`.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::auth::Proof;
use super::refusal::Refusal;
use super::{Front, Response, body, header, respond};
use crate::call::{Answer, Call, Outcome};
use crate::pool::{Admission, Pool};

// Lambda's limits.
const MAX_EVENT: usize = 6 << 20;
const MAX_ASYNCHRONOUS_EVENT: usize = 1 << 20;
const MAX_CLIENT_CONTEXT: usize = 3583;
const LATEST: &str = "$LATEST";

/// The header's value, which must be one of `known`. The first is the default.
fn choice(head: &Parts, name: &str, known: &[&'static str]) -> Result<&'static str, Refusal> {
    let given = head
        .headers
        .get(name)
        .map_or(known[0].as_bytes(), |it| it.as_bytes());
    known
        .iter()
        .copied()
        .find(|it| it.as_bytes() == given)
        .ok_or_else(|| {
            let message = format!(
                "{name} must be one of {}, not {:?}",
                known.join(", "),
                String::from_utf8_lossy(given)
            );
            Refusal::new(
                StatusCode::BAD_REQUEST,
                "InvalidParameterValueException",
                message,
            )
        })
}

impl Front {
    pub(super) async fn invoke(
        &self,
        named: &str,
        head: &Parts,
        body: &mut Incoming,
        proof: Proof,
        id: &str,
    ) -> Result<Response, Refusal> {
        let arrived = Instant::now();
        let kind = choice(
            head,
            "X-Amz-Invocation-Type",
            &["RequestResponse", "Event", "DryRun"],
        )?;
        let wants_tail = choice(head, "X-Amz-Log-Type", &["None", "Tail"])? == "Tail";
        let limit = if kind == "Event" {
            MAX_ASYNCHRONOUS_EVENT
        } else {
            MAX_EVENT
        };
        let (event, room) = body::read(body, limit, &self.room).await?;
        proof.check_body(&event)?;
        let (pool, arn) = self.find(named, head)?;
        let (event, context) = (checked_json(event)?, client_context(head)?);
        if kind == "DryRun" {
            return Ok(respond(StatusCode::NO_CONTENT, [], ""));
        }

        let mut headers = format!(
            "Lambda-Runtime-Invoked-Function-Arn: {arn}\r\nLambda-Runtime-Trace-Id: {}\r\n",
            trace_id(head, id)
        );
        let (reply, answer) = (kind != "Event").then(oneshot::channel).unzip();
        headers.extend(
            context
                .filter(|_| reply.is_some())
                .map(|it| format!("Lambda-Runtime-Client-Context: {it}\r\n")),
        );
        let call = Call {
            id: id.into(),
            event,
            headers,
            arrived,
            reply,
            was_let_down: false,
            _room: room,
        };
        let unavailable = || {
            Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "ServiceException",
                "The server is shutting down",
            )
        };
        match (pool.submit(call).await, answer) {
            (Admission::Queued, None) => Ok(respond(StatusCode::ACCEPTED, [], "")),
            (Admission::Queued, Some(answer)) => {
                answered(answer.await.map_err(|_| unavailable())?, wants_tail)
            }
            (Admission::Throttled, _) => {
                pool.0.metrics.count_call("throttled");
                Err(Refusal::throttled("Rate Exceeded."))
            }
            (Admission::Draining, _) => Err(unavailable()),
        }
    }

    /// From a name, a partial ARN or a whole one. There is no version but the latest.
    fn find(&self, named: &str, head: &Parts) -> Result<(&Pool, String), Refusal> {
        let named = percent_decode_str(named).decode_utf8_lossy();
        let named = named
            .split_once(":function:")
            .map_or(&*named, |(_account, rest)| rest);
        let (name, suffix) = named
            .split_once(':')
            .map_or((named, None), |(name, it)| (name, Some(it)));
        let mut query = head.uri.query().unwrap_or_default().split('&');
        let asked = query
            .find_map(|pair| pair.strip_prefix("Qualifier="))
            .map(|it| percent_decode_str(it).decode_utf8_lossy());
        let qualifiers = [suffix, asked.as_deref()].into_iter().flatten();
        let qualifier = qualifiers.max_by_key(|&it| it != LATEST);
        let arn = self.server.plan.arn(
            &[Some(name), qualifier]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(":"),
        );
        match self
            .pools
            .get(name)
            .filter(|_| qualifier.is_none_or(|it| it == LATEST))
        {
            Some(pool) => Ok((pool, arn)),
            None => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "ResourceNotFoundException",
                format!("Function not found: {arn}"),
            )),
        }
    }
}

fn checked_json(event: Bytes) -> Result<Bytes, Refusal> {
    let event = event.slice_ref(event.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&event));
    if event.trim_ascii().is_empty() {
        return Ok(Bytes::from_static(b"{}"));
    }
    let refuse = |cause: &dyn std::fmt::Display| {
        Refusal::bad_content(format!("Could not parse request body into json: {cause}"))
    };
    let text = str::from_utf8(&event).map_err(|error| refuse(&error))?;
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| refuse(&error))?;
    Ok(event)
}

/// Written afresh in plain ASCII, since it goes into a header.
fn client_context(head: &Parts) -> Result<Option<String>, Refusal> {
    let decode = |encoded: &hyper::header::HeaderValue| {
        let bytes = BASE64_STANDARD
            .decode(encoded)
            .ok()
            .filter(|_| encoded.len() <= MAX_CLIENT_CONTEXT);
        let context =
            bytes.and_then(|bytes| serde_json::from_slice::<Map<String, Value>>(&bytes).ok());
        let refusal = || {
            Refusal::bad_content(format!(
                "Client context must be a JSON object in at most {MAX_CLIENT_CONTEXT} bytes of Base64"
            ))
        };
        context
            .map(|it| crate::json_text::escaped(&it, |it| it > '~'))
            .ok_or_else(refusal)
    };
    head.headers
        .get("x-amz-client-context")
        .map(decode)
        .transpose()
}

/// The caller's, which is visible ASCII, or else a new one in X-Ray's form.
fn trace_id(head: &Parts, request: &str) -> String {
    let given = header(head, "x-amzn-trace-id").filter(|it| it.len() <= 1024);
    given.map(str::to_owned).unwrap_or_else(|| {
        let seconds = std::time::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        format!(
            "Root=1-{seconds:08x}-{};Sampled=0",
            &request.replace('-', "")[8..]
        )
    })
}

fn answered(answer: Answer, wants_tail: bool) -> Result<Response, Refusal> {
    let mut headers = vec![("x-amz-executed-version", LATEST.into())];
    match answer.outcome {
        Outcome::Success => {}
        Outcome::Failed => {
            return Err(Refusal::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "ServiceException",
                "The server could not run the function; its log says why",
            ));
        }
        _ => headers.push(("x-amz-function-error", "Unhandled".into())),
    }
    headers.extend(wants_tail.then(|| ("x-amz-log-result", BASE64_STANDARD.encode(answer.tail))));
    Ok(respond(StatusCode::OK, headers, answer.payload))
}
