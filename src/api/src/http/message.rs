//! HTTP/1 requests and responses.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::request::Fault;

const MAX_HEAD_SIZE: usize = 16 << 10;
const MAX_HEADERS: usize = 64;

/// A request's line and headers.
pub(super) struct Head {
    pub method: String,
    pub path: String,
    /// Its own size in bytes.
    pub size: usize,
    pub body_size: usize,
    pub expects_continue: bool,
    pub manner: Manner,
}

/// How the client wants to be answered.
#[derive(Clone, Copy)]
pub(crate) struct Manner {
    minor_version: u8,
    pub is_last: bool,
}

impl Manner {
    pub const LAST: Self = Self {
        minor_version: 1,
        is_last: true,
    };
}

impl Head {
    /// Gives nothing until all of it has come. The error is for the client.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, String> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let status = request.parse(&bytes[..bytes.len().min(MAX_HEAD_SIZE)]);
        let httparse::Status::Complete(size) =
            status.map_err(|error| format!("the request is not HTTP/1: {error}"))?
        else {
            return match bytes.len() {
                ..MAX_HEAD_SIZE => Ok(None),
                _ => Err(format!(
                    "the request's headers are larger than the limit of {MAX_HEAD_SIZE} bytes"
                )),
            };
        };
        let values = |name: &'static str| {
            let named = request
                .headers
                .iter()
                .filter(move |header| header.name.eq_ignore_ascii_case(name));
            named.map(|header| {
                String::from_utf8_lossy(header.value)
                    .trim()
                    .to_ascii_lowercase()
            })
        };
        let has =
            |name, word| values(name).any(|list| list.split(',').any(|item| item.trim() == word));
        if values("transfer-encoding").any(|encoding| encoding != "identity") {
            return Err(
                "Transfer-Encoding is not supported; send the body with a Content-Length".into(),
            );
        }
        let length = values("content-length")
            .next()
            .unwrap_or_else(|| "0".into());
        let body_size = length
            .parse()
            .ok()
            .filter(|_| values("content-length").all(|other| other == length));
        let minor_version = request.version.unwrap_or(1);
        Ok(Some(Self {
            method: request.method.unwrap_or_default().into(),
            path: without_host(request.path.unwrap_or_default()).into(),
            size,
            body_size: body_size.ok_or("the request's Content-Length is not one number")?,
            expects_continue: has("expect", "100-continue"),
            manner: Manner {
                minor_version,
                is_last: has("connection", "close")
                    || minor_version == 0 && !has("connection", "keep-alive"),
            },
        }))
    }
}

fn without_host(target: &str) -> &str {
    target.strip_prefix("http://").map_or(target, |rest| {
        rest.find('/').map_or("/", |start| &rest[start..])
    })
}

pub(crate) struct Response {
    status: &'static str,
    body: Option<String>,
    is_deprecated: bool,
}

impl Response {
    pub fn to_call(answer: &Result<Option<Value>, Fault>, is_deprecated: bool) -> Self {
        let fault = |error: &jumpjack_error::Error| {
            Some(json!({"fault_message": error.in_one_line()}).to_string())
        };
        let (status, body) = match answer {
            Ok(Some(body)) => ("200 OK", Some(body.to_string())),
            Ok(None) => ("204 No Content", None),
            Err(Fault::Refused(error) | Fault::Fatal(error)) => ("400 Bad Request", fault(error)),
            Err(Fault::TooLarge(error)) => ("413 Payload Too Large", fault(error)),
        };
        Self {
            status,
            body,
            is_deprecated,
        }
    }

    /// For what is wrong below the level of the API.
    pub fn malformed(why: &str) -> Self {
        Self {
            status: "400 Bad Request",
            body: Some(json!({"error": why}).to_string()),
            is_deprecated: false,
        }
    }

    pub fn busy(limit: usize) -> Self {
        let why = format!("the API has its limit of {limit} connections; close one");
        Self {
            status: "503 Service Unavailable",
            ..Self::malformed(&why)
        }
    }

    pub fn encode(
        &self,
        Manner {
            minor_version,
            is_last,
        }: Manner,
    ) -> Vec<u8> {
        let connection = if is_last { "close" } else { "keep-alive" };
        let mut text = format!(
            "HTTP/1.{minor_version} {}\r\nServer: Firecracker API\r\nConnection: {connection}\r\n",
            self.status
        );
        if self.is_deprecated {
            text += "Deprecation: true\r\n";
        }
        if let Some(body) = &self.body {
            let _ = write!(
                text,
                "Content-Type: application/json\r\nContent-Length: {}\r\n",
                body.len()
            );
        }
        (text + "\r\n" + self.body.as_deref().unwrap_or_default()).into_bytes()
    }
}
