//! The requests of extensions: the Extensions API, version 2020-01-01, and subscriptions to telemetry.

use std::io;
use std::sync::Arc;

use serde_json::Value;

use super::Api;
use super::extensions::Events;
use super::lifecycle::Lifecycle;
use super::reply::{Reply, quoted};
use super::telemetry::{Subscriber, Subscription};
use crate::http::Request;

const MAX_BODY: usize = 64 << 10;
/// That of a file's name.
const MAX_NAME: usize = 255;
/// The account in the server's ARNs.
const ACCOUNT: &str = "000000000000";

/// Null if it is too large or no JSON.
fn json_body(request: &mut Request) -> io::Result<Value> {
    let body = request.body(MAX_BODY)?.unwrap_or_default();
    Ok(serde_json::from_slice(&body).unwrap_or_default())
}

fn identifier<'a>(request: &Request<'a>) -> Result<&'a str, Reply> {
    let Some(id) = request.header("Lambda-Extension-Identifier") else {
        let message = "The header Lambda-Extension-Identifier is missing";
        return Err(Reply::forbidden(
            "Extension.MissingExtensionIdentifier",
            message,
        ));
    };
    let is_hex = |part: &str| part.bytes().all(|it| it.is_ascii_hexdigit());
    if !(id.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && id.split('-').all(is_hex)) {
        let message = "The extension's identifier is no UUID";
        return Err(Reply::forbidden(
            "Extension.InvalidExtensionIdentifier",
            message,
        ));
    }
    Ok(id)
}

fn registration<'a>(request: &Request<'a>, body: &Value) -> Result<(&'a str, Events), Reply> {
    let name = request.header("Lambda-Extension-Name");
    let Some(name) = name.filter(|it| it.len() <= MAX_NAME) else {
        let message = "The header Lambda-Extension-Name is missing or too long";
        return Err(Reply::forbidden("Extension.InvalidExtensionName", message));
    };
    let listed = match &body["events"] {
        Value::Array(listed) => &listed[..],
        Value::Null if body.is_object() => &[],
        _ => {
            let message = "The body must be a JSON object with a list of events";
            return Err(Reply::forbidden("InvalidRequestFormat", message));
        }
    };
    let mut events = Events::default();
    for event in listed {
        match event.as_str() {
            Some("INVOKE") => events.invoke = true,
            Some("SHUTDOWN") => events.shutdown = true,
            _ => {
                let message = "The events are INVOKE and SHUTDOWN";
                return Err(Reply::forbidden("Extension.InvalidEventType", message));
            }
        }
    }
    Ok((name, events))
}

impl Api {
    pub(super) fn register(&self, request: &mut Request) -> io::Result<Reply> {
        let (body, id) = (json_body(request)?, self.new_identifier());
        let register = |lifecycle: &mut Lifecycle| {
            let (name, events) = registration(request, &body)?;
            lifecycle.register(name, events, &id)
        };
        if let Err(refusal) = self.change(register)? {
            return Ok(refusal);
        }
        let features = request.header("Lambda-Extension-Accept-Feature");
        let mut features = features.unwrap_or_default().split(',');
        let account = match features.any(|it| it.trim() == "accountId") {
            true => format!(r#","accountId":"{ACCOUNT}""#),
            false => String::new(),
        };
        let function = &self.identity;
        let [name, version, handler] =
            [&function.name, &function.version, &function.handler].map(|it| quoted(it));
        Ok(Reply {
            headers: format!("Lambda-Extension-Identifier: {id}\r\n"),
            ..Reply::ok(format!(
                r#"{{"functionName":{name},"functionVersion":{version},"handler":{handler}{account}}}"#
            ))
        })
    }

    /// Gives the index of the extension that now waits.
    pub(super) fn ask(&self, request: &Request) -> io::Result<Result<usize, Reply>> {
        // The host may freeze the guest once it hears that all wait.
        self.output.flush();
        self.change(|it| it.ask(identifier(request)?))
    }

    pub(super) fn pass_extension_error(
        &self,
        request: &mut Request,
        is_of_init: bool,
    ) -> io::Result<Reply> {
        let body = json_body(request)?;
        let fail = |lifecycle: &mut Lifecycle| {
            let index = lifecycle.extensions.find(identifier(request)?)?;
            let Some(kind) = request.header("Lambda-Extension-Function-Error-Type") else {
                let message = "The header Lambda-Extension-Function-Error-Type is missing";
                return Err(Reply::forbidden("Extension.MissingHeader", message));
            };
            let extension = &mut lifecycle.extensions.0[index];
            extension.report_error(is_of_init)?;
            let why = body["errorMessage"]
                .as_str()
                .unwrap_or("it gives no reason");
            let message = format!("The extension {} has failed: {why}", extension.name);
            lifecycle.fail_extension(kind, &message);
            Ok(Reply::accepted())
        };
        Ok(self.change(fail)?.unwrap_or_else(|refusal| refusal))
    }

    pub(super) fn subscribe(
        &self,
        request: &mut Request,
        is_logs_api: bool,
    ) -> io::Result<Result<Arc<Subscriber>, Reply>> {
        let body = json_body(request)?;
        self.change(|lifecycle| {
            let index = lifecycle.extensions.find(identifier(request)?)?;
            let subscription = Subscription::parse(&body, is_logs_api)
                .map_err(|why| Reply::bad_request("ValidationError", why))?;
            (self.telemetry).subscribe(&lifecycle.extensions.0[index].name, subscription)
        })
    }
}
